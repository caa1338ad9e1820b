//! The smallest and the largest of some values, in vectors.

use pulp::Simd;

use super::{
    known::with_side,
    lanes::{MAX_LANES, alternate, load, raise_lanes, store, widen_lanes},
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
    let (low, high) = lane_ranges::<S, true>(simd, whole, floor, ahead);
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

/// That of each lane of whole vectors. Without `BOTH` ends, it is only their largest size.
#[inline(always)]
fn lane_ranges<S: Simd, const BOTH: bool>(
    simd: S,
    values: &[f32],
    floor: f32,
    ahead: &mut Ahead,
) -> (S::f32s, S::f32s) {
    let (mut low, mut high) = (simd.splat_f32s(-floor), simd.splat_f32s(floor));
    for lines in values.chunks(2 * MAX_LANES) {
        ahead.ask(lines.len().div_ceil(MAX_LANES));
        for &vector in S::as_simd_f32s(lines).0 {
            if BOTH {
                (low, high) = widen_lanes(simd, (low, high), vector);
            } else {
                high = raise_lanes(simd, high, simd.abs_f32s(vector));
            }
        }
    }
    (low, high)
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

/// Writes the lows and the highs of whole blocks of whole vectors, and returns how many those are.
/// The `ends` need room for whole vectors too.
///
/// Reducing a vector alone takes longer than reading a short block, so a batch has a block for each lane.
#[inline(always)]
pub(super) fn by_batches<S: Simd>(
    simd: S,
    values: &[f32],
    side: usize,
    ahead: &mut Ahead,
    ends: [&mut [f32]; 2],
    format: Format,
) -> usize {
    match format.needs_both_ends() || format.needs_sign() {
        true => batches::<S, true>(simd, values, side, ahead, ends, format.extent_floor()),
        false => batches::<S, false>(simd, values, side, ahead, ends, format.extent_floor()),
    }
}

#[inline(always)]
fn batches<S: Simd, const BOTH: bool>(
    simd: S,
    values: &[f32],
    side: usize,
    ahead: &mut Ahead,
    [lows, highs]: [&mut [f32]; 2],
    floor: f32,
) -> usize {
    let count = values.len() / side;
    // A short batch stores stale lanes too, into the padding of the arrays.
    let [mut belows, mut aboves] = [[simd.splat_f32s(0.0); MAX_LANES]; 2];
    for first in (0..count).step_by(S::F32_LANES) {
        let blocks = values[first * side..].chunks_exact(side).take(S::F32_LANES);
        for ((below, above), block) in belows.iter_mut().zip(&mut aboves).zip(blocks) {
            let (low, high) = lane_ranges::<S, BOTH>(simd, block, floor, ahead);
            (*below, *above) = (simd.neg_f32s(low), high);
        }
        let above = maxima(simd, aboves);
        let below = if BOTH { maxima(simd, belows) } else { above };
        store(simd.neg_f32s(below), &mut lows[first..]);
        store(above, &mut highs[first..]);
    }
    count
}

/// Each lane gets the largest of one of the first vectors, of which none has NaN.
#[inline(always)]
fn maxima<S: Simd>(simd: S, mut vectors: [S::f32s; MAX_LANES]) -> S::f32s {
    halve::<S, 1>(simd, &mut vectors);
    halve::<S, 2>(simd, &mut vectors);
    halve::<S, 3>(simd, &mut vectors);
    halve::<S, 4>(simd, &mut vectors);
    vectors[0]
}

/// Joins the vectors that are left in pairs. A loop over `ROUND` would not unroll.
#[inline(always)]
fn halve<S: Simd, const ROUND: usize>(simd: S, vectors: &mut [S::f32s; MAX_LANES]) {
    // Moving lanes is fastest within their quads, and then by whole quads.
    let (run, span) = if ROUND <= 2 { (1, S::F32_LANES.min(4)) } else { (4, S::F32_LANES) };
    for at in 0..S::F32_LANES >> ROUND {
        let pair = [vectors[2 * at], vectors[2 * at + 1]];
        let [even, odd] = alternate(simd, pair, run, span);
        vectors[at] = simd.max_f32s(even, odd);
    }
}
