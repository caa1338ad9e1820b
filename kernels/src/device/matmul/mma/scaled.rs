//! Scaling a pair of weights by one instruction, with qparams that are rounded to the pair's type.

use cubecl::prelude::*;

use super::pairs::{Decoder, Pair, Pairing, level_pair};
use crate::format::{bits::mask, encoding, qparams::QParams};

/// The scaled values of pair `index` of the loaded words.
#[cube]
pub(super) fn scaled_pair<A: Float>(
    decoder: &Decoder,
    words: &Array<u32>,
    qparams: QParams,
    #[comptime] index: usize,
    #[comptime] pairing: Pairing,
) -> Pair<A> {
    let scale = Pair::<A>::cast_from(qparams.scale);
    if comptime![pairing.format.has_offset()] {
        // Levels count from the weight nearest to zero. A rounded offset would swamp that weight.
        let zero = nearest_to_zero(qparams, comptime![mask(pairing.format.bits()) as f32]);
        let rest = Pair::<A>::cast_from(fma(zero, qparams.scale, qparams.zero_point));
        fma(level_pair::<A>(decoder, words, zero, index, pairing), scale, rest)
    } else {
        let zero = encoding::zero(qparams.zero_point, pairing.format);
        level_pair::<A>(decoder, words, zero, index, pairing) * scale
    }
}

/// The code whose value is about the nearest to zero, in a block with an offset.
#[cube]
fn nearest_to_zero(qparams: QParams, #[comptime] last_code: f32) -> f32 {
    // A guess from the bits and one step of Newton's method come within 0.3%. A division would branch.
    let guess = f32::reinterpret(0x7ef3_11c7u32 - u32::reinterpret(qparams.scale));
    let negated_inverse = guess * fma(guess, qparams.scale, -2.0f32);
    (qparams.zero_point * negated_inverse).max(0.0f32).min(last_code).round()
}
