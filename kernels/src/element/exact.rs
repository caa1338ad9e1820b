//! Arithmetic that gives the same bits on every device.
//!
//! Vulkan and WGSL let a division be 2.5 ULP off, leave the ties of `round` open, may flush
//! subnormals and may assume that NaN does not occur. These helpers work on bits instead.

use cubecl::prelude::*;

use super::{Fields, Quad};

pub(crate) const MAGNITUDE: u32 = 0x7fff_ffff;
pub(crate) const INFINITY: u32 = 0x7f80_0000;
const MANTISSA: u32 = 0x007f_ffff;
const LEADING_ONE: u32 = 0x0080_0000;

/// Subnormal inputs count as zero, as they do on most GPUs.
#[inline(always)]
pub(crate) fn normal_or_zero(value: f32) -> f32 {
    if value.abs() >= f32::MIN_POSITIVE { value } else { 0.0 }
}

#[cube]
pub(crate) fn magnitude(value: f32) -> u32 {
    u32::reinterpret(value) & MAGNITUDE
}

#[cube]
pub(crate) fn is_nan(values: Quad) -> Vector<bool, Const<4>> {
    (Fields::reinterpret(values) & Fields::new(MAGNITUDE)).greater_than(&Fields::new(INFINITY))
}

#[cube]
pub(crate) fn without_nan(values: Quad) -> Quad {
    select_many(is_nan(values), Quad::new(0.0f32), values)
}

/// The magnitude of `value`, made finite, and zero if it is subnormal.
#[cube]
pub(crate) fn finite_magnitude(value: f32) -> f32 {
    let bits = magnitude(value).min(INFINITY - 1);
    f32::reinterpret(select(bits < LEADING_ONE, 0u32, bits))
}

/// `|numerator| / divisor` as IEEE 754 rounds it, for a normal, positive divisor.
///
/// Overflow and infinity give the largest float. Underflow, a subnormal and NaN give zero.
#[cube]
pub(crate) fn divide(numerator: f32, divisor: f32) -> f32 {
    let above = magnitude(numerator);
    let below = u32::reinterpret(divisor);
    let bottom = i32::reinterpret((below & MANTISSA) | LEADING_ONE);
    let mantissa = i32::reinterpret((above & MANTISSA) | LEADING_ONE);
    let borrow = select(mantissa < bottom, 1i32, 0i32);
    let top = mantissa << borrow;

    // The device's quotient is a few units off at most, so the remainder fits in 32 bits even
    // though its two terms wrap. A second estimate from the remainder leaves at most one unit.
    let inverse = 1.0f32 / f32::cast_from(bottom);
    let first = u32::cast_from(f32::cast_from(top) * inverse * 8_388_608.0f32);
    let rough = i32::reinterpret((u32::reinterpret(top) << 23) - first * u32::reinterpret(bottom));
    let second = i32::cast_from((f32::cast_from(rough) * inverse).floor());
    // A quotient of two floats is never exactly halfway between two floats.
    let round = select(2 * (rough - second * bottom) > bottom, 1i32, 0i32);
    let quotient = first + u32::reinterpret(second + round);

    let exponent = i32::reinterpret(above >> 23) - i32::reinterpret(below >> 23) + 126 - borrow;
    let bits = (u32::reinterpret(exponent.min(254)) << 23) + quotient;
    let finite = select(above == INFINITY, INFINITY, select(exponent < 0, 0u32, bits));
    let is_number = above - LEADING_ONE <= INFINITY - LEADING_ONE;
    f32::reinterpret(select(is_number, finite.min(INFINITY - 1), 0u32))
}

/// Rounds a value that is not negative, with ties to even. It stops at 2^22.
#[cube]
pub(crate) fn round_half_even(value: f32) -> u32 {
    let bounded = value.min(4_194_304.0f32);
    let whole = u32::cast_from(bounded);
    let fraction = u32::reinterpret(bounded - f32::cast_from(whole)) & MAGNITUDE;
    // An odd number also rounds up from exactly one half.
    whole + select(fraction + (whole & 1) > 0x3f00_0000u32, 1u32, 0u32)
}
