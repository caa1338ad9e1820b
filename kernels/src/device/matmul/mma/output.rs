//! Adding up the planes and cubes that shared an output.

use cubecl::{prelude::*, std::tensor::TensorHandle};

use super::{plan::Kernel, tile::Tile};
use crate::device::{
    operand::{bind_tensor, quad_width},
    spread::{Dispatch, Spread, dispatch, team_sum},
    sums::Sums,
};

impl Tile {
    /// Four more than a row, so that the lanes of a store fall into different banks.
    fn sums_pitch(self) -> usize {
        self.weight_rows() + 4
    }

    /// The floats of shared memory that `store_sums` takes.
    pub(super) fn sums_size(self) -> usize {
        self.along * 8 * self.sums_pitch()
    }
}

/// Passes the sums through shared memory, a tile of inputs at a time, and writes whole lines.
#[cube]
pub(super) fn store_sums<O: Float>(
    output: &mut [O],
    sums: &Sums<f32>,
    first_weight: usize,
    weight_rows: usize,
    first_input: usize,
    input_rows: usize,
    #[comptime] kernel: Kernel,
) {
    let tile = comptime![kernel.tile];
    let (width, pitch) = (comptime![tile.weight_rows()], comptime![tile.sums_pitch()]);
    let run_lanes = comptime![if kernel.scaling.is_diagonal() { 4usize } else { 1usize }];
    let units = comptime![32 * tile.planes()];
    let mut shared = Shared::<[f32]>::new_slice(comptime![tile.sums_size()]);
    let (lane, plane) = (UNIT_POS_X as usize, UNIT_POS_Y as usize);
    let own_row = plane / tile.across * 8 + 2 * (lane % 4);
    let own = own_row * pitch + plane % tile.across * comptime![16 * tile.weights] + lane / 4;
    let layer = CUBE_POS_Y as usize * input_rows;
    #[unroll]
    for inputs in 0..tile.inputs {
        if comptime![inputs > 0] {
            sync_cube();
        }
        #[unroll]
        for row in 0..comptime![2 * tile.weights] {
            let pair = sums.index(comptime![row / 2 * tile.inputs + inputs])[comptime![row % 2]];
            #[unroll]
            for side in 0..2usize {
                shared[own + comptime![8 * row + side * pitch]] =
                    team_sum::<f32>(pair.extract(side), run_lanes);
            }
        }
        sync_cube();
        #[unroll]
        for turn in 0..comptime![(8 * width).div_ceil(units)] {
            let index = UNIT_POS as usize + comptime![turn * units];
            let (row, col) = (index / width, index % width);
            let input_row = first_input + comptime![8 * inputs] + row;
            if row < 8 && input_row < input_rows && first_weight + col < weight_rows {
                let mut sum = shared[row * pitch + col];
                #[unroll]
                for part in 1..tile.along {
                    sum += shared[(row + comptime![8 * part]) * pitch + col];
                }
                output[(layer + input_row) * weight_rows + first_weight + col] = O::cast_from(sum);
            }
        }
    }
}

#[cube(launch_unchecked)]
fn add_layers<F: Float, N: Size>(
    layers: &[Vector<f32, N>],
    output: &mut [Vector<F, N>],
    spread: Spread,
    count: usize,
    #[define(F)] _dtype: ElemType,
) {
    let index = spread.item_or_last(0usize, 0usize);
    let mut sum = layers[index];
    for layer in 1..count {
        sum += layers[layer * spread.count + index];
    }
    output[index] = Vector::cast_from(sum);
}

/// `layers` has a row of `f32` values, as long as the dense `output`, for each split.
pub(super) fn add_splits(client: &Client, layers: &TensorHandle, output: &TensorHandle) {
    let (count, width) = (layers.shape()[0], quad_width(layers));
    let Dispatch { cubes, units, spread } = dispatch(client, layers.shape()[1] / width, 1);
    let (layers, dtype) = (bind_tensor(layers), output.dtype);
    // SAFETY: each unit reads its own place in each row, and writes that place of the output.
    unsafe {
        add_layers::launch_unchecked(
            client,
            cubes,
            units,
            width,
            layers,
            bind_tensor(output),
            spread,
            count,
            dtype,
        );
    }
}
