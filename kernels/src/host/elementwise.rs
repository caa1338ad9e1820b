//! Fitting, encoding and decoding whole tensors.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use pulp::{Arch, Simd, WithSimd};

use super::{
    pool::{self, Disjoint},
    tile::Tile,
    tiling::{Span, SteppedTile, Tiling},
};
use crate::{
    Layout, bits,
    element::integer::Fitter,
    format::Step,
    params::{StepReader, pack_steps},
};

/// What is done with each tile once its steps are known.
pub(super) enum Work<'a> {
    Encode(Disjoint<'a, u32>),
    RoundTrip(Disjoint<'a, f32>),
    Saturation(Disjoint<'a, f32>),
    Decode(&'a [u32], Disjoint<'a, f32>),
    Nothing,
}

impl Work<'_> {
    #[inline(always)]
    fn run(&self, tiling: &Tiling<'_>, tile: &mut Tile, span: Span, input: &[f32]) {
        let (at, first_word) = (tiling.values(span), tiling.first_word(span));
        let words = bits::words_for(span.len, tiling.layout.format().bits());
        // SAFETY: each span is given to one task, and spans share neither values nor words.
        unsafe {
            match self {
                Self::Encode(out) => tile.encode(&input[at], out.part(first_word, words)),
                Self::RoundTrip(out) => {
                    tile.round_trip(&input[at.clone()], out.part(at.start, span.len));
                }
                Self::Saturation(out) => {
                    tile.saturation(&input[at.clone()], out.part(at.start, span.len));
                }
                Self::Decode(codes, out) => {
                    tile.decode(&codes[first_word..], out.part(at.start, span.len));
                }
                Self::Nothing => {}
            }
        }
    }
}

/// Does `work` with the given parameters.
pub(super) fn with_given(
    arch: Arch,
    input: &[f32],
    layout: &Layout,
    params: &[u32],
    work: &Work<'_>,
) {
    let tiling = Tiling::new(layout);
    pool::for_ranges(tiling.count(), tiling.per_task(), |tiles| {
        let mut tile = SteppedTile::new(tiling, StepReader::new(layout, params));
        arch.dispatch(
            #[inline(always)]
            || {
                for index in tiles {
                    let span = tiling.nth(index);
                    work.run(&tiling, tile.at(span), span, input);
                }
            },
        );
    });
}

/// Does `work` with parameters fitted to the input, and returns them.
pub(super) fn with_fitted(arch: Arch, input: &[f32], layout: &Layout, work: &Work<'_>) -> Vec<u32> {
    let tiling = Tiling::new(layout);
    let fitter = Fitter::new(layout.format());
    if !tiling.holds_blocks || input.is_empty() {
        let steps: Vec<_> = (ranges(arch, input, tiling).into_iter())
            .map(|(low, high)| fitter.fit(low, high))
            .collect();
        let params = pack_steps(layout, &steps);
        if !matches!(work, Work::Nothing) {
            with_given(arch, input, layout, &params, work);
        }
        return params;
    }
    let mut steps = vec![Step::default(); layout.blocks()];
    let shared = Disjoint::new(&mut steps);
    pool::for_ranges(tiling.count(), tiling.per_task(), |tiles| {
        arch.dispatch(FitTiles { tiling, tiles, fitter, input, steps: &shared, work });
    });
    pack_steps(layout, &steps)
}

struct FitTiles<'a> {
    tiling: Tiling<'a>,
    tiles: Range<usize>,
    fitter: Fitter,
    input: &'a [f32],
    steps: &'a Disjoint<'a, Step>,
    work: &'a Work<'a>,
}

impl WithSimd for FitTiles<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { tiling, input, .. } = self;
        let mut tile = tiling.tile();
        for index in self.tiles {
            let span = tiling.nth(index);
            let values = &input[tiling.values(span)];
            for (block, part) in tiling.blocks(span) {
                let (low, high) = range(simd, &values[part.clone()]);
                let step = self.fitter.fit(low, high);
                tile.set(part.start, part.len(), step);
                // SAFETY: the tiling holds each block in one tile, which one task has.
                unsafe { self.steps.part(block, 1)[0] = step };
            }
            self.work.run(&tiling, &mut tile, span, input);
        }
    }
}

/// The range of every block, where blocks span tiles. Each thread keeps its own, then merges.
fn ranges(arch: Arch, input: &[f32], tiling: Tiling<'_>) -> Vec<(f32, f32)> {
    let blocks = tiling.layout.blocks();
    let merged = Mutex::new(vec![(0f32, 0f32); blocks]);
    // The threads' copies together stay smaller than the input.
    let tasks = pool::threads().min(input.len() / (2 * blocks).max(1)).max(1);
    let size = tiling.count().div_ceil(tasks).max(tiling.per_task());
    pool::for_ranges(tiling.count(), size, |tiles| {
        let (lows, highs) = arch.dispatch(ScanTiles { tiling, tiles, input });
        let mut merged = merged.lock().unwrap_or_else(PoisonError::into_inner);
        for ((range, low), high) in merged.iter_mut().zip(lows).zip(highs) {
            *range = (range.0.min(low), range.1.max(high));
        }
    });
    merged.into_inner().unwrap_or_else(PoisonError::into_inner)
}

struct ScanTiles<'a> {
    tiling: Tiling<'a>,
    tiles: Range<usize>,
    input: &'a [f32],
}

impl WithSimd for ScanTiles<'_> {
    type Output = (Vec<f32>, Vec<f32>);

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
        let tiling = self.tiling;
        let mut lows = vec![0f32; tiling.layout.blocks()];
        let mut highs = lows.clone();
        for index in self.tiles {
            let span = tiling.nth(index);
            let values = &self.input[tiling.values(span)];
            if tiling.layout.block_cols() == 1 {
                let first = tiling.first_block(span);
                for ((low, high), &x) in
                    lows[first..].iter_mut().zip(&mut highs[first..]).zip(values)
                {
                    (*low, *high) = widen((*low, *high), (x, x));
                }
                continue;
            }
            for (block, part) in tiling.blocks(span) {
                let found = range(simd, &values[part]);
                (lows[block], highs[block]) = widen((lows[block], highs[block]), found);
            }
        }
        (lows, highs)
    }
}

/// Comparisons skip NaN.
#[inline(always)]
fn widen(range: (f32, f32), by: (f32, f32)) -> (f32, f32) {
    (if by.0 < range.0 { by.0 } else { range.0 }, if by.1 > range.1 { by.1 } else { range.1 })
}

#[inline(always)]
fn range<S: Simd>(simd: S, values: &[f32]) -> (f32, f32) {
    let (vectors, rest) = S::as_simd_f32s(values);
    let zero = simd.splat_f32s(0.0);
    let (mut low, mut high) = (zero, zero);
    for &vector in vectors {
        let numbers = simd.select_f32s(simd.equal_f32s(vector, vector), vector, zero);
        (low, high) = (simd.min_f32s(low, numbers), simd.max_f32s(high, numbers));
    }
    let range = (simd.reduce_min_f32s(low), simd.reduce_max_f32s(high));
    rest.iter().fold(range, |range, &x| widen(range, (x, x)))
}
