//! Which of a histogram's even bins a value is in.

use cubecl::prelude::*;

use crate::format::exact::{self, INFINITY};

/// The bins of a histogram.
#[doc(hidden)]
pub const HISTOGRAM_BINS: usize = 2048;

/// Halves are taken first, so that no difference overflows.
#[cube]
#[inline(always)]
pub(crate) fn bins_per_half(low: f32, high: f32) -> f32 {
    let width = exact::sub(exact::number(high) * 0.5f32, exact::number(low) * 0.5f32);
    exact::quotient(comptime![HISTOGRAM_BINS as f32], width)
}

#[cube]
#[inline(always)]
pub(crate) fn counts(value: f32) -> bool {
    exact::magnitude(value) < INFINITY
}

#[cube]
#[inline(always)]
pub(crate) fn bin(value: f32, low: f32, bins_per_half: f32) -> usize {
    let distance = exact::sub(exact::number(value) * 0.5f32, exact::number(low) * 0.5f32);
    exact::within(distance * bins_per_half, 0.0f32, comptime![HISTOGRAM_BINS as f32 - 1.0]) as usize
}
