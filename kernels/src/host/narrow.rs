//! From floats to narrow fields, with the packing instructions that a compiler does not find.

use bytemuck::cast;
use pulp::Simd;

use super::lanes::{Line, MAX_LANES};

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
    cast(values.map(|value| nearest_byte(value, zeros)))
}

/// The low four bits of [`nearest_byte`], two to a byte, for values that an `i8` holds.
#[inline(always)]
pub(super) fn nearest_nibbles<S: Simd>(_: S, lines: [Line<f32>; 2], zeros: u32) -> [u32; 4] {
    #[cfg(target_arch = "x86_64")]
    if S::F32_LANES >= 8 {
        use std::arch::x86_64::*;
        // SAFETY: as above, and AVX-512 comes with AVX2.
        unsafe {
            let bytes = _mm256_packs_epi16(shorts(lines[0]), shorts(lines[1]));
            let fields = _mm256_add_epi8(bytes, _mm256_set1_epi32(zeros as i32));
            let fields = _mm256_and_si256(fields, _mm256_set1_epi8(15));
            let pairs = _mm256_maddubs_epi16(fields, _mm256_set1_epi16(0x1001));
            let [low, high]: [__m128i; 2] = cast(pairs);
            let order = _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15);
            return cast(_mm_shuffle_epi8(_mm_packus_epi16(low, high), order));
        }
    }
    let values: [[f32; 2]; MAX_LANES] = cast(lines);
    cast(
        values
            .map(|[low, high]| (nearest_byte(low, zeros) & 15) | (nearest_byte(high, zeros) << 4)),
    )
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
