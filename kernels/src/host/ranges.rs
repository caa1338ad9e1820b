//! The smallest and the largest of some values, in vectors.

use pulp::Simd;

use super::{
    known::with_side,
    lanes::{MAX_LANES, alternate, lane, widen_lanes},
};

/// Comparisons skip NaN.
#[inline(always)]
pub(super) fn widen(range: (f32, f32), by: (f32, f32)) -> (f32, f32) {
    (if by.0 < range.0 { by.0 } else { range.0 }, if by.1 > range.1 { by.1 } else { range.1 })
}

/// The smallest of `values` and `-floor`, and the largest of `values` and `floor`.
#[inline(always)]
pub(super) fn range<S: Simd>(simd: S, values: &[f32], floor: f32) -> (f32, f32) {
    let (vectors, rest) = S::as_simd_f32s(values);
    let (low, high) = lane_ranges(simd, vectors, floor);
    let range = (simd.reduce_min_f32s(low), simd.reduce_max_f32s(high));
    rest.iter().fold(range, |range, &x| widen(range, (x, x)))
}

#[inline(always)]
fn lane_ranges<S: Simd>(simd: S, vectors: &[S::f32s], floor: f32) -> (S::f32s, S::f32s) {
    let (mut low, mut high) = (simd.splat_f32s(-floor), simd.splat_f32s(floor));
    for &vector in vectors {
        (low, high) = widen_lanes(simd, (low, high), vector);
    }
    (low, high)
}

/// Writes the [`range`] of each block of `side` values.
#[inline(always)]
pub(super) fn of_blocks<S: Simd>(
    simd: S,
    values: &[f32],
    side: usize,
    floor: f32,
    [lows, highs]: [&mut [f32]; 2],
) {
    let ends = [&mut *lows, &mut *highs];
    // These are whole vectors on every instruction set.
    let done = with_side!(side in [16, 32, 64, 128], by_batches(simd, values, side, floor, ends));
    let ends = lows[done..].iter_mut().zip(&mut highs[done..]);
    for ((low, high), block) in ends.zip(values[done * side..].chunks(side)) {
        (*low, *high) = range(simd, block, floor);
    }
}

/// Reducing a vector alone takes longer than reading a short block. Here each step halves the lanes
/// of two vectors at once, until one holds both ends of several blocks. Returns the blocks done.
#[inline(always)]
fn by_batches<S: Simd>(
    simd: S,
    values: &[f32],
    side: usize,
    floor: f32,
    [lows, highs]: [&mut [f32]; 2],
) -> usize {
    let batch = S::F32_LANES / 2;
    if batch == 0 {
        return 0;
    }
    let ends = lows.chunks_exact_mut(batch).zip(highs.chunks_exact_mut(batch));
    for ((lows, highs), values) in ends.zip(values.chunks_exact(batch * side)) {
        let mut sizes = [simd.splat_f32s(0.0); MAX_LANES / 2];
        for (size, block) in sizes.iter_mut().zip(values.chunks_exact(side)) {
            let (low, high) = lane_ranges(simd, S::as_simd_f32s(block).0, floor);
            *size = pair_maxima(simd, simd.neg_f32s(low), high);
        }
        halve::<S, 4>(simd, &mut sizes);
        halve::<S, 2>(simd, &mut sizes);
        halve::<S, 1>(simd, &mut sizes);
        for at in 0..batch {
            (lows[at], highs[at]) =
                (-lane::<_, f32>(&sizes[0], 2 * at), lane(&sizes[0], 2 * at + 1));
        }
    }
    values.len() / (batch * side) * batch
}

/// Joins the first vectors into `COUNT`, if a batch has more. A loop over `COUNT` would not unroll.
#[inline(always)]
fn halve<S: Simd, const COUNT: usize>(simd: S, sizes: &mut [S::f32s; MAX_LANES / 2]) {
    if COUNT < S::F32_LANES / 2 {
        for at in 0..COUNT {
            sizes[at] = pair_maxima(simd, sizes[2 * at], sizes[2 * at + 1]);
        }
    }
}

/// The larger of each two neighbours, of which none is NaN.
#[inline(always)]
fn pair_maxima<S: Simd>(simd: S, first: S::f32s, second: S::f32s) -> S::f32s {
    simd.max_f32s(alternate::<S, 0>(simd, first, second), alternate::<S, 1>(simd, first, second))
}
