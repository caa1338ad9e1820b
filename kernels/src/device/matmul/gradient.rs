//! The gradient of a gathered matmul's input: `upstream · weight`, over each pair's expert.
//!
//! A unit takes four columns and a tile of pairs. It walks down the expert's rows, and decodes each
//! weight once for the whole tile.

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

use super::routes::{Batch, Routes};
use crate::{
    Packed,
    device::{
        io::{
            floats::narrowed_one,
            input::{Input, Matrix},
            registers::Vec4,
            view::{PackedView, bind_view},
        },
        launch::{
            geometry::{Divisor, divisor},
            operand::bind_tensor,
            teams::{Dispatch, Spread, dispatch},
        },
    },
};

const MOST_PAIRS: usize = 16;

#[cube(launch_unchecked)]
fn gathered_gradient<F: Float, N: Size>(
    upstream: &Input<F, N>,
    weight: &PackedView,
    routes: &Routes,
    output: &mut [F],
    spread: Spread,
    row_vec4s: Divisor,
    steps: usize,
    #[comptime] tile_rows: usize,
    #[define(F)] _dtype: ElemType,
) {
    let codec = weight.codec();
    for round in 0..spread.rounds() {
        let (tile, vec4) = row_vec4s.div_mod(spread.item_or_last(round, 0usize));
        let first = routes.first_weight(tile);
        let mut pairs = Sequence::<usize>::new();
        let mut sums = Array::<Vec4>::new(tile_rows);
        #[unroll]
        for row in 0..tile_rows {
            pairs.push(routes.output_row(tile, row));
            sums[row] = Vec4::new(0.0f32);
        }
        for step in 0..select(pairs[0usize] < routes.rows, steps, 0usize) {
            // Rows past the expert's last meet a gradient of zero.
            let mut weights = Sequence::<Vec4>::new();
            #[unroll]
            for i in 0..4usize {
                weights.push(weight.quad(
                    &codec,
                    (first + 4 * step + i).min(weight.rows() - 1),
                    4 * vec4,
                ));
            }
            #[unroll]
            for row in 0..tile_rows {
                let factors = upstream.floats(pairs[row], step);
                #[unroll]
                for i in 0..4usize {
                    sums[row] = fma(weights[i], Vec4::new(factors.extract(i)), sums[row]);
                }
            }
        }
        #[unroll]
        for i in 0..comptime![4 * tile_rows] {
            let (pair, col) = (pairs[comptime![i / 4]], 4 * vec4 + comptime![i % 4]);
            if pair < routes.rows && col < weight.cols() {
                let sum = sums[comptime![i / 4]].extract(comptime![i % 4]);
                output[pair * weight.cols() + col] = narrowed_one::<F>(routes.checked(tile, sum));
            }
        }
    }
}

/// `output` is dense.
pub(super) fn launch(
    client: &Client,
    upstream: &Matrix,
    weight: &Packed<Handle>,
    batch: Batch<'_>,
    output: &TensorHandle,
) {
    let (cols, steps, width) = (weight.layout.cols(), batch.outputs.div_ceil(4), upstream.width(4));
    let tile_rows = batch.rows.min(MOST_PAIRS);
    let Dispatch { cubes, units, spread } =
        dispatch(client, batch.tiles(tile_rows) * cols.div_ceil(4), 1);
    // SAFETY: the operands were checked against the layer, and the kernel clamps to their edges.
    unsafe {
        gathered_gradient::launch_unchecked(
            client,
            cubes,
            units,
            width,
            upstream.bind(width, 4 * steps),
            bind_view(weight, &[cols, 1]),
            batch.in_tiles(client, tile_rows).routes(),
            bind_tensor(output),
            spread,
            divisor(cols.div_ceil(4)),
            steps,
            tile_rows,
            output.dtype,
        );
    }
}
