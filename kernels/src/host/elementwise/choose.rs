//! Choosing qparams, and using them while the values are still in cache.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use pulp::{Arch, Simd, WithSimd};

use super::{broadcast::BlockSizes, scan, tile::Tile, tiling::Tiling, work::Work};
use crate::{
    Layout, Mapping, ScaleType,
    format::{
        Anchor, Format, Rule, Scale, ZeroKind, bits,
        element::Element,
        qparams::{self, RawQParams},
        rounding::Rounding,
    },
    host::{
        runtime::pool::{self, Disjoint},
        simd::specialize::specialize,
    },
    reference,
    rules::{
        Choice, mean,
        min_max::{self, Extent},
        search,
    },
    tensor::params::{QParamReader, pack_stored},
};

/// The values that one task searches.
const SEARCH_TASK: usize = 1 << 12;
/// The blocks whose qparams are chosen in one vector.
const BATCH: usize = 16;

/// Does `work` with qparams that are chosen from the input, and returns their buffer.
pub(crate) fn with_chosen(arch: Arch, input: &[f32], layout: &Layout, work: &Work<'_>) -> Vec<u32> {
    let (tiling, format) = (Tiling::new(layout), layout.format());
    let mut thresholds = Vec::new();
    let params = if input.is_empty() || layout.param_words() == 0 {
        reference::choose_qparams(input, layout).unwrap_or_default()
    } else if let Rule::Search { .. } = format.rule {
        pack_stored(layout, by_search(arch, input, layout).into_iter())
    } else {
        let outer =
            layout.outer().map_or(0, |outer| with_chosen(arch, input, &outer, &Work::Nothing)[0]);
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
        work.with_given(arch, input, QParamReader::new(layout, &params), &thresholds);
    }
    params
}

fn peak(low: f32, high: f32) -> u32 {
    mean::size(low).max(mean::size(high))
}

fn across_tiles(arch: Arch, input: &[f32], tiling: Tiling<'_>, outer: u32) -> Vec<Choice> {
    let (format, extents) = (tiling.layout.format(), scan::extents(arch, input, tiling));
    if format.uses_min_max() {
        return extents.into_iter().map(|extent| min_max::choose(extent, outer, format)).collect();
    }
    let peaks: Vec<_> = extents.iter().map(|extent| peak(extent.below, extent.above)).collect();
    mean::choose_all(&peaks, |least| scan::totals(arch, input, tiling, &peaks, least), format)
}

fn by_search(arch: Arch, input: &[f32], layout: &Layout) -> Vec<RawQParams> {
    use {Element::*, Rule::Search, ZeroKind::*};
    let (format, cols, grid_cols) = (layout.format(), layout.cols(), layout.grid_cols());
    let (width, block_size) = (format.search_cols(), format.search_block_size());
    let mut stored = vec![RawQParams::default(); layout.blocks()];
    let (shared, per_row) = (Disjoint::new(&mut stored), cols.div_ceil(width));
    pool::for_ranges(layout.rows() * per_row, SEARCH_TASK / width, |pieces| {
        for (row, col) in pieces.map(|index| (index / per_row, index % per_row * width)) {
            let values = &input[row * cols + col..][..width.min(cols - col)];
            let first = row * grid_cols + col / block_size;
            // SAFETY: each task has its own pieces of rows, and so its own blocks.
            let blocks = unsafe { shared.part(first, values.len().div_ceil(block_size)) };
            specialize!(
                arch,
                format,
                search::search_into(values, blocks, format),
                [element: Integer(kind), zero_point: Implied, rule: Search { block_size: 16 }],
                [element: Integer(kind), zero_point: Offset, rule: Search { block_size: 16 }],
                [element: Integer(kind), zero_point: Offset, rule: Search { block_size: 32 }],
                [element: Table(kind), zero_point: Implied, rule: Search { block_size: 32 }],
            );
        }
    });
    stored
}

/// For blocks that each lie in one tile.
fn by_tiles(
    arch: Arch,
    input: &[f32],
    tiling: Tiling<'_>,
    outer: u32,
    work: &Work<'_>,
) -> Vec<u32> {
    let mut params = vec![0; tiling.layout.param_words()];
    if tiling.layout.format().has_tensor_scale() {
        params[tiling.layout.outer_start()] = outer;
    }
    let params = Mutex::new(params);
    pool::for_ranges(tiling.count(), tiling.per_task(), |tiles| {
        arch.dispatch(Task { arch, tiling, tiles, outer, input, params: &params, work });
    });
    params.into_inner().unwrap_or_else(PoisonError::into_inner)
}

/// The extents of a tile's blocks, in whole batches.
struct Extents {
    lows: Vec<f32>,
    highs: Vec<f32>,
    signs: Vec<u32>,
}

struct Task<'a> {
    arch: Arch,
    tiling: Tiling<'a>,
    tiles: Range<usize>,
    outer: u32,
    input: &'a [f32],
    params: &'a Mutex<Vec<u32>>,
    work: &'a Work<'a>,
}

impl WithSimd for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { arch, tiling, tiles, outer, input, params, work } = self;
        let (format, block_size) = (tiling.layout.format(), tiling.layout.block_cols());
        let mut tile = Tile::new(arch, tiling.layout, tiling.cols, work.uses());
        let most = tiling.cols.div_ceil(block_size).next_multiple_of(BATCH);
        let mut extents =
            Extents { lows: vec![0.0; most], highs: vec![0.0; most], signs: vec![0; most] };
        // Zeros lead up to the task's first block from a block that starts a word.
        let first = tiling.first_block(tiling.nth(tiles.start));
        let mut done = first % 32;
        let mut stored = [(); 2].map(|()| vec![0; done + tiles.len() * most]);
        for span in tiles.map(|index| tiling.nth(index)) {
            let values = &input[tiling.values(span)];
            let blocks = values.chunks(block_size);
            scan::block_ranges(
                simd,
                values,
                block_size,
                format.extent_floor(),
                &mut extents.lows,
                &mut extents.highs,
            );
            for (index, block) in blocks.clone().enumerate().filter(|_| format.needs_sign()) {
                extents.signs[index] =
                    min_max::first_sign(block, -extents.lows[index], extents.highs[index], format);
            }
            if format.uses_min_max() {
                by_min_max(
                    &extents,
                    outer,
                    &mut tile,
                    stored.each_mut().map(|all| &mut all[done..]),
                    format,
                );
            } else {
                let peaks: Vec<_> = (0..blocks.len())
                    .map(|block| peak(extents.lows[block], extents.highs[block]))
                    .collect();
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
                    stored[0][done + block] = choice.stored.scale;
                    tile.blocks[0].set(block, qparams::decode(choice.stored, format));
                    tile.blocks[1].set(block, choice.inverse);
                }
            }
            done += blocks.len();
            if !matches!(work, Work::Nothing) {
                tile.broadcast(span.len, BlockSizes { first: block_size, others: block_size });
                // SAFETY: each task has its own tiles.
                unsafe { work.run(&tiling, span, &mut tile, input) };
            }
        }
        // Neighbouring tasks may share a word.
        let parts =
            [(0, format.scale_bits()), (tiling.layout.scale_words(), format.zero_point_bits())];
        for ((start, bits), stored) in parts.into_iter().zip(&stored).filter(|part| part.0.1 > 0) {
            let packed = bits::pack(&stored[..done], bits);
            let mut params = params.lock().unwrap_or_else(PoisonError::into_inner);
            params[start + first / 32 * bits..]
                .iter_mut()
                .zip(packed)
                .for_each(|(word, new)| *word |= new);
        }
    }
}

/// Sets the tile's blocks, and writes their scales and zero points as they are `stored`.
fn by_min_max(
    extents: &Extents,
    outer: u32,
    tile: &mut Tile,
    stored: [&mut [u32]; 2],
    format: Format,
) {
    use {Element::*, Mapping::*, Rounding::*, Rule::*, ScaleType::*, ZeroKind::*};
    specialize!(
        tile.arch,
        format,
        for index in 0..extents.signs.len() / BATCH {
            let batch = index * BATCH..(index + 1) * BATCH;
            let (lows, highs, signs) = (&extents.lows[batch.clone()], &extents.highs[batch.clone()], &extents.signs[batch]);
            // The loop vectorizes only over arrays that nothing else can point to.
            let (mut raw, mut floats) = ([[0; BATCH]; 2], [[[0.0; BATCH]; 2]; 2]);
            for lane in 0..BATCH {
                let extent = Extent { below: -lows[lane], above: highs[lane], sign: signs[lane] };
                let choice = min_max::choose(extent, outer, format);
                (raw[0][lane], raw[1][lane]) = (choice.stored.scale, choice.stored.zero_point);
                for (floats, qparams) in floats.iter_mut().zip([qparams::decode(choice.stored, format), choice.inverse]) {
                    (floats[0][lane], floats[1][lane]) = (qparams.scale, qparams.zero_point);
                }
            }
            for (kind, blocks) in tile.blocks.iter_mut().enumerate() {
                stored[kind][index * BATCH..][..BATCH].copy_from_slice(&raw[kind]);
                blocks.scales[index * BATCH..][..BATCH].copy_from_slice(&floats[kind][0]);
                blocks.zero_points[index * BATCH..][..BATCH].copy_from_slice(&floats[kind][1]);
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
    );
}
