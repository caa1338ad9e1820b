//! A plane's products, and writing them out.

use cubecl::{
    cmma::{self, Matrix, MatrixIdent, MatrixLayout},
    prelude::*,
};
use half::f16;

use super::{
    halves::Halves,
    input::Prepared,
    plan::{PLANES, Plan},
};
use crate::device::io::floats::{narrowed_one, power_over};

/// A plane's accumulators: one for each of its input tiles by each of its weight tiles.
#[derive(CubeType)]
pub(super) struct Sums {
    matrices: Sequence<Matrix<f32>>,
    #[cube(comptime)]
    plan: Plan,
}

/// A plane's first input row and first weight row, counted from those of its cube.
#[cube]
fn corner(plane: usize, #[comptime] plan: Plan) -> (usize, usize) {
    let tile = comptime![plan.tile];
    (
        plane / tile.across % tile.down * comptime![plan.size * tile.inputs],
        plane % tile.across * comptime![plan.size * tile.weights],
    )
}

/// Loads each part of the matrix that starts at this row and vec4.
#[cube]
fn operand(
    shared: &[Halves],
    row: usize,
    vec4: usize,
    #[comptime] ident: MatrixIdent,
    #[comptime] plan: Plan,
) -> Sequence<Matrix<f16>> {
    let layout = comptime![if ident == MatrixIdent::A {
        MatrixLayout::RowMajor
    } else {
        MatrixLayout::ColMajor
    }];
    let pitch = comptime![plan.pitch()];
    let mut parts = Sequence::<Matrix<f16>>::new();
    #[unroll]
    for part in 0..plan.parts {
        let start = comptime![part * plan.part_size()] + row * pitch + vec4;
        // SAFETY: it is loaded at once.
        let mut matrix =
            unsafe { Matrix::<f16>::uninitialized(ident, plan.size, plan.size, plan.size, layout) };
        cmma::load(&mut matrix, &shared[start..], comptime![4 * pitch as u32]);
        parts.push(matrix);
    }
    parts
}

#[cube]
impl Sums {
    pub fn new(#[comptime] plan: Plan) -> Sums {
        let mut matrices = Sequence::<Matrix<f32>>::new();
        #[unroll]
        for _product in 0..comptime![plan.tile.inputs * plan.tile.weights] {
            matrices.push(Matrix::<f32>::from_value(
                MatrixIdent::Accumulator,
                plan.size,
                plan.size,
                plan.size,
                MatrixLayout::Undefined,
                0.0f32,
            ));
        }
        Sums { matrices, plan }
    }

    /// Adds this plane's share of a step.
    pub fn add(&mut self, shared: &[Halves]) {
        let (plan, tile, plane) =
            (comptime![self.plan], comptime![self.plan.tile], UNIT_POS_Y as usize);
        let (first_input, first_weight) = corner(plane, plan);
        #[unroll]
        for slice in 0..comptime![4 * plan.vec4s() / plan.size / tile.along()] {
            let slice_index =
                plane / comptime![tile.across * tile.down] + comptime![slice * tile.along()];
            let vec4 = slice_index * comptime![plan.size / 4];
            let mut weights = Sequence::<Sequence<Matrix<f16>>>::new();
            #[unroll]
            for i in 0..comptime![tile.weights] {
                let row = first_weight + comptime![plan.size * i];
                weights.push(operand(shared, row, vec4, MatrixIdent::B, plan));
            }
            #[unroll]
            for i in 0..comptime![tile.inputs] {
                let row = first_input + comptime![plan.weight_rows() + plan.size * i];
                let inputs = operand(shared, row, vec4, MatrixIdent::A, plan);
                // The product of the two low parts is too small to matter.
                #[unroll]
                for product in 0..comptime![(2 * plan.parts - 1) * tile.weights] {
                    let (weight_tile, pair) =
                        (comptime![product % tile.weights], comptime![product / tile.weights]);
                    let sum = self.matrices.index(comptime![i * tile.weights + weight_tile]);
                    let weight = weights.index(weight_tile).index(comptime![pair / 2]);
                    cmma::execute(inputs.index(comptime![pair % 2]), weight, sum, sum);
                }
            }
        }
    }

    /// Passes one accumulator of each plane at a time through shared memory, and divides out the
    /// prescales.
    pub fn store<F: Float>(
        &self,
        output: &mut [F],
        input: &Prepared,
        prescales: &[f32],
        first_input: usize,
        first_weight: usize,
        weight_rows: usize,
    ) {
        let (plan, tile, unit) =
            (comptime![self.plan], comptime![self.plan.tile], UNIT_POS as usize);
        let mut shared =
            Shared::<[f32]>::new_aligned_slice(comptime![PLANES * plan.units()], 32usize);
        #[unroll]
        for product in 0..self.matrices.len() {
            let plane_sums = &mut shared[UNIT_POS_Y as usize * comptime![plan.units()]..];
            cmma::store(
                plane_sums,
                self.matrices.index(product),
                comptime![plan.size as u32],
                MatrixLayout::RowMajor,
            );
            sync_cube();
            for plane in 0..comptime![tile.across * tile.down].runtime() {
                let mut sum = 0.0f32;
                #[unroll]
                for layer in 0..comptime![tile.along()] {
                    sum += shared[(plane + comptime![layer * tile.across * tile.down])
                        * comptime![plan.units()]
                        + unit];
                }
                let (row, col) = corner(plane, plan);
                let row = first_input
                    + row
                    + comptime![product / tile.weights * plan.size]
                    + unit / plan.size;
                let col = col + comptime![product % tile.weights * plan.size] + unit % plan.size;
                if row < input.rows && first_weight + col < weight_rows {
                    let factor =
                        power_over(0i32, prescales[col]) * power_over(0i32, input.prescales[row]);
                    output[row * weight_rows + first_weight + col] =
                        narrowed_one::<F>(sum * factor);
                }
            }
            sync_cube();
        }
    }
}
