//! Fields of 1 to 32 bits in a stream of `u32` words, low bits first.
//!
//! ```text
//!            word 0                           word 1
//! bit   0    3    6         27   30 | 0  1    4
//!       | f0 | f1 |   ...   | f9 |  f10  | f11 | ...      3-bit fields
//! ```

/// How many words `count` fields take.
pub(crate) fn words_for(count: usize, bits: usize) -> usize {
    count / 32 * bits + (count % 32 * bits).div_ceil(32)
}

#[inline(always)]
pub(crate) const fn mask(bits: usize) -> u32 {
    ((1u64 << bits) - 1) as u32
}

#[inline(always)]
pub(crate) fn read(words: &[u32], index: usize, bits: usize) -> u32 {
    let (word, shift) = (index * bits / 32, index * bits % 32);
    let mut field = words[word] >> shift;
    if shift + bits > 32 {
        field |= words[word + 1] << (32 - shift);
    }
    field & mask(bits)
}

/// Writes a field whose bits are still zero.
#[inline(always)]
pub(crate) fn write(words: &mut [u32], index: usize, bits: usize, field: u32) {
    let (word, shift) = (index * bits / 32, index * bits % 32);
    words[word] |= field << shift;
    if shift + bits > 32 {
        words[word + 1] |= field >> (32 - shift);
    }
}
