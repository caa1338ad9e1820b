//! A plane's product over one span.

use cubecl::{cmma::MmaDefinition, prelude::*};

use super::{
    pairs::{Pair, decode_pair},
    plan::{Kernel, Scaling, Tile},
    stage::Stage,
};
use crate::device::matmul::weight::Runs;

/// For each tile of weights and each of inputs: a lane's two weight rows by its two input rows.
pub(super) type Sums = Sequence<Array<Pair<f32>>>;

#[cube]
pub(super) fn zeroed_sums(#[comptime] tile: Tile) -> Sums {
    let mut sums = Sequence::new();
    #[unroll]
    for _product in 0..comptime![tile.weights * tile.inputs] {
        let mut sum = Array::<Pair<f32>>::new(2usize);
        sum[0usize] = Pair::<f32>::new(0.0f32);
        sum[1usize] = Pair::<f32>::new(0.0f32);
        sums.push(sum);
    }
    sums
}

#[cube]
pub(super) fn multiply_span<F: Float, N: Size, A: Float>(
    runs: &Runs,
    scales: &Sequence<f32>,
    zeros: &Sequence<f32>,
    stage: &Stage<F, N>,
    span: usize,
    sums: &mut Sums,
    #[comptime] kernel: Kernel,
) {
    let tile = comptime![kernel.tile];
    if comptime![kernel.scaling == Scaling::Weights] {
        accumulate::<F, N, A>(runs, scales, zeros, stage, span, sums, kernel);
    } else {
        let mut unscaled = zeroed_sums(tile);
        accumulate::<F, N, A>(runs, scales, zeros, stage, span, &mut unscaled, kernel);
        #[unroll]
        for product in 0..comptime![tile.weights * tile.inputs] {
            let (sum, addend) = (sums.index_mut(product), unscaled.index(product));
            #[unroll]
            for half in 0..2usize {
                let scale = Pair::<f32>::new(scales[comptime![product / tile.inputs * 2 + half]]);
                sum[half] = fma(addend[half], scale, sum[half]);
            }
        }
    }
}

#[cube]
fn accumulate<F: Float, N: Size, A: Float>(
    runs: &Runs,
    scales: &Sequence<f32>,
    zeros: &Sequence<f32>,
    stage: &Stage<F, N>,
    span: usize,
    sums: &mut Sums,
    #[comptime] kernel: Kernel,
) {
    let tile = comptime![kernel.tile];
    let mma = MmaDefinition::<A, A, f32>::new(16usize, 8usize, 16usize);
    #[unroll]
    for vector in 0..comptime![kernel.vectors()] {
        // A vector of the input is enough for two products with each tile of weights.
        let mut operands = Sequence::<Array<Pair<A>>>::new();
        #[unroll]
        for operand in 0..comptime![2 * tile.weights] {
            let mut a = Array::<Pair<A>>::new(4usize);
            #[unroll]
            for register in 0..4usize {
                let row = comptime![operand % tile.weights * 2 + register % 2];
                let pair = comptime![
                    row * kernel.run / 2 + 4 * vector + operand / tile.weights * 2 + register / 2
                ];
                let levels = decode_pair::<A>(&runs.codes, zeros[row], pair, kernel.pairing);
                a[register] = if comptime![kernel.scaling == Scaling::Weights] {
                    levels * Pair::<A>::cast_from(scales[row])
                } else {
                    levels
                };
            }
            operands.push(a);
        }
        #[unroll]
        for i in 0..comptime![kernel.parts * tile.inputs] {
            let inputs = comptime![i % tile.inputs];
            let words = stage.read(span, inputs, comptime![i / tile.inputs], vector);
            #[unroll]
            for operand in 0..comptime![2 * tile.weights] {
                let first = comptime![operand / tile.weights * 2];
                let mut b = Array::<Pair<A>>::new(2usize);
                b[0usize] = Pair::<A>::reinterpret(words.extract(first));
                b[1usize] = Pair::<A>::reinterpret(words.extract(comptime![first + 1]));
                let sum = sums.index_mut(comptime![operand % tile.weights * tile.inputs + inputs]);
                mma.execute_inplace(&operands[operand], &b, sum);
            }
        }
    }
}
