//! Fitting, encoding and decoding whole tensors.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use pulp::{Arch, Simd, WithSimd};

use super::{
    memory::{Aligned, Sink, prefetch_all, publish},
    pool,
    tile::Tile,
    tiling::{SteppedTile, Tiling},
};
use crate::{
    Layout, bits,
    element::integer::Fitter,
    format::Step,
    params::{StepReader, pack_steps, write_steps},
};

/// What is done with each tile once its steps are known.
pub(super) enum Work<'a> {
    Encode(Sink<'a, u32>),
    RoundTrip(Sink<'a, f32>),
    Saturation(Sink<'a, f32>),
    Decode(&'a [u32], Sink<'a, f32>),
    Nothing,
}

/// How many tiles ahead memory is asked for.
const AHEAD: usize = 2;

impl Work<'_> {
    /// Does the tile at `index`, whose steps `tile` has. `floats` has room for a tile.
    #[inline(always)]
    fn run(
        &self,
        tiling: &Tiling<'_>,
        index: usize,
        tile: &mut Tile,
        input: &[f32],
        floats: &mut [f32],
    ) {
        let (span, coming) =
            (tiling.nth(index), tiling.nth((index + AHEAD).min(tiling.count() - 1)));
        let (at, words, floats) =
            (tiling.values(span), tiling.words(span), &mut floats[..span.len]);
        // Decoding has no input.
        let [input, ahead] =
            [at.clone(), tiling.values(coming)].map(|at| input.get(at).unwrap_or_default());
        match self {
            Self::Encode(codes) => {
                let packed = bytemuck::cast_slice_mut(&mut floats[..words.len()]);
                tile.encode(input, ahead, packed);
                // SAFETY: each span is given to one task, which publishes, and spans share no words.
                unsafe { codes.write(words.start, packed) };
            }
            Self::RoundTrip(_) => tile.round_trip(input, ahead, floats),
            Self::Saturation(_) => tile.saturation(input, ahead, floats),
            Self::Decode(codes, _) => {
                prefetch_all(&codes[tiling.words(coming)]);
                tile.decode(&codes[words], floats);
            }
            Self::Nothing => {}
        }
        if let Self::RoundTrip(sink) | Self::Saturation(sink) | Self::Decode(_, sink) = self {
            // SAFETY: each span is given to one task, which publishes.
            unsafe { sink.write(at.start, floats) };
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
        let mut floats = Aligned::new(tiling.cols);
        arch.dispatch(
            #[inline(always)]
            || {
                for index in tiles {
                    work.run(&tiling, index, tile.at(tiling.nth(index)), input, &mut floats);
                }
            },
        );
        publish();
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
    let is_kept = matches!(work, Work::Encode(_) | Work::Nothing);
    let params = Mutex::new(vec![0; if is_kept { layout.param_words() } else { 0 }]);
    pool::for_ranges(tiling.count(), tiling.per_task(), |tiles| {
        let params = is_kept.then_some(&params);
        arch.dispatch(FitTiles { tiling, tiles, fitter, input, params, work });
        publish();
    });
    params.into_inner().unwrap_or_else(PoisonError::into_inner)
}

struct FitTiles<'a> {
    tiling: Tiling<'a>,
    tiles: Range<usize>,
    fitter: Fitter,
    input: &'a [f32],
    params: Option<&'a Mutex<Vec<u32>>>,
    work: &'a Work<'a>,
}

impl WithSimd for FitTiles<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { tiling, input, fitter, .. } = self;
        let side = tiling.layout.block_cols();
        let (mut tile, mut floats) = (tiling.tile(), Aligned::new(tiling.cols));
        let mut lows = vec![0.0; tiling.cols.div_ceil(side).next_multiple_of(Fitter::BATCH)];
        let mut highs = lows.clone();
        // Steps of zero lead up to the first block from where words of both kinds start.
        let first = tiling.first_block(tiling.nth(self.tiles.start));
        let mut steps = Vec::with_capacity(64 + self.tiles.len() * lows.len());
        steps.resize(first % 32, Step::default());
        for index in self.tiles {
            let span = tiling.nth(index);
            let blocks = input[tiling.values(span)].chunks(side);
            let done = steps.len();
            let count = blocks.len();
            for ((low, high), block) in lows.iter_mut().zip(&mut highs).zip(blocks) {
                (*low, *high) = range(simd, block);
            }
            for (lows, highs) in lows.as_chunks().0.iter().zip(highs.as_chunks().0) {
                steps.extend_from_slice(&fitter.fit_batch(lows, highs));
            }
            steps.truncate(done + count);
            let own = &steps[done..];
            tile.set(span.len, [side; 2], |block| own[block]);
            self.work.run(&tiling, index, &mut tile, input, &mut floats);
        }
        if let Some(params) = self.params {
            merge(tiling.layout, first / 32, &steps, params);
        }
    }
}

/// Adds the steps of the blocks from `32 * group` on. Neighbouring tasks may share a word.
#[inline(always)]
fn merge(layout: &Layout, group: usize, steps: &[Step], params: &Mutex<Vec<u32>>) {
    let format = layout.format();
    let widths = [format.scale_bits(), format.zero_bits()];
    let [mut scales, mut zeros] = widths.map(|bits| vec![0; bits::words_for(steps.len(), bits)]);
    write_steps(format, steps, &mut scales, &mut zeros);
    let starts = [group * widths[0], layout.scale_words() + group * widths[1]];
    let mut params = params.lock().unwrap_or_else(PoisonError::into_inner);
    for (start, own) in starts.into_iter().zip([scales, zeros]) {
        params[start..].iter_mut().zip(own).for_each(|(word, own)| *word |= own);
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
