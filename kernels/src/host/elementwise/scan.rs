//! What the rules need to know of blocks' values.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use pulp::{Arch, Simd, WithSimd};

use super::tiling::Tiling;
use crate::{host::{simd::lanes::Vectorize, runtime::{memory::Ahead, pool}, ranges::{range, widen, widen_each}}, rules::{min_max::Extent, mean::{self, Total}}};

/// Scans a tensor whose blocks span tiles. Each thread has its own state for every block.
fn scan<T: Copy + Send + Sync>(
    tiling: Tiling<'_>,
    empty: T,
    own: impl Fn(Range<usize>) -> Vec<T> + Sync,
    join: impl Fn(T, T) -> T + Sync,
) -> Vec<T> {
    let blocks = tiling.layout.blocks();
    let joined = Mutex::new(vec![empty; blocks]);
    // The threads' copies together stay about as small as the input.
    let tasks = pool::threads().min(tiling.layout.elements() / (2 * blocks).max(1)).max(1);
    let size = tiling.count().div_ceil(tasks).max(tiling.per_task());
    pool::for_ranges(tiling.count(), size, |tiles| {
        let states = own(tiles);
        let mut joined = joined.lock().unwrap_or_else(PoisonError::into_inner);
        joined.iter_mut().zip(states).for_each(|(joined, own)| *joined = join(*joined, own));
    });
    joined.into_inner().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn extents(arch: Arch, input: &[f32], tiling: Tiling<'_>) -> Vec<Extent> {
    let floor = tiling.layout.format().extent_floor();
    let own = |tiles| arch.dispatch(ScanRanges { tiling, tiles, input });
    let ranges = scan(tiling, (-floor, floor), own, widen);
    ranges.into_iter().map(|(low, high)| Extent { below: -low, above: high, sign: 0 }).collect()
}

/// `least` is each block's smallest size that counts.
pub(crate) fn totals(
    arch: Arch,
    input: &[f32],
    tiling: Tiling<'_>,
    [peaks, least]: [&[u32]; 2],
) -> Vec<Total> {
    let own = |tiles: Range<usize>| {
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
    scan(tiling, [0; 2], own, mean::joined)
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
        for index in self.tiles {
            let span = tiling.along_rows(index);
            let values = &self.input[tiling.values(span)];
            let mut ahead = Ahead::after(values);
            if tiling.layout.block_cols() == 1 {
                let first = tiling.first_block(span);
                widen_each(simd, values, [&mut lows[first..], &mut highs[first..]], ahead);
                continue;
            }
            for (block, part) in tiling.blocks(span) {
                let found = range(simd, &values[part], floor, &mut ahead);
                (lows[block], highs[block]) = widen((lows[block], highs[block]), found);
            }
        }
        lows.into_iter().zip(highs).collect()
    }
}
