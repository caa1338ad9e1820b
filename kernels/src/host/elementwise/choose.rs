//! Choosing parameters, and working with them while the values are still in cache.

mod batch;
mod groups;

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use pulp::{Arch, Simd, WithSimd};

use super::{work::{Work, with_given}, scan, tile::{Tile, Values}, tiling::Tiling};
use crate::{host::{fit::{batch::{BATCH, Batch}, groups::Groups}, simd::{specialize::with_known, lanes::Vectorize}, runtime::{memory::{Aligned, publish}, pool::{self, Disjoint}}, ranges::Ranges}, Layout, Mapping, ScaleType, format::{bits, element::Element, Anchor, Format, ZeroKind, rounding::Rounding, Rule, Scale, qparams::{self, RawQParams}}, rules::{Choice, min_max, mean, search}, tensor::params::pack_stored, reference};

/// The values that one task searches.
const SEARCH_TASK: usize = 1 << 12;

/// Does `work` with parameters fitted to the input. Returns them, unless the work writes floats.
pub(crate) fn with_fitted(arch: Arch, input: &[f32], layout: &Layout, work: &Work<'_>) -> Vec<u32> {
    let (tiling, format) = (Tiling::for_uses(layout, work.uses()), layout.format());
    let mut thresholds = Vec::new();
    let params = if input.is_empty() || layout.param_words() == 0 {
        reference::choose_qparams(input, layout).unwrap_or_default()
    } else if let Rule::Search { .. } = format.rule {
        pack_stored(layout, by_search(arch, input, layout).into_iter())
    } else {
        let outer =
            layout.outer().map_or(0, |outer| with_fitted(arch, input, &outer, &Work::Nothing)[0]);
        if tiling.holds_blocks {
            return by_tiles(arch, input, tiling, outer, work);
        }
        let choices = across_tiles(arch, input, tiling, outer);
        if format.has_chosen_threshold() {
            thresholds.extend(choices.iter().map(|choice| choice.inverse.scale));
        }
        pack_stored(layout, choices.into_iter().map(|choice| choice.stored))
    };
    if !matches!(work, Work::Nothing) {
        with_given(arch, input, layout, (&params, &thresholds), work);
    }
    params
}

fn peak((low, high): (f32, f32)) -> u32 {
    mean::size(low).max(mean::size(high))
}

fn across_tiles(arch: Arch, input: &[f32], tiling: Tiling<'_>, outer: u32) -> Vec<Choice> {
    let (format, extents) =
        (tiling.layout.format(), scan::extents(arch, input, tiling).into_iter());
    if format.uses_min_max() {
        return extents.map(|extent| min_max::choose(extent, outer, format)).collect();
    }
    let peaks: Vec<_> = extents.map(|extent| peak((extent.below, extent.above))).collect();
    mean::choose_all(&peaks, |least| scan::totals(arch, input, tiling, [&peaks, least]), format)
}

fn by_search(arch: Arch, input: &[f32], layout: &Layout) -> Vec<RawQParams> {
    let (format, cols, grid_cols) = (layout.format(), layout.cols(), layout.grid_cols());
    let (span, block_size) = (format.search_cols(), format.search_block_size());
    let mut stored = vec![RawQParams::default(); layout.blocks()];
    let (shared, row_spans) = (Disjoint::new(&mut stored), cols.div_ceil(span));
    pool::for_ranges(layout.rows() * row_spans, SEARCH_TASK / span, |spans| {
        for (row, col) in spans.map(|index| (index / row_spans, index % row_spans * span)) {
            let values = &input[row * cols + col..][..span.min(cols - col)];
            // SAFETY: each task has its own spans, and so its own blocks.
            let blocks =
                unsafe { shared.part(row * grid_cols + col / block_size, values.len().div_ceil(block_size)) };
            search_cols(arch, values, blocks, format);
        }
    });
    stored
}

fn search_cols(arch: Arch, values: &[f32], blocks: &mut [RawQParams], format: Format) {
    use {Element::*, ZeroKind::*, Rule::Search};
    arch.vectorize(
        #[inline(always)]
        || {
            with_known!(
                format,
                search::search_into(values, blocks, format),
                [element: Integer(kind), zero_point: Implied, rule: Search { block_size: 16 }],
                [element: Integer(kind), zero_point: Offset, rule: Search { block_size: 16 }],
                [element: Integer(kind), zero_point: Offset, rule: Search { block_size: 32 }],
                [element: Table(kind), zero_point: Implied, rule: Search { block_size: 32 }],
            )
        },
    );
}

fn by_tiles(
    arch: Arch,
    input: &[f32],
    tiling: Tiling<'_>,
    outer: u32,
    work: &Work<'_>,
) -> Vec<u32> {
    let (layout, is_kept) = (tiling.layout, matches!(work, Work::Encode(_) | Work::Nothing));
    let mut params = vec![0; if is_kept { layout.param_words() } else { 0 }];
    if is_kept && layout.format().has_tensor_scale() {
        params[layout.outer_start()] = outer;
    }
    let groups = Groups::new(arch, layout, work);
    let left = groups.as_ref().map(|groups| groups.run(arch, input, work, &mut params));
    let (tiling, params) = (groups.as_ref().map_or(tiling, Groups::tiling), Mutex::new(params));
    let fit = |tiles| {
        let params = is_kept.then_some(&params);
        arch.dispatch(FitTiles { arch, tiling, tiles, outer, input, params, work });
        publish();
    };
    match left {
        Some(left) => pool::run(left.len(), &|task| fit(left[task].clone())),
        None => pool::for_ranges(tiling.count(), tiling.per_long_task(), fit),
    }
    params.into_inner().unwrap_or_else(PoisonError::into_inner)
}

struct FitTiles<'a> {
    arch: Arch,
    tiling: Tiling<'a>,
    tiles: Range<usize>,
    outer: u32,
    input: &'a [f32],
    params: Option<&'a Mutex<Vec<u32>>>,
    work: &'a Work<'a>,
}

/// A task's scale codes and zero point codes.
type Codes = [Vec<u32>; 2];

impl WithSimd for FitTiles<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { tiling, input, outer, .. } = self;
        let (format, block_size) = (tiling.layout.format(), tiling.layout.block_cols());
        let (mut tile, mut floats) =
            (tiling.tile(self.arch, self.work.uses()), Aligned::new(tiling.cols));
        let most = tiling.cols.div_ceil(block_size).next_multiple_of(BATCH);
        let (mut ranges, mut signs) = (Ranges::new(most, format), vec![0; most]);
        // Codes of zero lead up to the first block from where words of both kinds start.
        let first = tiling.first_block(tiling.nth(self.tiles.start));
        let mut done = first % 32;
        let mut codes = [(); 2].map(|()| vec![0; done + self.tiles.len() * most]);
        let only_fits = matches!(self.work, Work::Nothing);
        for index in self.tiles {
            let span = tiling.nth(index);
            let values = Values::new(input, tiling.values(span));
            let blocks = values.own.chunks(block_size);
            let [scanning, ahead] =
                if only_fits { [values.ahead; 2] } else { values.ahead.shared(span.len) };
            ranges.scan(simd, values.own, block_size, scanning);
            if format.needs_sign() {
                let ends = ranges.lows.iter().zip(ranges.highs.iter());
                for (((low, high), sign), block) in ends.zip(&mut signs).zip(blocks.clone()) {
                    *sign = min_max::first_sign(block, -*low, *high, format);
                }
            }
            if format.uses_min_max() {
                by_extents((&ranges, &signs), outer, &mut tile, &mut codes, done, format);
            } else {
                let ends = ranges.lows.iter().zip(ranges.highs.iter()).take(blocks.len());
                let peaks: Vec<_> = ends.map(|(&low, &high)| peak((low, high))).collect();
                let totals = |least: &[u32]| {
                    let mut totals = Vec::with_capacity(least.len());
                    simd.vectorize(
                        #[inline(always)]
                        || {
                            for ((block, &peak), &least) in blocks.clone().zip(&peaks).zip(least) {
                                totals.push(mean::total(block, peak, least));
                            }
                        },
                    );
                    totals
                };
                for (block, choice) in
                    mean::choose_all(&peaks, totals, format).into_iter().enumerate()
                {
                    codes[0][done + block] = choice.stored.scale;
                    tile.blocks[0].set(block, qparams::decode(choice.stored, format));
                    tile.blocks[1].set(block, choice.inverse);
                }
            }
            done += blocks.len();
            if !only_fits {
                tile.spread(simd, span.len, [block_size; 2], Some(&ranges));
                self.work.run(&tiling, span, &mut tile, Values { ahead, ..values }, &mut floats);
            }
        }
        if let Some(params) = self.params {
            merge(tiling.layout, first / 32, codes.each_ref().map(|own| &own[..done]), params);
        }
    }
}

/// Sets the tile's blocks, and the codes from `first` on.
#[inline(always)]
fn by_extents(
    (ranges, signs): (&Ranges, &[u32]),
    outer: u32,
    tile: &mut Tile,
    codes: &mut Codes,
    first: usize,
    format: Format,
) {
    use {Element::*, Mapping::*, ZeroKind::*, Rounding::*, Rule::*, ScaleType::*};
    with_known!(
        format,
        for start in (0..signs.len()).step_by(BATCH) {
            let ends = [&ranges.lows[start..], &ranges.highs[start..]];
            let batch = Batch::choose(ends, &signs[start..], outer, format);
            for (kind, blocks) in tile.blocks.iter_mut().enumerate() {
                codes[kind][first + start..][..BATCH].copy_from_slice(&batch.codes[kind]);
                batch.write_steps(kind, [&mut blocks.scales[start..], &mut blocks.zero_points[start..]]);
            }
        },
        [element: Integer(kind), scale: Scale::Float(Bf16), zero_point: Implied, rounding: Quotient, rule: Range(Symmetric)],
        [element: Integer(kind), scale: Scale::Float(Bf16), zero_point: ZeroPoint, rounding: Quotient, rule: Range(Affine)],
        [element: Integer(kind), scale: Scale::Float(Bf16), zero_point: ZeroKind::Offset, rounding: Even, rule: Range(Mapping::Offset)],
        [element: Integer(kind), scale: Scale::Float(F16), zero_point: ZeroKind::Offset, rounding: TiesUp, rule: Ggml(Anchor::Minimum)],
        [element: Table(kind), scale: Scale::Float(Bf16), zero_point: Implied, rounding: Even, rule: Range(Symmetric)],
        [element: Integer(kind), scale: Scale::Float(F16), zero_point: Implied, rounding: TiesAway, rule: Ggml(anchor)],
        [element: Integer(kind), scale: Scale::Float(F16), zero_point: Implied, rounding: TiesUp, rule: Ggml(anchor)],
        [element: Float(kind), scale: Scale::Float(E8M0), zero_point: Implied, rounding: Even, rule: Power(power)],
        [element: Float(kind), scale: Scale::Float(E4M3), zero_point: Implied, rounding: Even, rule: Range(Symmetric)],
    )
}

/// Adds the codes of the blocks from `32 * group` on. Neighbouring tasks may share a word.
#[inline(always)]
fn merge(layout: &Layout, group: usize, codes: [&[u32]; 2], params: &Mutex<Vec<u32>>) {
    let format = layout.format();
    let parts = [(0, format.scale_bits()), (layout.scale_words(), format.zero_point_bits())];
    for ((start, bits), codes) in parts.into_iter().zip(codes).filter(|part| part.0.1 > 0) {
        let own = bits::pack(codes, bits);
        let mut params = params.lock().unwrap_or_else(PoisonError::into_inner);
        params[start + group * bits..].iter_mut().zip(own).for_each(|(word, own)| *word |= own);
    }
}
