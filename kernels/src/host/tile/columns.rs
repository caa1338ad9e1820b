//! Fake-quant of integers with a block in each column.
//!
//! It divides, as reciprocals and bounds for every column would only crowd the cache.

use pulp::{Simd, WithSimd};

use super::{Uses, Values, spread::Steps};
use crate::{
    Layout,
    element::Integer,
    format::Rounding,
    host::{
        lanes::{Line, MAX_LANES, clamp_numbers, line_of, load},
        memory::Outlet,
        round::decoded,
    },
};

/// Tiles go down the columns, and memory is slow to begin each.
pub(super) const TILE_COLS: usize = 8192;

/// The layout's integers, if these uses of it are a round trip by columns.
pub(super) fn integer(layout: &Layout, uses: Uses) -> Option<Integer> {
    let format = layout.format();
    let suits = layout.block_cols() == 1
        && layout.block_rows() > 1
        && uses == Uses::ROUND_TRIP
        && format.rounding == Rounding::Quotient;
    format.integer().filter(|_| suits)
}

/// Whether each of the first `count` scales is large enough that subnormal values give zero.
#[inline(always)]
pub(super) fn can_divide(steps: &Steps, count: usize) -> bool {
    let usable = 2.0 * f32::MIN_POSITIVE..=f32::MAX;
    steps.scales[..count].iter().fold(true, |all, scale| all & usable.contains(scale))
}

pub(super) struct RoundTrip<'a, 'b> {
    pub integer: Integer,
    pub steps: &'a Steps,
    pub values: Values<'a>,
    pub outlet: Outlet<'b, f32>,
}

impl WithSimd for RoundTrip<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { integer, steps, values: Values { own, mut ahead, .. }, outlet } = self;
        let [bottom, top] = [integer.bottom, integer.top].map(|end| end as f32);
        let (scales, origins) =
            (steps.scales.as_chunks::<MAX_LANES>().0, steps.origins.as_chunks::<MAX_LANES>().0);
        outlet.map_chunks(
            simd,
            own,
            1,
            #[inline(always)]
            |line| (&scales[line], &origins[line]),
            #[inline(always)]
            |&(scales, origins), line: &Line<f32>| {
                ahead.ask(1);
                line_of::<S>(
                    #[inline(always)]
                    |at| {
                        let (scale, origin) = (load(&scales[at..]), load(&origins[at..]));
                        let ends = [
                            simd.sub_f32s(simd.splat_f32s(bottom), origin),
                            simd.sub_f32s(simd.splat_f32s(top), origin),
                        ];
                        let quotient = simd.div_f32s(load(&line[at..]), scale);
                        decoded(simd, clamp_numbers(simd, quotient, ends), scale)
                    },
                )
            },
        );
    }
}
