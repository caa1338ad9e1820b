//! The rule of ggml's K-quants and IQ4 types: the parameters of least squared error.
//!
//! Each block first gets the best of several trial grids, refined by least squares. The largest of
//! those set the super-block's two `f16`s. Each block then tries the multiples around the ones it
//! wanted, by the error that decoding would really give.
//!
//! Every operation is rounded alone and sums go by halves, so all executors choose the same.

use cubecl::prelude::*;

use super::grid_search::{Centered, best_grid, nearest_level, rolled, total};
use crate::{
    ScaleType,
    format::{
        Format, SUPER_BLOCK,
        exact::{self, add, mul, quotient, sub, within},
        qparams::{self, QParams, RawQParams},
        scale,
    },
};

/// The length of the `terms` buffer.
pub(crate) const TERMS: usize = 3 * 32;
/// The length of the `wanted` and `codes` buffers.
pub(crate) const SLOTS: usize = 4 * 16;
/// Smaller values round to zero under any `f16` scale, and their squares could be subnormal.
const TINY: f32 = 1e-9;
/// No `f16` scale reaches this far.
const VAST: f32 = 1e9;
const WORST: f32 = 1e38;

/// A value as the search takes it.
#[cube]
#[inline(always)]
pub(crate) fn prepared(value: f32) -> f32 {
    let number = within(exact::number(value), comptime![-VAST], VAST);
    select(number.abs() < TINY, 0.0f32, number)
}

/// The scale and offset that the block at `start` would take if they could be any floats.
#[cube]
#[inline(always)]
fn ideal(values: &[f32], start: usize, terms: &mut [f32], #[comptime] format: Format) -> QParams {
    let block_size = comptime![format.search_block_size()];
    let mut low = 0.0f32;
    let mut high = values[start];
    #[unroll]
    for i in 0..block_size {
        let value = values[start + i];
        low = select(value < low, value, low);
        high = select(value > high, value, high);
    }
    // With an offset, sums are of the distance from the lowest value, which keeps them small.
    let mut base = 0.0f32;
    let mut reach = select(high > -low, high, low);
    let mut sum = 0.0f32;
    if comptime![format.has_offset()] {
        base = low;
        reach = sub(high, low);
        #[unroll]
        for i in 0..block_size {
            terms[i] = sub(values[start + i], base);
        }
        sum = total(terms, 0usize, block_size);
    }

    let best = best_grid(values, start, Centered { base, reach, sum }, terms, format);
    QParams { scale: best.scale, zero_point: add(base, best.shift) }
}

#[cube]
#[inline(always)]
fn squared_error(
    values: &[f32],
    start: usize,
    qparams: QParams,
    terms: &mut [f32],
    #[comptime] format: Format,
) -> f32 {
    let block_size = comptime![format.search_block_size()];
    let offset =
        if comptime![format.has_offset()] { qparams.zero_point } else { exact::constant(0.0f32) };
    let inverse = quotient(1.0f32, qparams.scale);
    #[unroll]
    for i in 0..block_size {
        let level = nearest_level(mul(sub(values[start + i], offset), inverse), format);
        let error = sub(values[start + i], add(mul(level, qparams.scale), offset));
        terms[i] = mul(error, error);
    }
    total(terms, 0usize, block_size)
}

/// The code of the multiple of `unit` that is `away` from the one nearest to `wanted`.
#[cube]
#[inline(always)]
fn multiple(wanted: f32, unit: f32, away: f32, #[comptime] format: Format) -> u32 {
    let (lowest, highest) = (comptime![format.multiples().0], comptime![format.multiples().1]);
    let nearest = exact::nearest(within(quotient(wanted, unit), lowest, highest));
    (within(nearest + away, lowest, highest) - lowest) as u32
}

/// The outer code to try. A flat super-block has only the rounding of its `f16`s left to gain
/// on, so its later trials put its value on either end of the codes.
#[cube]
#[inline(always)]
fn outer_code(largest: QParams, flat: f32, trial: u32, #[comptime] format: Format) -> u32 {
    let (bottom, top) = (comptime![format.element.ends().0], comptime![format.element.ends().1]);
    let most = comptime![format.largest_multiple()];
    let mut code = scale::encode(quotient(largest.scale, most), ScaleType::F16);
    if comptime![format.has_offset()] {
        code |= scale::encode(quotient(largest.zero_point, most), ScaleType::F16) << 16;
        if trial > 0 && flat > 0.0f32 {
            // The offset takes back what rounding the scale up adds.
            let whole = comptime![top * most];
            let rounded = scale::encode_up(
                within(quotient(flat, whole), 0.0f32, 65_504.0f32),
                ScaleType::F16,
            );
            let excess = sub(mul(scale::decode(rounded, ScaleType::F16), whole), flat);
            code = rounded | (scale::encode(excess, ScaleType::F16) << 16);
        }
    } else if trial > 0 {
        let whole = select(trial == 1, comptime![bottom * most], comptime![top * most]);
        code = scale::encode(quotient(flat, whole), ScaleType::F16);
    }
    code
}

/// Searches [`Format::search_cols`] [`prepared`] values, and returns their outer code.
///
/// `codes` gets each block's scale and zero point code in turn. The other buffers are for working in.
#[cube]
#[inline(always)]
pub(crate) fn search(
    values: &[f32],
    codes: &mut [u32],
    wanted: &mut [f32],
    terms: &mut [f32],
    #[comptime] format: Format,
) -> u32 {
    let (block_size, cols) =
        (comptime![format.search_block_size()], comptime![format.search_cols()]);
    let blocks = comptime![cols / block_size];
    let mut largest_scale = 0.0f32;
    let mut largest_offset = 0.0f32;
    for block in 0..rolled(blocks) {
        let ideal = ideal(values, block * block_size, terms, format);
        wanted[2 * block] = ideal.scale;
        wanted[2 * block + 1] = ideal.zero_point.abs();
        largest_scale = select(ideal.scale.abs() > largest_scale.abs(), ideal.scale, largest_scale);
        largest_offset = largest_offset.max(ideal.zero_point.abs());
    }
    let largest = QParams { scale: largest_scale, zero_point: largest_offset };
    let mut unlike = 0u32;
    for i in 0..rolled(cols) {
        unlike |= values[i].to_bits() ^ values[0usize].to_bits();
    }

    let scales = comptime![if format.has_super_blocks() { 3u32 } else { 1u32 }];
    let tries = comptime![if format.has_offset() { 3 * scales } else { scales }];
    let mut least = exact::constant(WORST);
    let mut chosen = 0u32;
    for trial in 0..select(unlike == 0, 3u32, 1u32) {
        let outer = outer_code(largest, values[0usize], trial, format);
        let units = qparams::outer(outer, format);
        let flat_unit = quotient(largest_scale, comptime![format.largest_multiple()]);
        let unit = select(trial == 0, units.scale, flat_unit);
        let mut sum = 0.0f32;
        for block in 0..rolled(blocks) {
            let mut best = exact::constant(WORST);
            for near in 0..rolled(comptime![tries as usize]) as u32 {
                let mut scale = outer;
                let mut zero_point = 0u32;
                if comptime![format.has_super_blocks()] {
                    scale = multiple(wanted[2 * block], unit, away(near % 3), format);
                }
                if comptime![format.has_offset()] {
                    zero_point =
                        multiple(wanted[2 * block + 1], units.zero_point, away(near / 3), format);
                }
                let qparams = qparams::decode(RawQParams { scale, zero_point, outer }, format);
                let error = squared_error(values, block * block_size, qparams, terms, format);
                if error < best {
                    best = error;
                    codes[comptime![SLOTS / 2] + 2 * block] = scale;
                    codes[comptime![SLOTS / 2 + 1] + 2 * block] = zero_point;
                }
            }
            sum = add(sum, best);
        }
        if sum < least {
            least = sum;
            chosen = outer;
            for slot in 0..comptime![2 * blocks].runtime() {
                codes[slot] = codes[comptime![SLOTS / 2] + slot];
            }
        }
    }
    chosen
}

/// 0, 1 and -1, so that the nearest multiple wins a tie.
#[cube]
#[inline(always)]
fn away(index: u32) -> f32 {
    select(index == 2, -1.0f32, index as f32)
}

/// Searches up to [`Format::search_cols`] values, and fills in the blocks that they have.
#[inline(always)]
pub(crate) fn search_into(values: &[f32], blocks: &mut [RawQParams], format: Format) {
    let (mut padded, mut codes) = ([0.0; SUPER_BLOCK], [0; SLOTS]);
    padded.iter_mut().zip(values).for_each(|(slot, &value)| *slot = prepared(value));
    let outer = search(&padded, &mut codes, &mut [0.0; SLOTS], &mut [0.0; TERMS], format);
    for (block, &[scale, zero_point]) in blocks.iter_mut().zip(codes.as_chunks().0) {
        *block = RawQParams { scale, zero_point, outer };
    }
}
