//! The integer product by four-byte dot products, for any device.

use cubecl::prelude::*;

use super::operands::{Bytes, Chunk, Finish, ONES, Product, SIGNS};
use crate::device::launch::{
    geometry::{Divisor, divisor},
    operand::bind_tensor,
    teams::{Dispatch, Spread, dispatch, team_sum, widest_team},
};

/// The outputs of a team, whose lanes take turns along the rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Tile {
    rows: usize,
    outputs: usize,
    lanes: usize,
}

#[derive(CubeLaunch, CubeType)]
struct Tiles {
    across: Divisor,
    group_outputs: Divisor,
    groups: usize,
    passes: usize,
}

#[cube]
fn add_dot(left: Chunk, right: Chunk, sum: i32) -> i32 {
    let mut total = sum;
    #[unroll]
    for i in 0..4usize {
        total = dp4a(i32::reinterpret(left.extract(i)), i32::reinterpret(right.extract(i)), total);
    }
    total
}

#[cube(launch_unchecked)]
fn multiply_dots<F: Float, B: Float, N: Size, W: Size>(
    input: &Bytes<N>,
    weight: &Bytes<W>,
    finish: &Finish<B>,
    output: &mut [F],
    tiles: Tiles,
    spread: Spread,
    #[comptime] tile: Tile,
    #[define(F, B)] _types: [ElemType; 2],
) {
    let lane = UNIT_POS_X as usize % tile.lanes;
    // An extra row and column of ones give the sum of each operand's bytes.
    let pitch = comptime![tile.outputs + 1];
    let rows = comptime![tile.rows + usize::from(finish.input.has_zeros)];
    let outputs = comptime![tile.outputs + usize::from(finish.weight.has_zeros)];
    for round in 0..spread.rounds() {
        let (down, across) = tiles.across.div_mod(spread.item_or_last(round, 0usize) / tile.lanes);
        let (first_row, first_output) = (down * tile.rows, across * tile.outputs);
        let group = tiles.group_outputs.div(first_output);
        let mut sums = Array::<i32>::new(comptime![(tile.rows + 1) * pitch]);
        #[unroll]
        for i in 0..comptime![(tile.rows + 1) * pitch] {
            sums[i] = 0i32;
        }
        for pass in 0..tiles.passes {
            let chunk = pass * tile.lanes + lane;
            let mut weights = Sequence::<Chunk>::new();
            #[unroll]
            for i in 0..tile.outputs {
                weights
                    .push(weight.load(weight.start(first_output + i), chunk) ^ Chunk::new(SIGNS));
            }
            weights.push(Chunk::new(ONES));
            #[unroll]
            for row in 0..rows {
                let bytes = if comptime![row < tile.rows] {
                    input.load(input.start((first_row + row) * tiles.groups + group), chunk)
                        ^ Chunk::new(SIGNS)
                } else {
                    Chunk::new(ONES)
                };
                let inputs = input.trimmed(bytes, chunk);
                #[unroll]
                for i in 0..outputs {
                    sums[comptime![row * pitch + i]] =
                        add_dot(inputs, weights[i], sums[comptime![row * pitch + i]]);
                }
            }
        }
        #[unroll]
        for i in 0..comptime![tile.rows * tile.outputs] {
            let (down, across) = (comptime![i / tile.outputs], comptime![i % tile.outputs]);
            let (row, col) = (first_row + down, first_output + across);
            let products = sums[comptime![down * pitch + across]];
            let inputs = sums[comptime![down * pitch + tile.outputs]];
            let weights = sums[comptime![tile.rows * pitch + across]];
            let sum =
                team_sum::<i32>(finish.centred(products, inputs, weights, row, col), tile.lanes);
            if lane == comptime![i % tile.lanes] {
                finish.store(output, sum, row, col);
            }
        }
    }
}

pub(super) fn launch(product: &Product<'_>) {
    let Product { client, layer, input, weight, output, .. } = product;
    let chunks = weight.cols.div_ceil(16);
    let tile = Tile {
        rows: if product.rows() < 4 { 1 } else { 4 },
        outputs: if layer.groups == 1 || layer.group_outputs().is_multiple_of(4) { 4 } else { 1 },
        lanes: widest_team(client).min(if chunks < 32 { 1 } else { 8 }),
    };
    let (across, passes) = (weight.rows.div_ceil(tile.outputs), chunks.div_ceil(tile.lanes));
    let teams = across * product.rows().div_ceil(tile.rows);
    let Dispatch { cubes, units, spread } = dispatch(client, teams * tile.lanes, 1);
    // SAFETY: the operands were checked against the layer, and the kernel clamps to their edges.
    unsafe {
        multiply_dots::launch_unchecked(
            client,
            cubes,
            units,
            input.width(),
            weight.width(),
            input.bind(passes * tile.lanes),
            weight.bind(passes * tile.lanes),
            product.finish(),
            bind_tensor(output),
            TilesLaunch::new(divisor(across), divisor(layer.group_outputs()), layer.groups, passes),
            spread,
            tile,
            product.types(),
        );
    }
}
