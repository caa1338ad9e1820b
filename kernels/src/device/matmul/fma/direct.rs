//! For the CPU runtime: each unit reads the input where it lies, with no planes and no barriers.

use cubecl::prelude::*;

use super::{
    Tile,
    sums::{RunSums, store, zeroed},
};
use crate::device::{
    codec::Codec,
    geometry::Divisor,
    matmul::{
        Input,
        weight::{Runs, Weight},
    },
    spread::Spread,
    words::Quad,
};

#[cube(launch_unchecked)]
pub(super) fn matmul_direct<F: Float, N: Size, W: Size, S: Int>(
    input: &Input<F, N>,
    weight: &Weight<W, S>,
    output: &mut [F],
    spread: Spread,
    input_tiles: Divisor,
    passes: usize,
    #[comptime] tile: Tile,
    #[define(F, S)] _types: [ElemType; 2],
) {
    let codec = Codec::new(weight.format);
    let quads = comptime![weight.run.cols / 4];
    for round in 0..spread.rounds() {
        let (weight_tile, input_tile) = input_tiles.div_mod(spread.item(round, 0usize));
        let (first_weight, first_input) =
            (weight_tile * tile.weight_rows, input_tile * tile.input_rows);
        let rows = weight.rows_from(first_weight, tile.weight_rows, 1usize);
        let mut sums = zeroed(comptime![tile.weight_rows * tile.input_rows]);
        for index in 0..passes {
            let mut loaded = Runs::new(weight, tile.weight_rows);
            loaded.load(weight, &rows, index);
            let runs = loaded.arrived(weight, &rows, index);
            let mut run_sums = RunSums::new(weight, index, tile);
            #[unroll]
            for quad in 0..quads {
                let mut inputs = Sequence::<Quad>::new();
                #[unroll]
                for row in 0..tile.input_rows {
                    inputs.push(input.floats(first_input + row, index * quads + quad));
                }
                run_sums.add(weight, &codec, &rows, &runs, &inputs, quad);
            }
            run_sums.add_to(weight, &runs, &mut sums);
        }
        store(output, &sums, first_weight, weight.rows, first_input, input.rows, tile);
    }
}
