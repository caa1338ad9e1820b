//! The random numbers of stochastic rounding. Each depends only on the seed and a value's index.

use cubecl::prelude::*;

use crate::macros::in_kernels;

#[inline(always)]
fn times(left: u32, right: u32) -> u32 {
    left.wrapping_mul(right)
}

in_kernels!(times => times_wrapping);

#[cube]
fn times_wrapping(left: u32, right: u32) -> u32 {
    left * right
}

/// MurmurHash3's finalizer, in which every bit of the input flips each bit of the output.
#[cube]
#[inline(always)]
fn mix(bits: u32) -> u32 {
    let first = times(bits ^ (bits >> 16), 0x85eb_ca6bu32);
    let second = times(first ^ (first >> 13), 0xc2b2_ae35u32);
    second ^ (second >> 16)
}

/// The 32 bits of a seed that kernels take.
pub(crate) fn key(seed: u64) -> u32 {
    mix(mix((seed >> 32) as u32 ^ 0x9e37_79b9) ^ seed as u32)
}

/// A multiple of 2^-23 from 0 up to, but not including, 1.
#[cube]
#[inline(always)]
pub(crate) fn uniform(key: u32, index: u32) -> f32 {
    f32::from_bits((mix(mix(index) ^ key) >> 9) | 0x3f80_0000u32) - 1.0f32
}
