//! From floats to narrow fields, with the packing instructions that a compiler does not find.

use bytemuck::cast;
use pulp::Simd;

use super::lanes::{Line, MAX_LANES};
use crate::bits::mask;

/// The low byte of the nearest integer plus a zero point, which is in each byte of `zeros`.
/// NaN counts as 0.
#[inline(always)]
fn nearest_byte(value: f32, zeros: u32) -> u8 {
    (value.round_ties_even() as i32 as u8).wrapping_add(zeros as u8)
}

/// [`nearest_byte`] of values that an `i16` holds.
#[inline(always)]
pub(super) fn nearest_bytes<S: Simd>(_: S, values: Line<f32>, zeros: u32) -> [u32; 4] {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: `Arch` gives vectors of 8 lanes only with AVX2, and of 16 only with AVX-512.
    unsafe {
        use std::arch::x86_64::*;
        let zero = _mm_set1_epi32(zeros as i32);
        if S::F32_LANES == 16 {
            let bytes = _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(cast(values)));
            return cast(_mm_add_epi8(bytes, zero));
        } else if S::F32_LANES == 8 {
            let low_bytes = _mm256_set1_epi64x(0x0e0c_0a08_0604_0200);
            let [low, high]: [__m128i; 2] = cast(_mm256_shuffle_epi8(shorts(values), low_bytes));
            return cast(_mm_add_epi8(_mm_unpacklo_epi32(low, high), zero));
        }
    }
    one_by_one::<8>(&values, zeros)
}

/// The low four bits of [`nearest_byte`], two to a byte, for values that an `i8` holds.
#[inline(always)]
pub(super) fn nearest_nibbles<S: Simd>(_: S, lines: [Line<f32>; 2], zeros: u32) -> [u32; 4] {
    #[cfg(target_arch = "x86_64")]
    if S::F32_LANES >= 8 {
        use std::arch::x86_64::*;
        // SAFETY: as above, and AVX-512 comes with AVX2.
        unsafe {
            let [low, high]: [__m128i; 2] = cast(pairs::<4>(lines, zeros));
            let order = _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15);
            return cast(_mm_shuffle_epi8(_mm_packus_epi16(low, high), order));
        }
    }
    one_by_one::<4>(lines.as_flattened(), zeros)
}

/// The same for the low two bits, four to a byte.
#[inline(always)]
pub(super) fn nearest_crumbs<S: Simd>(_: S, lines: [Line<f32>; 4], zeros: u32) -> [u32; 4] {
    #[cfg(target_arch = "x86_64")]
    if S::F32_LANES >= 8 {
        use std::arch::x86_64::*;
        let [first, second]: [[Line<f32>; 2]; 2] = cast(lines);
        // SAFETY: as above.
        unsafe {
            let nibbles = _mm256_packus_epi16(pairs::<2>(first, zeros), pairs::<2>(second, zeros));
            let bytes = _mm256_maddubs_epi16(nibbles, _mm256_set1_epi16(0x1001));
            let [even, odd]: [__m128i; 2] = cast(bytes);
            return cast(_mm_or_si128(even, _mm_slli_epi16::<8>(odd)));
        }
    }
    one_by_one::<2>(lines.as_flattened(), zeros)
}

/// For the compiler to vectorize as it can.
#[inline(always)]
fn one_by_one<const BITS: usize>(values: &[f32], zeros: u32) -> [u32; 4] {
    let mut bytes = [0u8; MAX_LANES];
    for (byte, values) in bytes.iter_mut().zip(values.chunks_exact(8 / BITS)) {
        for (place, &value) in values.iter().enumerate() {
            *byte |= (nearest_byte(value, zeros) & mask(BITS) as u8) << (place * BITS);
        }
    }
    cast(bytes)
}

/// Two neighbouring fields in each `i16`. The low half has the even quads of the values, and the
/// high half the odd.
///
/// # Safety
///
/// The processor has AVX2.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn pairs<const BITS: usize>(
    lines: [Line<f32>; 2],
    zeros: u32,
) -> std::arch::x86_64::__m256i {
    use std::arch::x86_64::*;
    // SAFETY: the caller's promise.
    unsafe {
        let bytes = _mm256_packs_epi16(shorts(lines[0]), shorts(lines[1]));
        let fields = _mm256_add_epi8(bytes, _mm256_set1_epi32(zeros as i32));
        let fields = _mm256_and_si256(fields, _mm256_set1_epi8(mask(BITS) as i8));
        _mm256_maddubs_epi16(fields, _mm256_set1_epi16(1 | 0x100 << BITS))
    }
}

/// The nearest `i16`s, with the middle two quarters swapped. NaN gives the lowest.
///
/// # Safety
///
/// The processor has AVX2.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
unsafe fn shorts(values: Line<f32>) -> std::arch::x86_64::__m256i {
    use std::arch::x86_64::{__m256, _mm256_cvtps_epi32, _mm256_packs_epi32};
    let [first, second]: [__m256; 2] = cast(values);
    // SAFETY: the caller's promise.
    unsafe { _mm256_packs_epi32(_mm256_cvtps_epi32(first), _mm256_cvtps_epi32(second)) }
}
