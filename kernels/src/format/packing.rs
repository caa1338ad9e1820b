//! Bit packing and unpacking of many codes at once, in loops that vectorize.

use bytemuck::{cast_slice, cast_slice_mut};

#[cfg(target_endian = "big")]
compile_error!("packed words are read as little-endian bytes");

/// One code of up to 8 bits in each byte, eight to a `u64`.
pub(crate) type Unpacked = [u64];

macro_rules! for_width {
    ($bits:expr, $function:ident $arguments:tt) => {
        match $bits {
            1 => $function::<1> $arguments,
            2 => $function::<2> $arguments,
            3 => $function::<3> $arguments,
            4 => $function::<4> $arguments,
            5 => $function::<5> $arguments,
            6 => $function::<6> $arguments,
            7 => $function::<7> $arguments,
            _ => $function::<8> $arguments,
        }
    };
}

/// The low `bits` of every lane of `lane` bits.
const fn lane_mask(lane: usize, bits: usize) -> u64 {
    ((1 << bits) - 1) * (u64::MAX / (u64::MAX >> (64 - lane)))
}

/// Closes the gaps between eight codes: in pairs, then fours, then all.
#[inline(always)]
fn squeeze<const BITS: usize>(mut eight: u64) -> u64 {
    for count in [1, 2, 4] {
        let mask = lane_mask(16 * count, BITS * count);
        eight = (eight & mask) | (((eight >> (8 * count)) & mask) << (BITS * count));
    }
    eight
}

#[inline(always)]
fn spread<const BITS: usize>(mut eight: u64) -> u64 {
    for count in [4, 2, 1] {
        let mask = lane_mask(16 * count, BITS * count);
        eight = (eight & mask) | (((eight >> (BITS * count)) & mask) << (8 * count));
    }
    eight
}

#[inline(always)]
fn pack_width<const BITS: usize>(unpacked: &Unpacked, bytes: &mut [u8]) {
    if BITS == 4 {
        // A third of the instructions, for the usual width.
        for (byte, &pair) in bytes.iter_mut().zip(cast_slice::<_, u16>(unpacked)) {
            *byte = ((pair & 0x0f) | ((pair >> 4) & 0xf0)) as u8;
        }
        return;
    }
    let (whole, rest) = bytes.as_chunks_mut::<BITS>();
    for (bytes, &eight) in whole.iter_mut().zip(unpacked) {
        bytes.copy_from_slice(&squeeze::<BITS>(eight).to_le_bytes()[..BITS]);
    }
    if !rest.is_empty() {
        rest.copy_from_slice(&squeeze::<BITS>(unpacked[whole.len()]).to_le_bytes()[..rest.len()]);
    }
}

#[inline(always)]
fn unpack_width<const BITS: usize>(bytes: &[u8], unpacked: &mut Unpacked) {
    let widen = |bytes: &[u8]| {
        let mut wide = [0; 8];
        wide[..bytes.len()].copy_from_slice(bytes);
        spread::<BITS>(u64::from_le_bytes(wide))
    };
    let (whole, rest) = bytes.as_chunks::<BITS>();
    for (eight, bytes) in unpacked.iter_mut().zip(whole) {
        *eight = widen(bytes);
    }
    if !rest.is_empty() {
        unpacked[whole.len()] = widen(rest);
    }
}

/// Fills `words` from `unpacked`, which must hold every code that they have room for.
#[inline(always)]
pub(crate) fn pack(bits: usize, unpacked: &Unpacked, words: &mut [u32]) {
    for_width!(bits, pack_width(unpacked, cast_slice_mut(words)));
}

/// Unpacks all of `words`.
#[inline(always)]
pub(crate) fn unpack(bits: usize, words: &[u32], unpacked: &mut Unpacked) {
    for_width!(bits, unpack_width(cast_slice(words), unpacked));
}
