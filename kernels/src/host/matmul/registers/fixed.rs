//! Narrow integers times an input in fixed point, under AVX2.
//!
//! There a float weight takes four instructions. A product of bytes takes one for 32 weights, so
//! each input is cut into three signed bytes, on a scale that is its lane's own.

use std::arch::x86_64::_mm256_maddubs_epi16;

use bytemuck::{cast, cast_slice_mut};
use pulp::Simd;

use super::rows::{LaneSums, Rows};
use crate::{format::{bits::mask, element::Element, exact::{INFINITY, ROUNDER}, Format, ZeroKind}, host::simd::{lanes::{from_fn, lane, pair_products}, levels::{lane_codes, lowered}}};

/// The documented precision allows fixed point for no larger batch.
pub(super) const MOST_ROWS: usize = 2;
const DIGITS: usize = 3;
/// A lane's largest value has this many bits after its leading one.
const FRACTION: u32 = 21;
/// A larger value could round to infinity.
const LIMIT: f32 = f32::MAX / 2.0;
/// With this added, each byte is its digit plus 128.
const BIASES: u32 = 0x80_8080;

/// Rewrites dealt values for [`run`] if that is the faster way, and says whether it has.
///
/// A vector of words then has, for each code of a byte, a vector of each digit. After those come
/// each lane's unit, and its sum. That is times the zero point, if it is implied.
#[inline(always)]
pub(super) fn convert<S: Simd>(simd: S, dealt: &mut [f32], format: Format) -> bool {
    let suits = S::F32_LANES == 8
        && format.has_narrow_integers()
        && dealt.iter().fold(true, |all, value| all & (value.abs() < LIMIT));
    let zero = match format.integer() {
        Some(integer) if format.zero_point != ZeroKind::ZeroPoint => integer.middle,
        _ => 1,
    };
    match format.bits() {
        _ if !suits => {}
        1 => convert_all::<S, 32>(simd, cast_slice_mut(dealt), zero),
        2 => convert_all::<S, 16>(simd, cast_slice_mut(dealt), zero),
        _ => convert_all::<S, 8>(simd, cast_slice_mut(dealt), zero),
    }
    suits
}

#[inline(always)]
fn convert_all<S: Simd, const CODES: usize>(simd: S, dealt: &mut [S::u32s], zero: u32) {
    let (splat, in_byte) = (|value: u32| simd.splat_u32s(value), CODES / 4);
    for place in dealt.as_chunks_mut::<CODES>().0 {
        let values = std::mem::replace(place, [splat(0); CODES]);
        // The unit must be a normal float.
        let mut power = splat((FRACTION + 1) << 23);
        for value in values {
            power = simd.max_u32s(power, simd.and_u32s(value, splat(INFINITY)));
        }
        let unit = simd.sub_u32s(power, splat(FRACTION << 23));
        let inverse = simd.sub_u32s(splat(2 * 1f32.to_bits()), unit);
        let mut sum = splat(0);
        for (code, value) in values.into_iter().enumerate() {
            let rounded = simd.mul_add_f32s(cast(value), cast(inverse), simd.splat_f32s(ROUNDER));
            let whole = simd.sub_u32s(cast(rounded), splat(ROUNDER.to_bits()));
            sum = simd.add_u32s(sum, whole);
            let digits = simd.xor_u32s(simd.add_u32s(whole, splat(BIASES)), splat(BIASES));
            for (digit, place) in (0..).zip(&mut place[code % in_byte * DIGITS..][..DIGITS]) {
                let own = simd.and_u32s(lowered(simd, digits, 8 * digit), splat(0xff));
                *place = simd.or_u32s(
                    *place,
                    simd.wrapping_dyn_shl_u32s(own, splat(8 * (code / in_byte) as u32)),
                );
            }
        }
        place[in_byte * DIGITS] = unit;
        place[in_byte * DIGITS + 1] = simd.mul_u32s(sum, splat(zero));
    }
}

#[inline(always)]
pub(super) fn run<S: Simd>(simd: S, format: Format, rows: Rows<'_>) {
    match (format.bits(), format.zero_point == ZeroKind::ZeroPoint) {
        _ if format.element == Element::Sign => rows.run(simd, Fixed::<1, false, 2>),
        (1, false) => rows.run(simd, Fixed::<1, false>),
        (1, true) => rows.run(simd, Fixed::<1, true>),
        (2, false) => rows.run(simd, Fixed::<2, false>),
        (2, true) => rows.run(simd, Fixed::<2, true>),
        (_, false) => rows.run(simd, Fixed::<4, false>),
        (_, true) => rows.run(simd, Fixed::<4, true>),
    }
}

/// A level is `SPACING` times its code, less the zero point.
#[derive(Clone, Copy)]
struct Fixed<const BITS: usize, const HAS_ZEROS: bool, const SPACING: i16 = 1>;

impl<const BITS: usize, const HAS_ZEROS: bool, const SPACING: i16> LaneSums
    for Fixed<BITS, HAS_ZEROS, SPACING>
{
    const BITS: usize = BITS;
    const HAS_ZEROS: bool = HAS_ZEROS;

    #[inline(always)]
    fn sums<S: Simd>(self, simd: S, words: S::u32s, zero: S::f32s, input: &[S::f32s]) -> S::f32s {
        assert_eq!(S::F32_LANES, 8);
        let (splat, in_byte) = (|value: u32| simd.splat_u32s(value), 8 / BITS);
        let input = &input[..lane_codes(BITS)];
        let mut pairs = [simd.splat_i16s(0); DIGITS];
        for code in 0..in_byte {
            let own = lowered(simd, words, (code * BITS) as u32);
            let codes = simd.and_u32s(own, splat(mask(BITS) * 0x0101_0101));
            for (pairs, &digits) in pairs.iter_mut().zip(&input[code * DIGITS..]) {
                // SAFETY: `Arch` gives vectors of 8 lanes only with AVX2.
                let products = unsafe { _mm256_maddubs_epi16(cast(codes), cast(digits)) };
                *pairs = simd.add_i16s(*pairs, cast(products));
            }
        }
        let mut sums = [splat(0); DIGITS];
        for ((sum, pairs), factor) in sums.iter_mut().zip(pairs).zip([1, 256, 256]) {
            *sum = pair_products(simd, cast(pairs), cast(simd.splat_i16s(factor * SPACING)));
        }
        let (unit, mut excess) = (input[in_byte * DIGITS], cast(input[in_byte * DIGITS + 1]));
        if HAS_ZEROS {
            let counted = cast(simd.add_f32s(zero, simd.splat_f32s(ROUNDER)));
            excess = simd.mul_u32s(excess, simd.and_u32s(counted, splat(0xff)));
        }
        let high = simd.sub_u32s(simd.wrapping_dyn_shl_u32s(sums[2], splat(8)), excess);
        let whole = simd.add_u32s(simd.add_u32s(sums[0], sums[1]), high);
        simd.mul_f32s(from_fn(|at| lane::<_, i32>(&whole, at) as f32), unit)
    }
}
