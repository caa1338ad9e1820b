//! The backward pass of fake-quant with learned qparams.
//!
//! Each block is cut into parts, and a team sums each part in a fixed order, so that the result is
//! the same bit for bit each time.

use cubecl::{ir::FloatKind, prelude::*, server::Handle, std::tensor::TensorHandle};

use crate::{
    Granularity, Layout,
    device::{
        io::{
            codec::{ChunkQParams, Codec},
            floats::{Chunk, add_rows, load_chunk, load_vec4, store_vec4},
            params::{BlockAt, ParamSource, bind_source},
            registers::{Vec4, zeroed},
        },
        launch::{
            geometry::{Divisor, Geometry, divisor, geometry},
            operand::{bind_tensor, new_tensor, pitch, vec4_width},
            teams::{Dispatch, Spread, busy_units, dispatch, team_sum, widest_team},
        },
    },
    format::qparams,
    rules::learned,
};

/// How many vec4s a unit loads before it uses the first.
const BATCH: usize = 4;

/// How the work is divided. A *tile* is one block, or four neighbours if blocks are one column
/// wide.
#[derive(CubeLaunch, CubeType)]
struct Shares {
    parts: Divisor,
    tiles: Divisor,
    tiles_in_row: Divisor,
    blocks: usize,
    passes: usize,
    #[cube(comptime)]
    lanes: usize,
    #[cube(comptime)]
    side_by_side: bool,
}

#[cube]
impl Shares {
    /// The tile that a team works on, and which part of it. Neighbouring teams take neighbouring
    /// memory.
    fn of_team(&self, team: usize) -> (usize, usize) {
        if comptime![self.side_by_side] {
            let (part, tile) = self.tiles.div_mod(team);
            (tile, part)
        } else {
            self.parts.div_mod(team)
        }
    }

    fn block(&self, tile: usize, col: usize, cols: usize) -> usize {
        if comptime![self.side_by_side] {
            self.tiles_in_row.div(tile) * cols + col.min(cols - 1)
        } else {
            tile
        }
    }
}

/// `sums` gets a row for each part: that part's gradient of the qparams.
#[cube(launch_unchecked)]
fn backward<F: Float, N: Size, M: Size>(
    input: &[Vector<F, N>],
    upstream: &[Vector<F, M>],
    params: &ParamSource,
    output: &mut [Vector<F, M>],
    sums: &mut [f32],
    pitch: usize,
    factor: f32,
    geometry: Geometry,
    spread: Spread,
    shares: Shares,
    #[define(F)] _dtype: ElemType,
) {
    let (format, lanes) = (comptime![params.format], comptime![shares.lanes]);
    let columns = comptime![if shares.side_by_side { 4usize } else { 1usize }];
    let codec = Codec::new(format);
    let lane = UNIT_POS_X as usize % lanes;
    for round in 0..spread.rounds() {
        let (tile, part) = shares.of_team(spread.item_or_last(round, 0usize) / lanes);
        let first = geometry.place_in_block(tile, 0usize);
        let mut by_column = Sequence::new();
        let mut inverses = Sequence::new();
        #[unroll]
        for i in 0..columns {
            let block = shares.block(tile, first.col + i, geometry.cols);
            let stored =
                params.stored(BlockAt { block, outer: params.outer_index(first.row, first.col) });
            by_column.push(qparams::decode(stored, format));
            inverses.push(qparams::inverse(stored, format));
        }
        let qparams =
            ChunkQParams { qparams: by_column, inverses, uniform: comptime![columns == 1] };

        let mut totals = zeroed(comptime![2 * columns]);
        for pass in 0..shares.passes {
            let mut chunks = Sequence::<Chunk>::new();
            let mut incoming = Sequence::<Vec4>::new();
            #[unroll]
            for i in 0..BATCH {
                let index = ((part * shares.passes + pass) * BATCH + i) * lanes + lane;
                let place = geometry.place_in_block(tile, index);
                chunks.push(load_chunk(input, &geometry, place));
                incoming.push(load_vec4(upstream, place.with_pitch(pitch), 1usize, 0usize));
            }
            #[unroll]
            for i in 0..BATCH {
                let (chunk, gradients) = (&chunks[i], incoming[i]);
                let codes = codec.encode_vec4(&geometry, chunk, &qparams, 0usize);
                let saturated = codec.saturation(&geometry, chunk, &qparams, 0usize);
                #[unroll]
                for col in 0..4usize {
                    let (value, code) = (chunk.vec4s[0usize].extract(col), codes.extract(col));
                    let slopes = learned::slopes(
                        value,
                        code,
                        saturated.extract(col),
                        qparams.at(col),
                        &codec.table,
                        format,
                    );
                    totals[comptime![col % columns]] += gradients.extract(col) * slopes.scale;
                    totals[comptime![columns + col % columns]] +=
                        gradients.extract(col) * slopes.zero_point;
                }
                let passed = select_many(saturated, Vec4::new(0.0f32), gradients);
                store_vec4(output, chunk.place.with_pitch(pitch), 1usize, passed, 0usize);
            }
        }
        #[unroll]
        for i in 0..comptime![format.floats() * columns] {
            let (total, col) =
                (team_sum::<f32>(totals[i], lanes), first.col + comptime![i % columns]);
            let row = part * comptime![format.floats()] + comptime![i / columns];
            if lane == 0 && col < geometry.cols {
                sums[row * shares.blocks + shares.block(tile, col, geometry.cols)] = total * factor;
            }
        }
    }
}

/// A tensor that is not empty, and the gradient that reached its fake-quant.
pub(crate) struct Backward<'a> {
    pub client: &'a Client,
    pub input: &'a TensorHandle,
    pub layout: &'a Layout,
    /// This and `output` have the same strides, and allow vectors of `width`.
    pub upstream: &'a TensorHandle,
    pub output: &'a TensorHandle,
    pub width: usize,
}

impl Backward<'_> {
    /// Writes the input's gradient to `output`, and returns that of the qparams as floats.
    pub fn launch(&self, params: &Handle, factor: f32) -> TensorHandle {
        let Self { client, input, layout, upstream, output, width } = *self;
        let side_by_side = layout.block_cols() == 1 && layout.cols() > 1;
        let tiles = if side_by_side { widened(layout) } else { layout.clone() };
        let vec4s = tiles.block_rows() * tiles.block_cols().div_ceil(4);
        let lanes = if side_by_side {
            1
        } else {
            vec4s.div_ceil(BATCH).next_power_of_two().min(widest_team(client))
        };
        let fills_device = tiles.blocks() * lanes >= 2 * busy_units(client);
        let passes = vec4s.div_ceil(lanes * BATCH).min(if fills_device { 64 } else { 8 });
        let parts = vec4s.div_ceil(lanes * BATCH * passes);

        let floats = layout.blocks() * layout.format().floats();
        let sums = new_tensor(client, &[parts, floats], FloatKind::F32.into());
        let Dispatch { cubes, units, spread } = dispatch(client, tiles.blocks() * parts * lanes, 1);
        let aligned = |width| if tiles.keeps_together(4) { width } else { 1 };
        let [all_parts, all_tiles, in_row] =
            [parts, tiles.blocks(), tiles.grid_cols()].map(divisor);
        // SAFETY: the operands were checked against the layout, and `sums` has a row for each part.
        unsafe {
            backward::launch_unchecked(
                client,
                cubes,
                units,
                aligned(vec4_width(input)),
                aligned(width),
                bind_tensor(input),
                bind_tensor(upstream),
                bind_source(layout, params, false),
                bind_tensor(output),
                bind_tensor(&sums),
                pitch(output),
                factor,
                geometry(&tiles, input.strides(), 4),
                spread,
                SharesLaunch::new(
                    all_parts,
                    all_tiles,
                    in_row,
                    layout.blocks(),
                    passes,
                    lanes,
                    side_by_side,
                ),
                input.dtype,
            );
        }
        add_rows(client, sums)
    }
}

fn widened(layout: &Layout) -> Layout {
    let block = [&layout.block()[..layout.leading_axes()], &[4]].concat();
    let scheme = layout.scheme().regrouped(Granularity::Block(block));
    Layout::new(&scheme, layout.shape()).expect("it has a block size for each axis")
}
