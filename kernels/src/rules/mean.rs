//! The rules of binary and ternary schemes, which take a mean of magnitudes.
//!
//! Magnitudes are summed as integers, in units of the last place of the block's largest, so the
//! order of the sum does not matter.

use cubecl::prelude::*;

use super::{Choice, bounded};
use crate::format::{
    Format, Rule,
    exact::{self, INFINITY, LEADING_ONE, MANTISSA},
    qparams::{self, QParams, RawQParams},
    scale,
};

/// The share of the mean magnitude below which a ternary weight is zero (Li and Liu, 2016).
const THRESHOLD: f32 = 0.7;

/// The bits of a value's magnitude, which order as it does.
#[cube]
#[inline(always)]
pub(crate) fn size(value: f32) -> u32 {
    exact::magnitude(exact::number(value))
}

/// A [`size`] in units of the last place of `peak`, the largest. It is at most 2^24.
#[cube]
#[inline(always)]
pub(crate) fn units(size: u32, peak: u32) -> u32 {
    let doubled = ((size & MANTISSA) | LEADING_ONE) << 1;
    let halves = doubled >> ((peak >> 23) - (size >> 23)).min(31u32);
    select(size == 0, 0u32, (halves + 1) >> 1)
}

/// The mean of `count` magnitudes whose [`units`] add up to `high * 2^32 + low`.
#[cube]
#[inline(always)]
pub(crate) fn mean(high: u32, low: u32, count: f32, peak: u32) -> f32 {
    let upper = exact::add(high as f32 * 4_294_967_296.0f32, (low >> 16) as f32 * 65_536.0f32);
    let each = exact::quotient(exact::add(upper, (low & 0xffff) as f32), count);
    let share = exact::mul(each, comptime![1.0f32 / LEADING_ONE as f32]);
    exact::finite_magnitude(share * f32::from_bits(peak & INFINITY))
}

/// The magnitude that a ternary weight must pass, in a block of this mean magnitude.
#[cube]
#[inline(always)]
pub(crate) fn threshold(mean: f32, #[comptime] format: Format) -> f32 {
    if comptime![format.rule == Rule::MeanKept(None)] {
        exact::finite_magnitude(mean * THRESHOLD)
    } else {
        exact::constant(comptime![format.given_threshold()])
    }
}

/// The choice whose scale is this mean.
#[cube]
#[inline(always)]
pub(crate) fn choose(mean: f32, threshold: f32, #[comptime] format: Format) -> Choice {
    let scale = scale::encode(bounded(mean, mean, format), comptime![format.scale_type().unwrap()]);
    let stored = RawQParams { scale, zero_point: 0u32, outer: 0u32 };
    let inverse = qparams::inverse(stored, format);
    let scale = if comptime![format.has_chosen_threshold()] { threshold } else { inverse.scale };
    Choice { stored, inverse: QParams { scale, zero_point: inverse.zero_point } }
}

/// The sum of the [`units`] of some sizes, and their number.
pub(crate) type Total = [u64; 2];

#[inline(always)]
pub(crate) fn joined(left: Total, right: Total) -> Total {
    [left[0] + right[0], left[1] + right[1]]
}

/// The [`Total`] of the values whose size is at least `least`.
#[inline(always)]
pub(crate) fn total(values: &[f32], peak: u32, least: u32) -> Total {
    let mut total = [0; 2];
    // So few cannot overflow 32 bits, whose vectors have twice the lanes.
    for values in values.chunks(128) {
        let (mut sum, mut count) = (0, 0);
        for &value in values {
            let is_kept = size(value) >= least;
            sum += if is_kept { units(size(value), peak) } else { 0 };
            count += u32::from(is_kept);
        }
        total = joined(total, [sum.into(), count.into()]);
    }
    total
}

/// Chooses for blocks with these largest sizes. `totals` is given each block's least size to count.
#[inline(always)]
pub(crate) fn choose_all(
    peaks: &[u32],
    totals: impl Fn(&[u32]) -> Vec<Total>,
    format: Format,
) -> Vec<Choice> {
    let means = |least: &[u32]| -> Vec<f32> {
        let of = |([sum, count], &peak): (Total, _)| {
            mean((sum >> 32) as u32, sum as u32, count as f32, peak)
        };
        totals(least).into_iter().zip(peaks).map(of).collect()
    };
    let mut scales = match format.needs_whole_mean() {
        true => means(&vec![0; peaks.len()]),
        false => vec![0.0; peaks.len()],
    };
    let thresholds: Vec<_> = scales.iter().map(|&mean| threshold(mean, format)).collect();
    if format.rule != Rule::Mean {
        scales = means(&thresholds.iter().map(|bound| bound.to_bits() + 1).collect::<Vec<_>>());
    }
    scales.into_iter().zip(thresholds).map(|(mean, bound)| choose(mean, bound, format)).collect()
}
