//! Arithmetic that gives the same bits on the host and on every device.
//!
//! Vulkan and WGSL let a division be 2.5 ULP off, leave the ties of `round` open, may flush
//! subnormals, may assume that NaN does not occur, and, like CUDA, fuse and reorder operations.
//!
//! A `#[cube]` function of scalars is also a plain Rust function, so a rule written with these
//! helpers runs as it stands on the host.

use cubecl::prelude::*;

use crate::macros::in_kernels;

pub(crate) const SIGN: u32 = 0x8000_0000;
pub(crate) const MAGNITUDE: u32 = 0x7fff_ffff;
pub(crate) const INFINITY: u32 = 0x7f80_0000;
pub(crate) const MANTISSA: u32 = 0x007f_ffff;
pub(crate) const LEADING_ONE: u32 = 0x0080_0000;
/// Within 2^22 of this, floats are the integers.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// `f32::new`, which on the host is a call that is never inlined.
#[inline(always)]
pub(crate) fn constant(value: f32) -> f32 {
    value
}

in_kernels!(constant => constant_in_kernel);

#[cube]
fn constant_in_kernel(#[comptime] value: f32) -> f32 {
    f32::new(value)
}

#[cube]
#[inline(always)]
pub(crate) fn magnitude(value: f32) -> u32 {
    value.to_bits() & MAGNITUDE
}

/// The magnitude of `value`, made finite, and zero if it is subnormal.
#[cube]
#[inline(always)]
pub(crate) fn finite_magnitude(value: f32) -> f32 {
    let bits = magnitude(value).min(INFINITY - 1);
    f32::from_bits(select(bits < LEADING_ONE, 0u32, bits))
}

/// `size`, which is not negative, with the sign bit of `sign`.
#[cube]
#[inline(always)]
pub(crate) fn signed(size: f32, sign: u32) -> f32 {
    f32::from_bits(size.to_bits() | (sign & SIGN))
}

/// `value` made finite. NaN and subnormals count as zero.
#[cube]
#[inline(always)]
pub(crate) fn number(value: f32) -> f32 {
    select(magnitude(value) > INFINITY, 0.0f32, signed(finite_magnitude(value), value.to_bits()))
}

/// For values that are not NaN. On the host, `clamp` would spend time on those.
#[inline(always)]
pub(crate) fn within(value: f32, low: f32, high: f32) -> f32 {
    let raised = if value > low { value } else { low };
    if raised < high { raised } else { high }
}

in_kernels!(within => clamped);

#[cube]
fn clamped(value: f32, low: f32, high: f32) -> f32 {
    value.max(low).min(high)
}

/// Keeps a compiler from merging the operation that gave `value` with the next.
#[inline(always)]
pub(crate) fn settled(value: f32) -> f32 {
    value
}

in_kernels!(settled => settled_on_bits);

/// It bounds NaNs of both signs, because a compiler that knows the sign drops either bound alone.
#[cube]
fn settled_on_bits(value: f32) -> f32 {
    let bits = i32::reinterpret(value.to_bits().min(SIGN | INFINITY));
    f32::reinterpret(bits.min(comptime![INFINITY as i32]))
}

#[cube]
#[inline(always)]
pub(crate) fn add(left: f32, right: f32) -> f32 {
    settled(left + right)
}

#[cube]
#[inline(always)]
pub(crate) fn sub(left: f32, right: f32) -> f32 {
    settled(left - right)
}

#[cube]
#[inline(always)]
pub(crate) fn mul(left: f32, right: f32) -> f32 {
    settled(left * right)
}

/// Rounds a value within 2^22 of zero, with ties to even.
#[cube]
#[inline(always)]
pub(crate) fn nearest(value: f32) -> f32 {
    sub(add(value, ROUNDER), ROUNDER)
}

/// An integer below 2^23 as a float. A conversion would be slower on GPUs.
#[cube]
#[inline(always)]
pub(crate) fn small_integer(value: u32) -> f32 {
    f32::from_bits(value | 0x4b00_0000u32) - 8_388_608.0f32
}

/// `|numerator| / divisor` as IEEE 754 rounds it, for a normal, positive divisor.
///
/// Overflow and infinity give the largest float. Underflow, a subnormal and NaN give zero.
#[inline(always)]
pub(crate) fn divide(numerator: f32, divisor: f32) -> f32 {
    finite_magnitude(normal_or_zero(numerator) / divisor)
}

in_kernels!(divide => divide_on_bits);

#[cube]
fn divide_on_bits(numerator: f32, divisor: f32) -> f32 {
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

/// [`divide`] with signs. A divisor of zero gives zero.
#[cube]
#[inline(always)]
pub(crate) fn quotient(numerator: f32, divisor: f32) -> f32 {
    let below = magnitude(divisor);
    let size = divide(numerator, f32::from_bits(below.max(LEADING_ONE)));
    select(below < LEADING_ONE, 0.0f32, signed(size, numerator.to_bits() ^ divisor.to_bits()))
}

/// `value / scale`, rounded with ties to even. Past 2^22 it is only that large.
#[inline(always)]
pub(crate) fn whole_quotient(value: f32, scale: f32) -> f32 {
    (normal_or_zero(value) / scale).round_ties_even()
}

in_kernels!(whole_quotient => whole_quotient_on_bits);

#[cube]
fn whole_quotient_on_bits(value: f32, scale: f32) -> f32 {
    signed(nearest(divide(value, scale).min(4_194_304.0f32)), value.to_bits())
}

#[inline(always)]
fn normal_or_zero(value: f32) -> f32 {
    if value.abs() >= f32::MIN_POSITIVE { value } else { 0.0 }
}
