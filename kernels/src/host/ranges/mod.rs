//! The smallest and the largest of some values, in vectors.

mod batches;

use pulp::Simd;

pub(super) use self::batches::by_batches;
use super::{
    known::with_side,
    lanes::{MAX_LANES, load, store, widen_lanes},
    memory::{Ahead, Aligned},
};
use crate::format::Format;

/// Comparisons skip NaN.
#[inline(always)]
pub(super) fn widen(range: (f32, f32), by: (f32, f32)) -> (f32, f32) {
    (if by.0 < range.0 { by.0 } else { range.0 }, if by.1 > range.1 { by.1 } else { range.1 })
}

/// The smallest of `values` and `-floor`, and the largest of `values` and `floor`.
#[inline(always)]
pub(super) fn range<S: Simd>(simd: S, values: &[f32], floor: f32, ahead: &mut Ahead) -> (f32, f32) {
    let (whole, rest) = values.split_at(values.len() / S::F32_LANES * S::F32_LANES);
    let (low, high) = lane_ranges(simd, whole, floor, ahead);
    let range = (simd.reduce_min_f32s(low), simd.reduce_max_f32s(high));
    rest.iter().fold(range, |range, &x| widen(range, (x, x)))
}

/// Widens a range of its own by each value.
#[inline(always)]
pub(super) fn widen_each<S: Simd>(
    simd: S,
    values: &[f32],
    [lows, highs]: [&mut [f32]; 2],
    mut ahead: Ahead,
) {
    let (lines, rest) = values.as_chunks::<MAX_LANES>();
    let ends =
        lows.as_chunks_mut::<MAX_LANES>().0.iter_mut().zip(highs.as_chunks_mut::<MAX_LANES>().0);
    // A compiler would store through a mask, which some processors are very slow at.
    for (line, (lows, highs)) in lines.iter().zip(ends) {
        ahead.ask(1);
        for at in (0..MAX_LANES).step_by(S::F32_LANES) {
            let own = (load(&lows[at..]), load(&highs[at..]));
            let (low, high) = widen_lanes(simd, own, load(&line[at..]));
            store(low, &mut lows[at..]);
            store(high, &mut highs[at..]);
        }
    }
    for (at, &x) in (values.len() - rest.len()..).zip(rest) {
        (lows[at], highs[at]) = widen((lows[at], highs[at]), (x, x));
    }
}

/// That of each lane of whole vectors.
#[inline(always)]
fn lane_ranges<S: Simd>(
    simd: S,
    values: &[f32],
    floor: f32,
    ahead: &mut Ahead,
) -> (S::f32s, S::f32s) {
    let none = (simd.splat_f32s(-floor), simd.splat_f32s(floor));
    fold::<S, _>(
        values,
        ahead,
        none,
        #[inline(always)]
        |range, vector| widen_lanes(simd, range, vector),
    )
}

/// Goes through whole vectors, asking memory for others meanwhile.
#[inline(always)]
fn fold<S: Simd, T>(
    values: &[f32],
    ahead: &mut Ahead,
    mut folded: T,
    with: impl Fn(T, S::f32s) -> T,
) -> T {
    for lines in values.chunks(2 * MAX_LANES) {
        ahead.ask(lines.len().div_ceil(MAX_LANES));
        for &vector in S::as_simd_f32s(lines).0 {
            folded = with(folded, vector);
        }
    }
    folded
}

/// Those of a tile's blocks. Where the format's rule needs only their sizes, they may be the
/// narrowest that are the same on both sides of zero.
pub(super) struct Ranges {
    pub lows: Aligned,
    pub highs: Aligned,
    format: Format,
}

impl Ranges {
    pub fn new(blocks: usize, format: Format) -> Self {
        Self { lows: Aligned::new(blocks), highs: Aligned::new(blocks), format }
    }

    /// Finds that of each block of `side` values.
    #[inline(always)]
    pub fn scan<S: Simd>(&mut self, simd: S, values: &[f32], side: usize, mut ahead: Ahead) {
        let (format, ahead) = (self.format, &mut ahead);
        let ends = [&mut self.lows[..], &mut self.highs[..]];
        // These are whole vectors on every instruction set.
        let done = with_side!(side in [16, 32, 64, 128], by_batches(simd, values, side, ahead, ends, format));
        let ends = self.lows[done..].iter_mut().zip(&mut self.highs[done..]);
        for ((low, high), block) in ends.zip(values[done * side..].chunks(side)) {
            (*low, *high) = range(simd, block, format.extent_floor(), ahead);
        }
    }
}
