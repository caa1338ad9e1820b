//! One bit: 0 for -1, and 1 for +1, which zero takes too.

use cubecl::prelude::*;

use crate::format::{exact::SIGN, rounding::Rounding};

#[cube]
#[inline(always)]
pub(crate) fn encode(ratio: f32, noise: f32, #[comptime] rounding: Rounding) -> u32 {
    if comptime![rounding == Rounding::Stochastic] {
        select(ratio > noise * 2.0f32 - 1.0f32, 1u32, 0u32)
    } else {
        select(ratio < 0.0f32, 0u32, 1u32)
    }
}

/// The next level would be 3.
#[cube]
#[inline(always)]
pub(crate) fn saturates(ratio: f32) -> bool {
    ratio.abs() > 2.0f32
}

#[cube]
#[inline(always)]
pub(crate) fn level(word: u32, #[comptime] shift: u32) -> f32 {
    f32::from_bits(((word << comptime![31 - shift]) & SIGN) ^ comptime![(-1f32).to_bits()])
}
