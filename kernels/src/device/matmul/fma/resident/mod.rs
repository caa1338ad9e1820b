//! For one input row on a GPU. A large cube holds a long window of the input in shared memory, so
//! its teams go through their weights with no barrier between passes.

mod fixed;
mod held_qparams;
mod plan;
mod window;

use cubecl::{calculate_cube_count_elemwise, prelude::*};

pub(in crate::device::matmul) use self::plan::{Plan, is_worthwhile};
use self::{held_qparams::HeldQParams, window::Window};
use super::sums::store;
use crate::device::{
    io::{codec::Codec, input::Input, registers::zeroed},
    launch::{
        geometry::{Divisor, divisor},
        operand::bind_tensor,
    },
    matmul::{
        Product,
        epilogue::{self, Epilogue},
        routes::Routes,
        weight::{self, Chunks, Weight},
    },
};

/// A row takes `pairs` pairs of passes. They load into two sets of registers in turn, so that no
/// loaded chunk has to be copied.
#[cube(launch_unchecked)]
fn matmul_resident<F: Float, N: Size, W: Size, S: Int>(
    input: &Input<F, N>,
    weight: &Weight<W, S>,
    routes: &Routes,
    epilogue: &Epilogue<F>,
    output: &mut [F],
    input_tiles: Divisor,
    pairs: usize,
    #[comptime] plan: Plan,
    #[define(F, S)] _types: [ElemType; 2],
) {
    let (tile, shape) = (comptime![plan.tile], comptime![plan.window]);
    let (team, lane) = (UNIT_POS_X as usize / tile.lanes, UNIT_POS_X as usize % tile.lanes);
    let (weight_cube, input_tile) = input_tiles.div_mod(CUBE_POS);
    let first_weight =
        (weight_cube * comptime![shape.units / tile.lanes] + team) * tile.weight_rows;
    let rows =
        weight.rows_from(routes.first_weight(input_tile) + first_weight, tile.weight_rows, 1usize);
    let mut window = Window::new(shape);
    let codec = Codec::new(weight.format);
    let mut sums = zeroed(tile.weight_rows);
    let pair_chunks = comptime![2 * tile.lanes];
    let window_pairs = comptime![shape.chunks() / pair_chunks];
    let windows = if plan.is_whole { 1usize.runtime() } else { pairs.div_ceil(window_pairs) };
    for turn in 0..windows {
        let first = if plan.is_whole { 0usize.runtime() } else { turn * window_pairs };
        let end = if plan.is_whole { pairs } else { (first + window_pairs).min(pairs) };
        let col = first * comptime![pair_chunks * shape.chunk.cols];
        let loaded = window.load(input, routes.input_row(input_tile, 0usize), col);
        let mut even = Chunks::new(weight, tile.weight_rows);
        let mut odd = Chunks::new(weight, tile.weight_rows);
        even.load(weight, &rows, first * pair_chunks + lane);
        let held = HeldQParams::load(weight, &rows, col, plan.k_tiles, tile.lanes);
        window.fill::<F>(&loaded);
        sync_cube();
        for pair in first..end {
            let index = pair * pair_chunks + lane;
            odd.load(weight, &rows, index + tile.lanes);
            let chunks = held.arrived(weight, &rows, &even, index);
            window.multiply(weight, &codec, &rows, &chunks, index, &mut sums, tile);
            even.load(weight, &rows, index + pair_chunks);
            let chunks = held.arrived(weight, &rows, &odd, index + tile.lanes);
            window.multiply(weight, &codec, &rows, &chunks, index + tile.lanes, &mut sums, tile);
        }
        if turn + 1 < windows {
            sync_cube();
        }
    }
    store(output, epilogue, &sums, first_weight, routes, input_tile, tile);
}

pub(in crate::device::matmul) fn launch(product: Product<'_>, plan: Plan) {
    let Product { client, input, weight, batch, fused, output, .. } = product;
    let (Plan { tile, window, .. }, layout) = (plan, &weight.layout);
    let (width, words) = (input.width(4), window.chunk.word_width(weight));
    let types = [output.dtype, window.chunk.scale_unit(client, layout.format())];
    let dim = CubeDim::new_1d(window.units as u32);
    let count = batch.tiles(1)
        * (batch.outputs.div_ceil(tile.weight_rows) * tile.lanes).next_multiple_of(window.units);
    let cubes = calculate_cube_count_elemwise(client, count, dim);
    let pairs = layout.cols().div_ceil(2 * tile.lanes * window.chunk.cols);
    let input = input.bind(width, layout.cols().next_multiple_of(window.cols));
    let weight = weight::bind(client, weight, window.chunk, fused.is_gated);
    let (epilogue, output) = (epilogue::bind(fused, batch.outputs), bind_tensor(output));
    let (routes, tiles) = (batch.in_tiles(client, 1).routes(), divisor(batch.tiles(1)));
    // SAFETY: the operands were checked against the layout, and the kernel clamps to their edges.
    unsafe {
        matmul_resident::launch_unchecked(
            client, cubes, dim, width, words, input, weight, routes, epilogue, output, tiles,
            pairs, plan, types,
        );
    }
}
