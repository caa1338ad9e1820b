//! Products of 8-bit operands, which the tensor cores do at twice the rate.
//!
//! A weight's level is exact in a byte, but its scaled value is not. So each K-tile, which lies in one
//! block, is summed apart and then scaled into the totals.

use cubecl::prelude::*;

use crate::{
    Layout,
    device::{
        hopper,
        io::{
            codec::{ChunkQParams, Codec},
            registers::{Sums, Vec4, opaque},
        },
        matmul::{
            mma::{kernel::Kernel, pairs::Pair},
            weight::ReadyChunks,
        },
    },
    format::{Format, element::Element},
};

/// The columns of a K-tile, which fill one panel.
pub(in crate::device::matmul::mma) const K_TILE: usize = 128;
/// Multiplying by this puts the same byte in all four.
const EACH: u32 = 0x0101_0101;
const SIGNS: u32 = 0x80 * EACH;

/// Whether a weight's levels are exact in the input's element.
pub(in crate::device::matmul::mma) fn holds(input: Format, weight: &Layout) -> bool {
    let format = weight.format();
    let is_exact = match format.element {
        Element::Integer(integer) => integer.bits == 4,
        element => element == input.element,
    };
    is_exact && !format.has_offset() && weight.keeps_together(K_TILE)
}

/// What a level of 1 is multiplied as. The first 16 codes of E4M3 count steps of 2^-9.
pub(super) fn unit_level(kernel: Kernel) -> f32 {
    let is_counted = !kernel.sums_integers() && kernel.pairing.format.integer().is_some();
    if is_counted { 2f32.powi(-9) } else { 1.0 }
}

/// The column of a chunk that a byte of one of its words is for. A mask takes every other 4-bit code.
pub(super) fn column(word: usize, byte: usize, kernel: Kernel) -> usize {
    match kernel.pairing.format.bits() {
        4 => word / 2 * 8 + 2 * byte + word % 2,
        _ => 4 * word + byte,
    }
}

/// Four values of the input, as the tensor cores take them.
#[cube]
pub(super) fn input_word(codec: &Codec, values: Vec4, qparams: &ChunkQParams) -> u32 {
    if comptime![codec.format.integer().is_some()] {
        let codes = codec.encode_nearest(values, qparams, 0usize);
        let mut word = SIGNS.runtime();
        #[unroll]
        for i in 0..4usize {
            word ^= codes.extract(i) << comptime![8 * i as u32];
        }
        word
    } else {
        hopper::nearest_e4m3(values * Vec4::new(qparams.inverse(0usize).scale))
    }
}

/// Word `index` of the levels of a row's chunk.
#[cube]
fn levels(
    chunks: &ReadyChunks,
    #[comptime] row: usize,
    #[comptime] index: usize,
    #[comptime] kernel: Kernel,
) -> u32 {
    if comptime![kernel.pairing.format.bits() == 8] {
        chunks.codes[comptime![8 * row + index]]
    } else {
        let word = chunks.codes[comptime![4 * row + index / 2]];
        let codes = (word >> comptime![4 * (index % 2) as u32]) & comptime![0xf * EACH];
        let zero = u32::cast_from(chunks.qparams[row].zero_point) * EACH;
        // With 128 added, no byte borrows from the next.
        let level = (codes + (SIGNS - zero)) ^ opaque(SIGNS);
        if comptime![kernel.sums_integers()] {
            level
        } else {
            let is_negative = hopper::byte_signs(level);
            (((SIGNS + zero) - codes) & is_negative) | (level & !is_negative)
        }
    }
}

/// `unscaled` is scratch space, for the sums of one part of the tile's input rows.
#[cube]
pub(super) fn multiply_k_tile(
    chunks: &ReadyChunks,
    buffer: usize,
    unscaled: &mut Sums<f32>,
    sums: &mut Sums<f32>,
    #[comptime] slot: usize,
    #[comptime] kernel: Kernel,
) {
    let (rows, inputs) = (comptime![kernel.tile.input_rows()], comptime![kernel.part_inputs()]);
    let kind =
        comptime![if kernel.sums_integers() { "k32.s32.s8.s8" } else { "k32.f32.e4m3.e4m3" }];
    let mut words = Sequence::<u32>::new();
    #[unroll]
    for register in 0..16usize {
        words.push(levels(chunks, comptime![register % 2], comptime![register / 2], kernel));
    }
    #[unroll]
    for part in 0..comptime![kernel.tile.inputs / inputs] {
        let mut slices = Sequence::<usize>::new();
        #[unroll]
        for product in 0..4usize {
            let (row, col) = (comptime![8 * part * inputs], comptime![8 * slot + 2 * product]);
            slices.push(buffer + hopper::place(row, col, rows));
        }
        hopper::multiply::<f32>(unscaled, &words, &slices, kind, false);
        #[unroll]
        for i in 0..comptime![2 * inputs] {
            let row = comptime![i % 2];
            let mut pair = unscaled.index(comptime![i / 2])[row];
            if comptime![kernel.sums_integers()] {
                pair = Pair::<f32>::cast_from(Pair::<i32>::reinterpret(pair));
            }
            let sum = sums.index_mut(comptime![part * inputs + i / 2]);
            sum[row] = fma(pair, Pair::<f32>::new(chunks.qparams[row].scale), sum[row]);
        }
    }
}
