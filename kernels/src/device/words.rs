//! Reading and writing the fields of packed buffers in a kernel.

use cubecl::prelude::*;

use super::geometry::Geometry;
use crate::{
    bits::mask,
    element::{Fields, Quad, Steps},
    format::Format,
    scale,
};

/// The word and the bit at which a field starts.
#[cube]
fn position(index: usize, #[comptime] bits: usize) -> (usize, u32) {
    let word = if comptime![bits.is_power_of_two()] {
        index / comptime![32 / bits]
    } else {
        // `index * bits` could overflow.
        index / 32 * bits + index % 32 * bits / 32
    };
    (word, (index % 32 * bits % 32) as u32)
}

/// The word in which a field starts, and the next if fields can straddle.
#[cube]
fn fetch(words: &[u32], start: usize, index: usize, #[comptime] bits: usize) -> (u32, u32) {
    let mut low = 0u32;
    let mut high = 0u32;
    if comptime![bits > 0] {
        let (word, _) = position(index, bits);
        low = words[start + word];
        if comptime![!bits.is_power_of_two()] {
            high = words[(start + word + 1).min(words.len() - 1)];
        }
    }
    (low, high)
}

/// The bits from a field on, low bits first: at least four fields' worth, or one of 16 bits or more.
#[cube]
fn align(low: u32, high: u32, index: usize, #[comptime] bits: usize) -> u32 {
    let (_, shift) = position(index, bits);
    if comptime![bits.is_power_of_two()] {
        low >> shift
    } else {
        // Two shifts, because one of 32 is undefined.
        (low >> shift) | ((high << 1) << (31 - shift))
    }
}

/// Four fields from `col`, a multiple of four, each in the low bits of its word.
#[cube]
pub(super) fn read_quad(
    codes: &[u32],
    start: usize,
    col: usize,
    #[comptime] bits: usize,
) -> Fields {
    let (low, high) = fetch(codes, start, col, bits);
    let first = align(low, high, col, bits);
    let mut fields = Fields::empty();
    #[unroll]
    for i in 0..4usize {
        let word = if comptime![i * bits < 32] {
            first
        } else {
            codes[(start + col / 2 + 1).min(codes.len() - 1)]
        };
        fields.insert(i, word >> comptime![(i * bits % 32) as u32]);
    }
    fields
}

/// The words that hold a block's parameters. A unit waits for them only when it decodes them.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct StepWords {
    pub scale: u32,
    pub zero_low: u32,
    pub zero_high: u32,
}

#[cube]
pub(super) fn fetch_step(
    params: &[u32],
    zeros_start: usize,
    block: usize,
    #[comptime] format: Format,
) -> StepWords {
    let (scale, _) = fetch(params, 0usize, block, comptime![format.scale_bits()]);
    let (zero_low, zero_high) = fetch(params, zeros_start, block, comptime![format.zero_bits()]);
    StepWords { scale, zero_low, zero_high }
}

/// A block's scale and zero field.
#[cube]
pub(super) fn decode_step(
    words: StepWords,
    block: usize,
    #[comptime] format: Format,
) -> (f32, f32) {
    let scale = if comptime![format.scale.is_some()] {
        let field = align(words.scale, 0u32, block, comptime![format.scale_bits()]);
        scale::decode(field, comptime![format.scale.unwrap()])
    } else {
        f32::new(1.0f32)
    };
    let zero = if comptime![format.is_affine()] {
        let field = align(words.zero_low, words.zero_high, block, comptime![format.bits()]);
        f32::cast_from(field & comptime![mask(format.bits())])
    } else {
        f32::new(comptime![format.implied_zero()])
    };
    (scale, zero)
}

#[cube]
pub(super) fn read_step(
    params: &[u32],
    zeros_start: usize,
    block: usize,
    #[comptime] format: Format,
) -> (f32, f32) {
    decode_step(fetch_step(params, zeros_start, block, format), block, format)
}

#[cube]
pub(super) fn uniform_steps(scale: f32, zero: f32) -> Steps {
    Steps { scale: Quad::new(scale), zero: Quad::new(zero) }
}

/// The steps of each quad of the run at `col` of `row`.
#[cube]
pub(super) fn read_steps(
    params: &[u32],
    geometry: &Geometry,
    row: usize,
    col: usize,
    #[comptime] format: Format,
) -> Sequence<Steps> {
    let first = geometry.first_block(row);
    let mut run = Sequence::new();
    if comptime![geometry.uniform] {
        let block = first + geometry.block_cols.div(col);
        let (scale, zero) = read_step(params, geometry.zeros_start, block, format);
        #[unroll]
        for _quad in 0..comptime![geometry.run / 4] {
            run.push(uniform_steps(scale, zero));
        }
    } else {
        #[unroll]
        for quad in 0..comptime![geometry.run / 4] {
            let mut scales = Quad::empty();
            let mut zeros = Quad::empty();
            #[unroll]
            for i in 0..4usize {
                let own = (col + comptime![4 * quad + i]).min(geometry.cols - 1);
                let block = first + geometry.block_cols.div(own);
                let (scale, zero) = read_step(params, geometry.zeros_start, block, format);
                scales.insert(i, scale);
                zeros.insert(i, zero);
            }
            run.push(Steps { scale: scales, zero: zeros });
        }
    }
    run
}

/// Writes a field of a word that other units are writing too. Each clears and sets only its own
/// bits, so the buffer needs no clearing first. The last field also clears the padding.
#[cube]
fn write_shared(
    words: &mut [Atomic<u32>],
    start: usize,
    index: usize,
    field: u32,
    is_last: bool,
    #[comptime] bits: usize,
) {
    let (word, shift) = position(index, bits);
    let own = comptime![mask(bits)];
    if comptime![bits == 32] {
        words[start + word].store(field);
    } else {
        words[start + word].fetch_and(!(select(is_last, 0xffff_ffffu32, own) << shift));
        words[start + word].fetch_or(field << shift);
    }
    if comptime![!bits.is_power_of_two()] {
        let room = 32 - shift;
        if room < comptime![bits as u32] {
            words[start + word + 1].fetch_and(select(is_last, 0u32, !(own.runtime() >> room)));
            words[start + word + 1].fetch_or(field >> room);
        }
    }
}

/// Where a kernel puts the parameters that it chose.
#[derive(CubeLaunch, CubeType)]
pub(super) struct ParamSink {
    words: Box<[Atomic<u32>]>,
    zeros_start: usize,
    pub blocks: usize,
}

#[cube]
impl ParamSink {
    pub fn write(&mut self, block: usize, scale: f32, zero: f32, #[comptime] format: Format) {
        let is_last = block + 1 == self.blocks;
        let field = scale::encode(scale, comptime![format.scale.unwrap()]);
        write_shared(
            &mut self.words,
            0usize,
            block,
            field,
            is_last,
            comptime![format.scale_bits()],
        );
        if comptime![format.is_affine()] {
            let (start, field) = (self.zeros_start, u32::cast_from(zero));
            write_shared(&mut self.words, start, block, field, is_last, comptime![format.bits()]);
        }
    }
}
