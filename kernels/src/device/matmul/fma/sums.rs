//! A lane's sums over its tile of weight rows and input rows.

use cubecl::{prelude::*, std::tensor::TensorHandle};

use crate::{
    Fused,
    device::{
        io::{
            codec::Codec,
            floats::narrowed_one,
            registers::{Vec4, zeroed},
        },
        launch::teams::team_sum,
        matmul::{
            epilogue::Epilogue,
            routes::Routes,
            weight::{ChunkShape, ReadyChunks, Row, Weight, level, value},
        },
    },
};

/// The work of a team.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tile {
    pub lanes: usize,
    pub weight_rows: usize,
    pub input_rows: usize,
    /// Whether each segment of a chunk lies in one block, so that its sum is scaled only once.
    pub uniform: bool,
    /// Whether the weights are scaled all the same, which saves a second set of sums.
    pub scales_weights: bool,
}

impl Tile {
    /// For a team of one lane.
    pub fn new(
        input_rows: usize,
        chunk: ChunkShape,
        uniform: bool,
        fused: &Fused<TensorHandle>,
    ) -> Self {
        Self {
            lanes: 1,
            weight_rows: if uniform { 4 } else { fused.sums_per_output() },
            input_rows: input_rows.next_power_of_two().min(if chunk.cols > 16 { 2 } else { 8 }),
            uniform,
            scales_weights: !uniform,
        }
    }
}

/// The products of one chunk of each weight row, before they are scaled.
#[derive(CubeType)]
pub(super) struct ChunkSums {
    /// By weight row, segment and input row.
    sums: Array<f32>,
    /// The sums of the input alone, by segment and row, which a format's offsets multiply.
    inputs: Array<f32>,
    index: usize,
    #[cube(comptime)]
    tile: Tile,
}

#[cube]
impl ChunkSums {
    pub fn new<W: Size, S: Int>(
        weight: &Weight<W, S>,
        index: usize,
        #[comptime] tile: Tile,
    ) -> ChunkSums {
        let count = comptime![weight.chunk.segments * tile.input_rows];
        let (sums, inputs) = (zeroed(comptime![tile.weight_rows * count]), zeroed(count));
        ChunkSums { sums, inputs, index, tile }
    }

    /// `inputs` has vec4 number `vec4` of the chunk, for each input row. Scaled weights' products go
    /// straight to `totals`.
    #[expect(clippy::too_many_arguments, reason = "a kernel's struct cannot hold references")]
    pub fn add<W: Size, S: Int>(
        &mut self,
        weight: &Weight<W, S>,
        codec: &Codec,
        rows: &Sequence<Row>,
        chunks: &ReadyChunks,
        inputs: &Sequence<Vec4>,
        totals: &mut Array<f32>,
        #[comptime] vec4: usize,
    ) {
        let (tile, chunk) = (comptime![self.tile], comptime![weight.chunk]);
        let segment = comptime![4 * vec4 / chunk.segment_cols()];
        #[unroll]
        for i in 0..comptime![4 * tile.weight_rows] {
            let (row, component) =
                (comptime![i % tile.weight_rows], comptime![i / tile.weight_rows]);
            let (row_segment, col) =
                (comptime![row * chunk.segments + segment], comptime![4 * vec4 + component]);
            let code = comptime![row * chunk.cols + col];
            let decoded = if comptime![!tile.scales_weights] {
                level(codec, &chunks.codes, chunks.qparams[row_segment].zero_point, code)
            } else if comptime![tile.uniform] {
                value(codec, &chunks.codes, chunks.qparams[row_segment], code)
            } else {
                let qparams = weight.qparams(rows[row], self.index * comptime![chunk.cols] + col);
                value(codec, &chunks.codes, qparams, code)
            };
            #[unroll]
            for input in 0..tile.input_rows {
                let value = inputs[input].extract(component);
                if comptime![tile.scales_weights] {
                    let at = comptime![row * tile.input_rows + input];
                    totals[at] = fma(decoded, value, totals[at]);
                } else {
                    let at = comptime![row_segment * tile.input_rows + input];
                    self.sums[at] = fma(decoded, value, self.sums[at]);
                    if comptime![row == 0 && weight.format.has_offset()] {
                        self.inputs[at] += value;
                    }
                }
            }
        }
    }

    pub fn add_to<W: Size, S: Int>(
        &self,
        weight: &Weight<W, S>,
        chunks: &ReadyChunks,
        sums: &mut Array<f32>,
    ) {
        let (tile, segments) = (comptime![self.tile], comptime![weight.chunk.segments]);
        #[unroll]
        for i in 0..comptime![tile.weight_rows * segments * tile.input_rows] {
            let qparams = chunks.qparams[comptime![i / tile.input_rows]];
            let count = comptime![segments * tile.input_rows];
            let at = comptime![i / count * tile.input_rows + i % tile.input_rows];
            if comptime![!tile.scales_weights] {
                sums[at] = fma(self.sums[i], qparams.scale, sums[at]);
                if comptime![weight.format.has_offset()] {
                    sums[at] = fma(self.inputs[comptime![i % count]], qparams.zero_point, sums[at]);
                }
            }
        }
    }
}

/// Adds up a team's lanes, and writes the tile.
#[cube]
pub(super) fn store<F: Float>(
    output: &mut [F],
    epilogue: &Epilogue<F>,
    sums: &Array<f32>,
    first_weight: usize,
    routes: &Routes,
    input_tile: usize,
    #[comptime] tile: Tile,
) {
    let each = comptime![epilogue.sums];
    #[unroll]
    for i in 0..comptime![tile.weight_rows / each * tile.input_rows] {
        let at = comptime![i / tile.input_rows * each * tile.input_rows + i % tile.input_rows];
        let sum = team_sum::<f32>(sums[at], tile.lanes);
        let up = if comptime![each == 2] {
            team_sum::<f32>(sums[comptime![at + tile.input_rows]], tile.lanes)
        } else {
            sum
        };
        let col = first_weight / each + comptime![i / tile.input_rows];
        let row = routes.output_row(input_tile, comptime![i % tile.input_rows]);
        // Outside the branch, the epilogue's loads need not wait for the sums.
        let value = epilogue.apply(sum, up, row.min(routes.rows - 1), col.min(epilogue.cols - 1));
        let is_writer = UNIT_POS_X as usize % tile.lanes == comptime![i % tile.lanes];
        if is_writer && col < epilogue.cols && row < routes.rows {
            output[row * epilogue.cols + col] =
                narrowed_one::<F>(routes.checked(input_tile, value));
        }
    }
}
