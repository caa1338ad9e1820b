//! Dividing a product among the cubes of a tensor-core kernel.
//!
//! Split-K: cubes with the same `CUBE_POS_X` divide the columns. Each then writes one *layer* of
//! partial sums, which a second launch adds up.

use cubecl::{ir::IntKind, prelude::*, std::tensor::TensorHandle};

use super::operands::{Finish, Product};
use crate::device::launch::{
    geometry::{Divisor, divisor},
    operand::{bind_tensor, new_tensor},
    teams::{Dispatch, Spread, dispatch},
};

/// The rows that one cube multiplies.
pub(super) struct TileSize {
    pub input_rows: usize,
    pub weight_rows: usize,
}

pub(super) struct Tiling {
    /// The number of tiles of input rows. `across` is that of weight rows.
    pub down: usize,
    across: usize,
    pub splits: usize,
    /// The steps of each cube.
    pub steps: usize,
    pub layers: TensorHandle,
}

impl Tiling {
    /// Up to `splits` cubes share the `steps` of each tile.
    pub fn new(product: &Product<'_>, tile: TileSize, steps: usize, splits: usize) -> Self {
        let Product { client, input, weight, .. } = product;
        let splits = 1 << splits.clamp(1, 8).ilog2();
        let sums = if splits > 1 { splits * input.rows * weight.rows } else { 1 };
        Self {
            down: input.rows.div_ceil(tile.input_rows),
            across: weight.rows.div_ceil(tile.weight_rows),
            splits,
            steps: steps.div_ceil(splits),
            layers: new_tensor(client, &[sums], IntKind::I32.into()),
        }
    }

    pub fn cubes(&self) -> CubeCount {
        CubeCount::new_2d((self.down * self.across) as u32, self.splits as u32)
    }

    pub fn finish(&self, product: &Product<'_>) {
        let Product { client, input, weight, output, .. } = product;
        if self.splits == 1 {
            return;
        }
        let Dispatch { cubes, units, spread } = dispatch(client, input.rows * weight.rows, 1);
        // SAFETY: each unit reads its own place in each layer, and writes that place of the output.
        unsafe {
            finish_layers::launch_unchecked(
                client,
                cubes,
                units,
                bind_tensor(&self.layers),
                product.finish(),
                bind_tensor(output),
                divisor(weight.rows),
                spread,
                self.splits,
                product.types(),
            );
        }
    }
}

#[cube(launch_unchecked)]
fn finish_layers<F: Float, B: Float>(
    layers: &[i32],
    finish: &Finish<B>,
    output: &mut [F],
    outputs: Divisor,
    spread: Spread,
    #[comptime] count: usize,
    #[define(F, B)] _types: [ElemType; 2],
) {
    let index = spread.item_or_last(0usize, 0usize);
    let mut sum = 0i32;
    #[unroll]
    for layer in 0..count {
        sum += layers[layer * spread.count + index];
    }
    let (row, col) = outputs.div_mod(index);
    finish.store(output, sum, row, col);
}
