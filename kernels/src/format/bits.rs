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

/// Writes a field over whatever was there.
#[inline(always)]
pub(crate) fn replace(words: &mut [u32], index: usize, bits: usize, field: u32) {
    let (word, shift) = (index * bits / 32, index * bits % 32);
    words[word] &= !(mask(bits) << shift);
    if shift + bits > 32 {
        words[word + 1] &= !(mask(bits) >> (32 - shift));
    }
    write(words, index, bits, field);
}

#[inline(always)]
pub(crate) fn pack(fields: &[u32], bits: usize) -> Vec<u32> {
    let mut words = vec![0; words_for(fields.len(), bits)];
    if bits > 16 {
        words.copy_from_slice(fields);
    } else if bits > 8 {
        let shorts = bytemuck::cast_slice_mut::<_, u16>(&mut words).iter_mut();
        shorts.zip(fields).for_each(|(short, &field)| *short = field as u16);
    } else {
        let mut unpacked = vec![0u64; fields.len().div_ceil(32) * 4 + 1];
        let bytes = bytemuck::cast_slice_mut::<_, u8>(&mut unpacked).iter_mut();
        bytes.zip(fields).for_each(|(byte, &field)| *byte = field as u8);
        crate::format::packing::pack(bits, &unpacked, &mut words);
    }
    words
}
