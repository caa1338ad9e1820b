//! Adding up the sums of the planes that divided the columns, and writing the output.

use cubecl::prelude::*;

use super::{kernel::Kernel, tile::Tile};
use crate::device::{
    io::registers::Sums,
    launch::teams::team_sum,
    matmul::{epilogue::Epilogue, routes::Routes},
};

/// Passes the sums through shared memory, a tile of inputs at a time, and writes whole lines.
#[cube]
pub(super) fn store_sums<F: Float, O: Float>(
    output: &mut [O],
    epilogue: &Epilogue<F>,
    sums: &Sums<f32>,
    first_weight: usize,
    routes: &Routes,
    input_tile: usize,
    #[comptime] kernel: Kernel,
) {
    let tile = comptime![kernel.tile];
    let (width, pitch) = (comptime![tile.weight_rows()], comptime![tile.sums_pitch()]);
    let chunk_lanes = comptime![if kernel.scaling.is_diagonal() { 4usize } else { 1usize }];
    let units = comptime![32 * tile.planes()];
    let mut shared = Shared::<[f32]>::new_slice(comptime![tile.sums_size()]);
    let (lane, plane) = (UNIT_POS_X as usize, UNIT_POS_Y as usize);
    let lane_row = plane / tile.across * 8 + 2 * (lane % 4);
    let lane_offset =
        lane_row * pitch + plane % tile.across * comptime![16 * tile.weights] + lane / 4;
    let layer = CUBE_POS_Y as usize * routes.rows;
    let each = comptime![epilogue.sums];
    let outputs = comptime![width / each];
    #[unroll]
    for inputs in 0..tile.inputs {
        if comptime![inputs > 0] {
            sync_cube();
        }
        #[unroll]
        for row in 0..comptime![2 * tile.weights] {
            let pair = sums.index(comptime![row / 2 * tile.inputs + inputs])[comptime![row % 2]];
            #[unroll]
            for component in 0..2usize {
                shared[lane_offset + comptime![8 * row + component * pitch]] =
                    team_sum::<f32>(pair.extract(component), chunk_lanes);
            }
        }
        sync_cube();
        #[unroll]
        for turn in 0..comptime![(8 * outputs).div_ceil(units)] {
            let index = UNIT_POS as usize + comptime![turn * units];
            let (row, in_tile) = (index / outputs, index % outputs);
            let output_row = routes.output_row(input_tile, comptime![8 * inputs] + row % 8);
            let col = first_weight / each + in_tile;
            if row < 8 && output_row < routes.rows && col < epilogue.cols {
                let at = row * pitch + in_tile * each;
                let sum = planes_sum(&shared, at, tile);
                let up = if comptime![each == 2] { planes_sum(&shared, at + 1, tile) } else { sum };
                output[(layer + output_row) * epilogue.cols + col] = O::cast_from(
                    routes.checked(input_tile, epilogue.apply(sum, up, output_row, col)),
                );
            }
        }
    }
}

#[cube]
fn planes_sum(shared: &[f32], at: usize, #[comptime] tile: Tile) -> f32 {
    let mut sum = shared[at];
    #[unroll]
    for part in 1..tile.along {
        sum += shared[at + comptime![8 * part * tile.sums_pitch()]];
    }
    sum
}
