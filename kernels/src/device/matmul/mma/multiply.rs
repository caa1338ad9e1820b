//! A plane's product over one K-tile.

use cubecl::{cmma::MmaDefinition, prelude::*};

use super::{
    kernel::{Kernel, Scaling},
    pairs::{Decoder, Pair, level_pair, value_pair},
    scaled::scaled_pair,
    stage::{KTile, Stage},
};
use crate::{
    device::{
        io::registers::{Sums, zeroed_sums},
        matmul::weight::ReadyChunks,
    },
    format::encoding,
};

#[cube]
pub(super) fn multiply_k_tile<F: Float, N: Size, A: Float>(
    decoder: &Decoder,
    chunks: &ReadyChunks,
    stage: &Stage<F, N>,
    k_tile: KTile,
    sums: &mut Sums<f32>,
    #[comptime] kernel: Kernel,
) {
    let (tile, segments) = (comptime![kernel.tile], comptime![kernel.chunk.segments]);
    let vectors = comptime![kernel.vectors() / segments];
    #[unroll]
    for segment in 0..segments {
        let mut unscaled = zeroed_sums::<f32>(comptime![kernel.products()]);
        #[unroll]
        for vector in comptime![segment * vectors]..comptime![(segment + 1) * vectors] {
            let decoded = operands::<A>(decoder, chunks, vector, kernel);
            if comptime![kernel.scaling.is_in_weights()] {
                accumulate::<F, N, A>(&decoded, stage, k_tile, sums, vector, kernel);
            } else {
                accumulate::<F, N, A>(&decoded, stage, k_tile, &mut unscaled, vector, kernel);
            }
        }
        if comptime![!kernel.scaling.is_in_weights()] {
            #[unroll]
            for product in 0..comptime![tile.weights * tile.inputs] {
                let sum = sums.index_mut(product);
                #[unroll]
                for half in 0..2usize {
                    let qparams = chunks.qparams
                        [comptime![(product / tile.inputs * 2 + half) * segments + segment]];
                    sum[half] =
                        add_scaled(sum[half], unscaled.index(product)[half], qparams.scale, kernel);
                    if comptime![kernel.sums_inputs()] {
                        let inputs = unscaled.index(comptime![tile.weights * tile.inputs])[0usize];
                        sum[half] = add_scaled(sum[half], inputs, qparams.zero_point, kernel);
                    }
                }
            }
        }
    }
}

#[cube]
fn add_scaled(
    sums: Pair<f32>,
    addends: Pair<f32>,
    factor: f32,
    #[comptime] kernel: Kernel,
) -> Pair<f32> {
    let mut results = sums;
    #[unroll]
    for row in
        0..comptime![if kernel.scaling == (Scaling::Chunks { rows: 1 }) { 1usize } else { 2usize }]
    {
        results.insert(row, fma(addends.extract(row), factor, sums.extract(row)));
    }
    results
}

/// The weight operands for one vector of 8 inputs in each lane, by part, product and tile. Such a
/// vector is enough for two products with each tile of weights.
pub(super) type Operands<A> = Sequence<Array<Pair<A>>>;

#[cube]
pub(super) fn operands<A: Float>(
    decoder: &Decoder,
    chunks: &ReadyChunks,
    #[comptime] vector: usize,
    #[comptime] kernel: Kernel,
) -> Operands<A> {
    let (tiles, chunk) = (comptime![kernel.tile.weights], comptime![kernel.chunk]);
    let mut operands = Sequence::<Array<Pair<A>>>::new();
    #[unroll]
    for operand in 0..comptime![kernel.weight_parts() * 2 * tiles] {
        let mut a = Array::<Pair<A>>::new(4usize);
        #[unroll]
        for register in 0..4usize {
            let row = comptime![operand % tiles * 2 + register % 2];
            let pair = comptime![
                row * chunk.cols / 2 + 4 * vector + operand / tiles % 2 * 2 + register / 2
            ];
            let qparams = chunks.qparams[comptime![2 * pair / chunk.segment_cols()]];
            a[register] = if comptime![kernel.scaling == Scaling::Decoded] {
                value_pair::<A>(
                    &decoder.codec,
                    &chunks.codes,
                    qparams,
                    pair,
                    comptime![operand / tiles / 2],
                )
            } else if comptime![kernel.scaling == Scaling::Weights] {
                scaled_pair::<A>(decoder, &chunks.codes, qparams, pair, kernel.pairing)
            } else {
                let zero = encoding::zero(qparams.zero_point, kernel.pairing.format);
                level_pair::<A>(decoder, &chunks.codes, zero, pair, kernel.pairing)
            };
        }
        operands.push(a);
    }
    operands
}

/// Adds the products of one vector.
#[cube]
fn accumulate<F: Float, N: Size, A: Float>(
    operands: &Operands<A>,
    stage: &Stage<F, N>,
    k_tile: KTile,
    sums: &mut Sums<f32>,
    #[comptime] vector: usize,
    #[comptime] kernel: Kernel,
) {
    let tile = comptime![kernel.tile];
    let mma = MmaDefinition::<A, A, f32>::new(16usize, 8usize, 16usize);
    let mut ones = Array::<Pair<A>>::new(4usize);
    #[unroll]
    for register in 0..4usize {
        ones[register] = Pair::<A>::cast_from(1.0f32);
    }
    #[unroll]
    for i in 0..comptime![kernel.parts * tile.inputs] {
        let (inputs, part) = (comptime![i % tile.inputs], comptime![i / tile.inputs]);
        let words = stage.read(k_tile, inputs, part, vector);
        #[unroll]
        for operand in 0..comptime![tile.weights * kernel.products_with(part)] {
            let first = comptime![operand / tile.weights % 2 * 2];
            let mut b = Array::<Pair<A>>::new(2usize);
            b[0usize] = Pair::<A>::reinterpret(words.extract(first));
            b[1usize] = Pair::<A>::reinterpret(words.extract(comptime![first + 1]));
            let sum = sums.index_mut(comptime![operand % tile.weights * tile.inputs + inputs]);
            mma.execute_inplace(&operands[operand], &b, sum);
            if comptime![kernel.sums_inputs() && operand % tile.weights == 0] {
                mma.execute_inplace(
                    &ones,
                    &b,
                    sums.index_mut(comptime![tile.weights * tile.inputs]),
                );
            }
        }
    }
}
