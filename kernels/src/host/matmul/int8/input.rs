//! Rounding the input to int8, with a scale for each 32 values.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable, cast};
use pulp::Simd;

use super::codes::{Plan, groups};
use crate::{
    format::exact::{MAGNITUDE, ROUNDER},
    host::simd::lanes::{load, store},
};

pub(super) const BLOCK: usize = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Block {
    /// Four codes each, in the order of the weight's [`groups`].
    pub words: [u32; BLOCK / 4],
    /// It includes the weight's unit.
    pub scale: f32,
    /// What takes the weight's middle byte back out of a sum. Against weight blocks of 16 each half
    /// has its own; otherwise the first is the whole block's.
    pub corrections: [i32; 2],
    /// The sums of the rounded values, likewise, which multiply the weight's offsets.
    pub sums: [f32; 2],
}

/// The codes of up to [`BLOCK`] values, and their scale, which is not finite if a value is not.
#[inline(always)]
pub(super) fn round<S: Simd>(simd: S, values: &[f32]) -> ([i32; BLOCK], f32) {
    let values = values.as_array::<BLOCK>().copied().unwrap_or_else(|| {
        let mut padded = [0.0; BLOCK];
        padded[..values.len()].copy_from_slice(values);
        padded
    });
    // As integers, magnitudes order as they do as floats, and NaN is above them all.
    let mut peak = 0;
    for value in values {
        peak = peak.max(value.to_bits() & MAGNITUDE);
    }
    let scale = f32::from_bits(peak) / 127.0;
    let inverse =
        simd.splat_f32s(if scale.is_normal() { 127.0 / f32::from_bits(peak) } else { 0.0 });
    let (rounder, mut codes) = (simd.splat_f32s(ROUNDER), [0; BLOCK]);
    for at in (0..BLOCK).step_by(S::F32_LANES) {
        let shifted = simd.mul_add_e_f32s(load(&values[at..]), inverse, rounder);
        store(simd.sub_u32s(cast(shifted), cast(rounder)), &mut codes[at..]);
    }
    (codes, scale)
}

impl Block {
    #[inline(always)]
    pub fn new<S: Simd, const BITS: usize>(simd: S, values: &[f32], plan: &Plan) -> Self {
        let ((codes, scale), groups) = (round(simd, values), groups(BITS));
        let mut sums = [0i32; 2];
        for (sum, half) in sums.iter_mut().zip(codes.as_chunks::<{ BLOCK / 2 }>().0) {
            *sum = half.iter().fold(0, |sum, &code| sum.wrapping_add(code));
        }
        if plan.block_shift > 4 {
            sums[0] = sums[0].wrapping_add(sums[1]);
        }
        let bytes: [i8; BLOCK] = from_fn(|at| codes[at] as i8);
        let column = |at: usize| at / (4 * groups) * 4 * groups + at % 4 * groups + at / 4 % groups;
        Self {
            words: cast::<[i8; BLOCK], _>(from_fn(|at| bytes[column(at)])),
            scale: scale * plan.unit,
            corrections: [sums[0].wrapping_mul(-plan.middle), sums[1].wrapping_mul(-plan.middle)],
            sums: [sums[0] as f32 * scale, sums[1] as f32 * scale],
        }
    }
}
