//! Choosing parameters, and working with them while the values are still in cache.

mod batch;
mod groups;

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use pulp::{Arch, Simd, WithSimd};

use self::{
    batch::{BATCH, Batch},
    groups::Groups,
};
use super::{
    elementwise::{Work, with_given},
    known::with_known,
    lanes::Vectorize,
    memory::{Aligned, publish},
    pool::{self, Disjoint},
    ranges::Ranges,
    scan,
    tile::{Tile, Values},
    tiling::Tiling,
};
use crate::{
    Layout, Mapping, ScaleType, bits,
    element::Element,
    fit::{Choice, extent, mean, search},
    format::{Anchor, Format, Origin, Rounding, Rule, Scale},
    params::pack_stored,
    reference,
    step::{self, Stored},
};

/// The values that one task searches.
const SEARCH_TASK: usize = 1 << 12;

/// Does `work` with parameters fitted to the input. Returns them, unless the work writes floats.
pub(super) fn with_fitted(arch: Arch, input: &[f32], layout: &Layout, work: &Work<'_>) -> Vec<u32> {
    let (tiling, format) = (Tiling::for_uses(layout, work.uses()), layout.format());
    let mut thresholds = Vec::new();
    let params = if input.is_empty() || layout.param_words() == 0 {
        reference::fit(input, layout).unwrap_or_default()
    } else if let Rule::Search { .. } = format.rule {
        pack_stored(layout, by_search(arch, input, layout).into_iter())
    } else {
        let outer =
            layout.outer().map_or(0, |outer| with_fitted(arch, input, &outer, &Work::Nothing)[0]);
        if tiling.holds_blocks {
            return by_tiles(arch, input, tiling, outer, work);
        }
        let choices = across_tiles(arch, input, tiling, outer);
        if format.fits_threshold() {
            thresholds.extend(choices.iter().map(|choice| choice.aim.scale));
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
    if format.fits_extent() {
        return extents.map(|extent| extent::choose(extent, outer, format)).collect();
    }
    let peaks: Vec<_> = extents.map(|extent| peak((extent.below, extent.above))).collect();
    mean::choose_all(&peaks, |least| scan::totals(arch, input, tiling, [&peaks, least]), format)
}

fn by_search(arch: Arch, input: &[f32], layout: &Layout) -> Vec<Stored> {
    let (format, cols, grid_cols) = (layout.format(), layout.cols(), layout.grid_cols());
    let (span, side) = (format.search_span(), format.search_side());
    let mut stored = vec![Stored::default(); layout.blocks()];
    let (shared, row_spans) = (Disjoint::new(&mut stored), cols.div_ceil(span));
    pool::for_ranges(layout.rows() * row_spans, SEARCH_TASK / span, |spans| {
        for (row, col) in spans.map(|index| (index / row_spans, index % row_spans * span)) {
            let values = &input[row * cols + col..][..span.min(cols - col)];
            // SAFETY: each task has its own spans, and so its own blocks.
            let blocks =
                unsafe { shared.part(row * grid_cols + col / side, values.len().div_ceil(side)) };
            search_span(arch, values, blocks, format);
        }
    });
    stored
}

fn search_span(arch: Arch, values: &[f32], blocks: &mut [Stored], format: Format) {
    use {Element::*, Origin::*, Rule::Search};
    arch.vectorize(
        #[inline(always)]
        || {
            with_known!(
                format,
                search::search_into(values, blocks, format),
                [element: Integer(kind), origin: Implied, rule: Search { side: 16 }],
                [element: Integer(kind), origin: Offset, rule: Search { side: 16 }],
                [element: Integer(kind), origin: Offset, rule: Search { side: 32 }],
                [element: Table(kind), origin: Implied, rule: Search { side: 32 }],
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

/// A task's scale fields and origin fields.
type Fields = [Vec<u32>; 2];

impl WithSimd for FitTiles<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { tiling, input, outer, .. } = self;
        let (format, side) = (tiling.layout.format(), tiling.layout.block_cols());
        let (mut tile, mut floats) =
            (tiling.tile(self.arch, self.work.uses()), Aligned::new(tiling.cols));
        let most = tiling.cols.div_ceil(side).next_multiple_of(BATCH);
        let (mut ranges, mut signs) = (Ranges::new(most, format), vec![0; most]);
        // Fields of zero lead up to the first block from where words of both kinds start.
        let first = tiling.first_block(tiling.nth(self.tiles.start));
        let mut done = first % 32;
        let mut fields = [(); 2].map(|()| vec![0; done + self.tiles.len() * most]);
        let only_fits = matches!(self.work, Work::Nothing);
        for index in self.tiles {
            let span = tiling.nth(index);
            let values = Values::new(input, tiling.values(span));
            let blocks = values.own.chunks(side);
            let [scanning, ahead] =
                if only_fits { [values.ahead; 2] } else { values.ahead.shared(span.len) };
            ranges.scan(simd, values.own, side, scanning);
            if format.needs_sign() {
                let ends = ranges.lows.iter().zip(ranges.highs.iter());
                for (((low, high), sign), block) in ends.zip(&mut signs).zip(blocks.clone()) {
                    *sign = extent::first_sign(block, -*low, *high, format);
                }
            }
            if format.fits_extent() {
                by_extents((&ranges, &signs), outer, &mut tile, &mut fields, done, format);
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
                    fields[0][done + block] = choice.stored.scale;
                    tile.blocks[0].set(block, step::step(choice.stored, format));
                    tile.blocks[1].set(block, choice.aim);
                }
            }
            done += blocks.len();
            if !only_fits {
                tile.spread(simd, span.len, [side; 2], Some(&ranges));
                self.work.run(&tiling, span, &mut tile, Values { ahead, ..values }, &mut floats);
            }
        }
        if let Some(params) = self.params {
            merge(tiling.layout, first / 32, fields.each_ref().map(|own| &own[..done]), params);
        }
    }
}

/// Sets the tile's blocks, and the fields from `first` on.
#[inline(always)]
fn by_extents(
    (ranges, signs): (&Ranges, &[u32]),
    outer: u32,
    tile: &mut Tile,
    fields: &mut Fields,
    first: usize,
    format: Format,
) {
    use {Element::*, Mapping::*, Origin::*, Rounding::*, Rule::*, ScaleType::*};
    with_known!(
        format,
        for start in (0..signs.len()).step_by(BATCH) {
            let ends = [&ranges.lows[start..], &ranges.highs[start..]];
            let batch = Batch::choose(ends, &signs[start..], outer, format);
            for (kind, blocks) in tile.blocks.iter_mut().enumerate() {
                fields[kind][first + start..][..BATCH].copy_from_slice(&batch.fields[kind]);
                batch.write_steps(kind, [&mut blocks.scales[start..], &mut blocks.origins[start..]]);
            }
        },
        [element: Integer(kind), scale: Scale::Float(Bf16), origin: Implied, rounding: Quotient, rule: Range(Symmetric)],
        [element: Integer(kind), scale: Scale::Float(Bf16), origin: ZeroPoint, rounding: Quotient, rule: Range(Affine)],
        [element: Integer(kind), scale: Scale::Float(Bf16), origin: Origin::Offset, rounding: Even, rule: Range(Mapping::Offset)],
        [element: Integer(kind), scale: Scale::Float(F16), origin: Origin::Offset, rounding: TiesUp, rule: Ggml(Anchor::Minimum)],
        [element: Table(kind), scale: Scale::Float(Bf16), origin: Implied, rounding: Even, rule: Range(Symmetric)],
        [element: Integer(kind), scale: Scale::Float(F16), origin: Implied, rounding: TiesAway, rule: Ggml(anchor)],
        [element: Integer(kind), scale: Scale::Float(F16), origin: Implied, rounding: TiesUp, rule: Ggml(anchor)],
        [element: Float(kind), scale: Scale::Float(E8M0), origin: Implied, rounding: Even, rule: Power(power)],
        [element: Float(kind), scale: Scale::Float(E4M3), origin: Implied, rounding: Even, rule: Range(Symmetric)],
    )
}

/// Adds the fields of the blocks from `32 * group` on. Neighbouring tasks may share a word.
#[inline(always)]
fn merge(layout: &Layout, group: usize, fields: [&[u32]; 2], params: &Mutex<Vec<u32>>) {
    let format = layout.format();
    let parts = [(0, format.scale_bits()), (layout.scale_words(), format.origin_bits())];
    for ((start, bits), fields) in parts.into_iter().zip(fields).filter(|part| part.0.1 > 0) {
        let own = bits::pack(fields, bits);
        let mut params = params.lock().unwrap_or_else(PoisonError::into_inner);
        params[start + group * bits..].iter_mut().zip(own).for_each(|(word, own)| *word |= own);
    }
}
