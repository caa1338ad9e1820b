//! Reading and writing the codes of packed buffers in a kernel.

use cubecl::prelude::*;

use super::registers::UVec4;
use crate::format::bits::mask;

/// The word and the bit at which a code starts.
#[cube]
pub(crate) fn position(index: usize, #[comptime] bits: usize) -> (usize, u32) {
    let word = if comptime![bits.is_power_of_two()] {
        index / comptime![32 / bits]
    } else {
        // `index * bits` could overflow. The shift below needs only its low bits.
        index / 32 * bits + index % 32 * bits / 32
    };
    (word, (index * bits % 32) as u32)
}

/// The word in which a code starts, and the next word if codes can straddle two.
#[cube]
pub(crate) fn fetch(
    words: &[u32],
    start: usize,
    index: usize,
    #[comptime] bits: usize,
) -> (u32, u32) {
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

/// Shifts a code to the low bits. Later codes remain above it: the rest of its word, or a full 32
/// bits if codes can straddle words.
#[cube]
pub(crate) fn align(low: u32, high: u32, index: usize, #[comptime] bits: usize) -> u32 {
    let (_, shift) = position(index, bits);
    if comptime![bits.is_power_of_two()] {
        low >> shift
    } else {
        // Two shifts, because a shift by 32 is undefined.
        (low >> shift) | ((high << 1) << (31 - shift))
    }
}

/// Four codes from `col`, a multiple of four, each in the low bits of its word.
#[cube]
pub(crate) fn read_vec4(words: &[u32], start: usize, col: usize, #[comptime] bits: usize) -> UVec4 {
    let (low, high) = fetch(words, start, col, bits);
    let first = align(low, high, col, bits);
    let mut codes = UVec4::empty();
    #[unroll]
    for i in 0..4usize {
        let word = if comptime![i * bits < 32] {
            first
        } else {
            words[(start + col / 2 + 1).min(words.len() - 1)]
        };
        codes.insert(i, word >> comptime![(i * bits % 32) as u32]);
    }
    codes
}

/// In a browser, CubeCL declares a buffer that is never written as read-only, which WGSL forbids for
/// atomics. So this writes to it, in a branch that no cube takes.
#[cube]
pub(crate) fn keep_writable(words: &mut [Atomic<u32>]) {
    if CUBE_POS_X == u32::MAX {
        words[0usize].fetch_or(0u32);
    }
}

/// Writes a code into a word that other units are writing too. Each clears and sets only its code's
/// bits, so the buffer needs no clearing first. The last code also clears the padding.
#[cube]
pub(crate) fn write_shared(
    words: &mut [Atomic<u32>],
    start: usize,
    index: usize,
    code: u32,
    is_last: bool,
    #[comptime] bits: usize,
) {
    let (word, shift) = position(index, bits);
    let code_mask = comptime![mask(bits)];
    if comptime![bits == 32] {
        words[start + word].store(code);
    } else {
        words[start + word].fetch_and(!(select(is_last, 0xffff_ffffu32, code_mask) << shift));
        words[start + word].fetch_or(code << shift);
    }
    if comptime![!bits.is_power_of_two()] {
        let room = 32 - shift;
        if room < comptime![bits as u32] {
            words[start + word + 1].fetch_and(select(
                is_last,
                0u32,
                !(code_mask.runtime() >> room),
            ));
            words[start + word + 1].fetch_or(code >> room);
        }
    }
}

/// The same for a code of 16 or 32 bits, by plain stores.
#[cube]
pub(crate) fn write_shorts(
    shorts: &mut [u16],
    start: usize,
    index: usize,
    code: u32,
    is_last: bool,
    #[comptime] bits: usize,
) {
    let at = 2 * start + index * comptime![bits / 16];
    shorts[at] = u16::cast_from(code);
    if comptime![bits == 32] || (is_last && at.is_multiple_of(2)) {
        shorts[at + 1] = u16::cast_from(code >> 16);
    }
}
