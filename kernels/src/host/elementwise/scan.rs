//! Gathering what the rules need to know about each block's values.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use pulp::{Arch, Simd, WithSimd};

use super::tiling::Tiling;
use crate::{
    host::{
        runtime::{memory::prefetch, pool},
        simd::lanes::{MAX_LANES, Vectorize, alternate, store, widen_lanes},
    },
    rules::{
        mean::{self, Total},
        min_max::Extent,
    },
};

/// Two tiles.
const AHEAD_BYTES: usize = 8192;

/// The range that covers both. Comparisons skip NaN.
#[inline(always)]
fn widen(range: (f32, f32), by: (f32, f32)) -> (f32, f32) {
    (if by.0 < range.0 { by.0 } else { range.0 }, if by.1 > range.1 { by.1 } else { range.1 })
}

/// Each lane's smallest of `-floor` and the whole vectors of `values`, and its largest of `floor` and those.
#[inline(always)]
fn lane_ranges<S: Simd>(simd: S, values: &[f32], floor: f32) -> (S::f32s, S::f32s) {
    let mut lanes = (simd.splat_f32s(-floor), simd.splat_f32s(floor));
    for vector in S::as_simd_f32s(values).0 {
        prefetch(std::ptr::from_ref(vector).wrapping_byte_add(AHEAD_BYTES));
        lanes = widen_lanes(simd, lanes, *vector);
    }
    lanes
}

#[inline(always)]
fn range<S: Simd>(simd: S, values: &[f32], floor: f32) -> (f32, f32) {
    let (lows, highs) = lane_ranges(simd, values, floor);
    let mut range = (simd.reduce_min_f32s(lows), simd.reduce_max_f32s(highs));
    for &value in S::as_simd_f32s(values).1 {
        range = widen(range, (value, value));
    }
    range
}

/// Writes the range of each block of a tile. `lows` and `highs` have room for whole vectors.
#[inline(always)]
pub(super) fn block_ranges<S: Simd>(
    simd: S,
    values: &[f32],
    block_size: usize,
    floor: f32,
    lows: &mut [f32],
    highs: &mut [f32],
) {
    let mut done = 0;
    // Reducing one vector takes longer than reading a block of 32, so those are reduced together.
    for blocks in values.as_chunks::<32>().0.chunks_exact(S::F32_LANES).filter(|_| block_size == 32)
    {
        let mut ranges = [(simd.splat_f32s(0.0), simd.splat_f32s(0.0)); MAX_LANES];
        for (range, block) in ranges.iter_mut().zip(blocks) {
            *range = lane_ranges(simd, block, floor);
        }
        // Each pair of vectors becomes one, whose lanes join their neighbours'.
        for at in 0..S::F32_LANES - 1 {
            let (first, second) =
                (ranges[2 * at % S::F32_LANES], ranges[(2 * at + 1) % S::F32_LANES]);
            let [even, odd] = alternate(simd, [first.0, second.0], S::F32_LANES);
            ranges[at].0 = simd.min_f32s(even, odd);
            let [even, odd] = alternate(simd, [first.1, second.1], S::F32_LANES);
            ranges[at].1 = simd.max_f32s(even, odd);
        }
        let (low, high) = ranges[S::F32_LANES.saturating_sub(2)];
        store(low, &mut lows[done..]);
        store(high, &mut highs[done..]);
        done += S::F32_LANES;
    }
    for (index, block) in (done..).zip(values[done * block_size..].chunks(block_size)) {
        (lows[index], highs[index]) = range(simd, block, floor);
    }
}

/// Scans a tensor whose blocks span tiles. Each task has its own state for every block.
fn scan<T: Copy + Send + Sync>(
    tiling: Tiling<'_>,
    empty: T,
    scan_tiles: impl Fn(Range<usize>) -> Vec<T> + Sync,
    join: impl Fn(T, T) -> T + Sync,
) -> Vec<T> {
    let blocks = tiling.layout.blocks();
    let joined = Mutex::new(vec![empty; blocks]);
    // The tasks' states together stay about as small as the input.
    let tasks = pool::threads().min(tiling.layout.elements() / (2 * blocks).max(1)).max(1);
    let size = tiling.count().div_ceil(tasks).max(tiling.per_task());
    pool::for_ranges(tiling.count(), size, |tiles| {
        let states = scan_tiles(tiles);
        let mut joined = joined.lock().unwrap_or_else(PoisonError::into_inner);
        joined.iter_mut().zip(states).for_each(|(joined, state)| *joined = join(*joined, state));
    });
    joined.into_inner().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn extents(arch: Arch, input: &[f32], tiling: Tiling<'_>) -> Vec<Extent> {
    let floor = tiling.layout.format().extent_floor();
    let scan_tiles = |tiles| arch.dispatch(ScanRanges { tiling, tiles, input });
    let ranges = scan(tiling, (-floor, floor), scan_tiles, widen);
    ranges.into_iter().map(|(low, high)| Extent { below: -low, above: high, sign: 0 }).collect()
}

/// `peaks` has each block's largest magnitude, and `least` the smallest that counts.
pub(super) fn totals(
    arch: Arch,
    input: &[f32],
    tiling: Tiling<'_>,
    peaks: &[u32],
    least: &[u32],
) -> Vec<Total> {
    let scan_tiles = |tiles: Range<usize>| {
        let mut totals = vec![[0; 2]; peaks.len()];
        arch.vectorize(
            #[inline(always)]
            || {
                for span in tiles.map(|index| tiling.nth(index)) {
                    let values = &input[tiling.values(span)];
                    for (block, part) in tiling.blocks(span) {
                        let total = mean::total(&values[part], peaks[block], least[block]);
                        totals[block] = mean::joined(totals[block], total);
                    }
                }
            },
        );
        totals
    };
    scan(tiling, [0; 2], scan_tiles, mean::joined)
}

struct ScanRanges<'a> {
    tiling: Tiling<'a>,
    tiles: Range<usize>,
    input: &'a [f32],
}

impl WithSimd for ScanRanges<'_> {
    type Output = Vec<(f32, f32)>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
        let (tiling, floor) = (self.tiling, self.tiling.layout.format().extent_floor());
        let mut lows = vec![-floor; tiling.layout.blocks()];
        let mut highs = vec![floor; lows.len()];
        for span in self.tiles.map(|index| tiling.along_rows(index)) {
            let values = &self.input[tiling.values(span)];
            if tiling.layout.block_cols() == 1 {
                let first = tiling.first_block(span);
                for ((low, high), &value) in
                    lows[first..].iter_mut().zip(&mut highs[first..]).zip(values)
                {
                    // These two skip NaN, and vectorize without masked stores.
                    (*low, *high) = (low.min(value), high.max(value));
                }
                continue;
            }
            for (block, part) in tiling.blocks(span) {
                let found = range(simd, &values[part], floor);
                (lows[block], highs[block]) = widen((lows[block], highs[block]), found);
            }
        }
        lows.into_iter().zip(highs).collect()
    }
}
