//! For GPUs: a cube's teams share the input through shared memory, as `[row][quad of a run][lane]`,
//! and multiply it while the next pass is on its way.

use cubecl::prelude::*;

use super::sums::{RunSums, Tile, store};
use crate::device::{
    io::{
        codec::Codec,
        input::Input,
        registers::{Quad, zeroed},
    },
    launch::geometry::Divisor,
    matmul::{
        epilogue::Epilogue,
        weight::{Runs, Weight},
    },
};

/// The input row and the quad of a pass that this unit moves in a turn. Spare units repeat others.
#[cube]
fn own_quad(
    #[comptime] turn: usize,
    #[comptime] quads: usize,
    #[comptime] units: usize,
    #[comptime] tile: Tile,
) -> (usize, usize) {
    let index = UNIT_POS_X as usize + comptime![turn * units];
    (index / comptime![tile.lanes * quads] % tile.input_rows, index % comptime![tile.lanes * quads])
}

#[cube(launch_unchecked)]
pub(super) fn matmul_staged<F: Float, N: Size, W: Size, S: Int>(
    input: &Input<F, N>,
    weight: &Weight<W, S>,
    epilogue: &Epilogue<F>,
    output: &mut [F],
    input_tiles: Divisor,
    passes: usize,
    #[comptime] units: usize,
    #[comptime] tile: Tile,
    #[define(F, S)] _types: [ElemType; 2],
) {
    let codec = Codec::new(weight.format);
    let quads = comptime![weight.run.cols / 4];
    let turns = comptime![(tile.input_rows * tile.lanes * quads).div_ceil(units)];
    // Odd, so that neighbouring units store to different banks.
    let pitch = comptime![tile.lanes | 1];
    let (team, lane) = (UNIT_POS_X as usize / tile.lanes, UNIT_POS_X as usize % tile.lanes);
    let (weight_cube, input_tile) = input_tiles.div_mod(CUBE_POS);
    let first_weight = (weight_cube * comptime![units / tile.lanes] + team) * tile.weight_rows;
    let first_input = input_tile * tile.input_rows;
    let rows = weight.rows_from(first_weight, tile.weight_rows, 1usize);

    let mut shared = Shared::<[Quad]>::new_slice(comptime![tile.input_rows * quads * pitch]);
    let mut next_input = Array::<Vector<F, Const<4>>>::new(turns);
    let mut next = Runs::new(weight, tile.weight_rows);
    next.load(weight, &rows, lane);
    #[unroll]
    for turn in 0..turns {
        let (row, quad) = own_quad(turn, quads, units, tile);
        next_input[turn] = input.quad(first_input + row, quad);
    }
    let mut sums = zeroed(comptime![tile.weight_rows * tile.input_rows]);
    for pass in 0..passes {
        let index = pass * tile.lanes + lane;
        let runs = next.arrived(weight, &rows, index);
        #[unroll]
        for turn in 0..turns {
            let (row, quad) = own_quad(turn, quads, units, tile);
            shared[(row * quads + quad % quads) * pitch + quad / quads] =
                Quad::cast_from(next_input[turn]);
        }
        // The last pass loads itself again. After a branch, a GPU would wait for these at once.
        let coming = (pass + 1).min(passes - 1);
        next.load(weight, &rows, coming * tile.lanes + lane);
        #[unroll]
        for turn in 0..turns {
            let (row, quad) = own_quad(turn, quads, units, tile);
            next_input[turn] =
                input.quad(first_input + row, coming * comptime![tile.lanes * quads] + quad);
        }
        sync_cube();
        let mut run_sums = RunSums::new(weight, index, tile);
        #[unroll]
        for quad in 0..quads {
            let mut inputs = Sequence::<Quad>::new();
            #[unroll]
            for row in 0..tile.input_rows {
                inputs.push(shared[comptime![(row * quads + quad) * pitch] + lane]);
            }
            run_sums.add(weight, &codec, &rows, &runs, &inputs, quad);
        }
        run_sums.add_to(weight, &runs, &mut sums);
        sync_cube();
    }
    store(output, epilogue, &sums, first_weight, first_input, input.rows, tile);
}
