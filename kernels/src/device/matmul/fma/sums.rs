//! A lane's sums over its tile of weight rows and input rows.

use cubecl::{prelude::*, std::tensor::TensorHandle};

use crate::{
    Fused,
    device::{
        io::{
            codec::Codec,
            floats::narrowed_one,
            input::Matrix,
            registers::{Quad, zeroed},
        },
        launch::teams::team_sum,
        matmul::{
            epilogue::Epilogue,
            weight::{Arrived, Row, RunShape, Weight, level, value},
        },
    },
};

/// The work of a team.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tile {
    pub lanes: usize,
    pub weight_rows: usize,
    pub input_rows: usize,
    /// Whether each segment of a run has one step, which is then applied to its sum.
    pub uniform: bool,
}

impl Tile {
    /// For a team of one lane.
    pub fn new(input: &Matrix, run: RunShape, uniform: bool, fused: &Fused<TensorHandle>) -> Self {
        Self {
            lanes: 1,
            weight_rows: if uniform { 4 } else { fused.sums_per_output() },
            input_rows: input.rows.next_power_of_two().min(if run.cols > 16 { 2 } else { 8 }),
            uniform,
        }
    }
}

/// The products of one run of each weight row, before its steps.
#[derive(CubeType)]
pub(super) struct RunSums {
    /// By weight row, segment and input row.
    sums: Array<f32>,
    /// The input alone, by segment and row, for offsets to multiply.
    inputs: Array<f32>,
    index: usize,
    #[cube(comptime)]
    tile: Tile,
}

#[cube]
impl RunSums {
    pub fn new<W: Size, S: Int>(
        weight: &Weight<W, S>,
        index: usize,
        #[comptime] tile: Tile,
    ) -> RunSums {
        let count = comptime![weight.run.segments * tile.input_rows];
        let (sums, inputs) = (zeroed(comptime![tile.weight_rows * count]), zeroed(count));
        RunSums { sums, inputs, index, tile }
    }

    /// `inputs` has the run's `quad`-th four values of each input row.
    pub fn add<W: Size, S: Int>(
        &mut self,
        weight: &Weight<W, S>,
        codec: &Codec,
        rows: &Sequence<Row>,
        runs: &Arrived,
        inputs: &Sequence<Quad>,
        #[comptime] quad: usize,
    ) {
        let (tile, run) = (comptime![self.tile], comptime![weight.run]);
        let segment = comptime![4 * quad / run.segment_cols()];
        #[unroll]
        for i in 0..comptime![4 * tile.weight_rows] {
            let (row, side) = (comptime![i % tile.weight_rows], comptime![i / tile.weight_rows]);
            let (own, col) = (comptime![row * run.segments + segment], comptime![4 * quad + side]);
            let code = comptime![row * run.cols + col];
            let decoded = if comptime![tile.uniform] {
                level(codec, &runs.codes, runs.steps[own].zero_point, code)
            } else {
                let step = weight.step(rows[row], self.index * comptime![run.cols] + col);
                value(codec, &runs.codes, step, code)
            };
            #[unroll]
            for input in 0..tile.input_rows {
                let at = comptime![own * tile.input_rows + input];
                self.sums[at] = fma(decoded, inputs[input].extract(side), self.sums[at]);
                if comptime![row == 0 && weight.format.has_offset()] {
                    self.inputs[at] += inputs[input].extract(side);
                }
            }
        }
    }

    pub fn add_to<W: Size, S: Int>(
        &self,
        weight: &Weight<W, S>,
        runs: &Arrived,
        sums: &mut Array<f32>,
    ) {
        let (tile, segments) = (comptime![self.tile], comptime![weight.run.segments]);
        #[unroll]
        for i in 0..comptime![tile.weight_rows * segments * tile.input_rows] {
            let step = runs.steps[comptime![i / tile.input_rows]];
            let count = comptime![segments * tile.input_rows];
            let at = comptime![i / count * tile.input_rows + i % tile.input_rows];
            if comptime![!tile.uniform] {
                sums[at] += self.sums[i];
            } else {
                sums[at] = fma(self.sums[i], step.scale, sums[at]);
                if comptime![weight.format.has_offset()] {
                    sums[at] = fma(self.inputs[comptime![i % count]], step.zero_point, sums[at]);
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
    first_input: usize,
    input_rows: usize,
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
        let row = first_input + comptime![i % tile.input_rows];
        // Outside the branch, the epilogue's loads need not wait for the sums.
        let value = epilogue.apply(sum, up, row.min(input_rows - 1), col.min(epilogue.cols - 1));
        let is_own = UNIT_POS_X as usize % tile.lanes == comptime![i % tile.lanes];
        if is_own && col < epilogue.cols && row < input_rows {
            output[row * epilogue.cols + col] = narrowed_one::<F>(value);
        }
    }
}
