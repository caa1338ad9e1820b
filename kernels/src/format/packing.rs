//! Packing and unpacking a run of fields, in loops that vectorize.

use bytemuck::{cast_slice, cast_slice_mut};

#[cfg(target_endian = "big")]
compile_error!("packed words are read as little-endian bytes");

/// One field of up to 8 bits in each byte, eight to a `u64`.
pub(crate) type Octets = [u64];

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

/// Closes the gaps between eight fields: in pairs, then fours, then all.
#[inline(always)]
fn squeeze<const BITS: usize>(mut octet: u64) -> u64 {
    for count in [1, 2, 4] {
        let mask = lane_mask(16 * count, BITS * count);
        octet = (octet & mask) | (((octet >> (8 * count)) & mask) << (BITS * count));
    }
    octet
}

#[inline(always)]
fn spread<const BITS: usize>(mut octet: u64) -> u64 {
    for count in [4, 2, 1] {
        let mask = lane_mask(16 * count, BITS * count);
        octet = (octet & mask) | (((octet >> (BITS * count)) & mask) << (8 * count));
    }
    octet
}

#[inline(always)]
fn pack_width<const BITS: usize>(octets: &Octets, bytes: &mut [u8]) {
    if BITS == 4 {
        // A third of the instructions, for the usual width.
        for (byte, &pair) in bytes.iter_mut().zip(cast_slice::<_, u16>(octets)) {
            *byte = ((pair & 0x0f) | ((pair >> 4) & 0xf0)) as u8;
        }
        return;
    }
    let (whole, rest) = bytes.as_chunks_mut::<BITS>();
    for (bytes, &octet) in whole.iter_mut().zip(octets) {
        bytes.copy_from_slice(&squeeze::<BITS>(octet).to_le_bytes()[..BITS]);
    }
    if !rest.is_empty() {
        rest.copy_from_slice(&squeeze::<BITS>(octets[whole.len()]).to_le_bytes()[..rest.len()]);
    }
}

#[inline(always)]
fn unpack_width<const BITS: usize>(bytes: &[u8], octets: &mut Octets) {
    let widen = |bytes: &[u8]| {
        let mut wide = [0; 8];
        wide[..bytes.len()].copy_from_slice(bytes);
        spread::<BITS>(u64::from_le_bytes(wide))
    };
    let (whole, rest) = bytes.as_chunks::<BITS>();
    for (octet, bytes) in octets.iter_mut().zip(whole) {
        *octet = widen(bytes);
    }
    if !rest.is_empty() {
        octets[whole.len()] = widen(rest);
    }
}

/// Fills `words` from `octets`, which must hold every field that they have room for.
#[inline(always)]
pub(crate) fn pack(bits: usize, octets: &Octets, words: &mut [u32]) {
    for_width!(bits, pack_width(octets, cast_slice_mut(words)));
}

/// Unpacks all of `words`.
#[inline(always)]
pub(crate) fn unpack(bits: usize, words: &[u32], octets: &mut Octets) {
    for_width!(bits, unpack_width(cast_slice(words), octets));
}
