//! Bit packing: codes of up to 32 bits, low bits first.

use cubequant::Layout;
use rayon::prelude::*;

pub fn words_for(count: usize, bits: usize) -> usize {
    (count * bits).div_ceil(32)
}

/// Bits past the end are zeros.
#[inline]
pub fn read_code(bytes: &[u8], index: usize, bits: usize) -> u32 {
    let rest = &bytes[index * bits / 8..];
    let window = rest
        .first_chunk()
        .copied()
        .unwrap_or_else(|| std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0)));
    (u64::from_le_bytes(window) >> (index * bits % 8) & ((1 << bits) - 1)) as u32
}

pub fn pack_bits(codes: impl Iterator<Item = u32>, bits: usize) -> Vec<u32> {
    let (mut words, mut pending, mut filled) = (Vec::new(), 0u64, 0);
    for code in codes {
        (pending, filled) = (pending | u64::from(code) << filled, filled + bits);
        if filled >= 32 {
            words.push(pending as u32);
            (pending, filled) = (pending >> 32, filled - 32);
        }
    }
    words.extend((filled > 0).then_some(pending as u32));
    words
}

/// Packs a tensor whose codes are `code_at(row, column)`, taking its columns in the order given.
pub fn pack_codes(
    layout: &Layout,
    columns: Option<&[u32]>,
    code_at: impl Fn(usize, usize) -> u32 + Sync,
) -> Vec<u32> {
    let (cols, bits) = (layout.shape()[layout.shape().len() - 1], layout.scheme().bits());
    let mut words = vec![0; layout.code_words()];
    words.par_chunks_mut(words_for(cols, bits)).enumerate().for_each(|(row, words)| {
        let source = |col: usize| columns.map_or(col, |columns| columns[col] as usize);
        words.copy_from_slice(&pack_bits((0..cols).map(|col| code_at(row, source(col))), bits));
    });
    words
}

/// Packs one scale or zero point for each block of a matrix, given by `code_at(row, column)`.
pub fn pack_per_block(
    layout: &Layout,
    bits: usize,
    code_at: impl Fn(usize, usize) -> u32,
) -> Vec<u32> {
    let (rows, cols) = (layout.grid()[0], layout.grid()[1]);
    pack_bits((0..rows * cols).map(|block| code_at(block / cols, block % cols)), bits)
}

/// A matrix of words with its axes swapped.
pub fn transposed_words(words: &[u32], [rows, cols]: [usize; 2]) -> Vec<u32> {
    /// The words of a cache line.
    const BAND: usize = 16;
    let mut swapped = vec![0; words.len()];
    swapped.par_chunks_mut(BAND * rows).enumerate().for_each(|(band, swapped)| {
        for (row, words) in words.chunks(cols).enumerate() {
            let band_words = words[band * BAND..].iter().take(BAND);
            band_words.enumerate().for_each(|(col, &word)| swapped[col * rows + row] = word);
        }
    });
    swapped
}
