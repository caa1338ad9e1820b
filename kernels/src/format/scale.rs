//! The types that scales and offsets are stored in.

use cubecl::prelude::*;

use super::{
    element::{Minifloat, minifloat},
    exact::{self, LEADING_ONE},
};
use crate::macros::in_kernels;

/// The float type of stored scales.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ScaleType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision. Scales stop at 65,504, and values past that many steps saturate.
    F16,
    /// bfloat16: half the size of `F32`, with its range.
    Bf16,
    /// A power of two in 8 bits, as in the MX formats.
    E8M0,
    /// An 8-bit float times one `f32` for the whole tensor, as in NVFP4.
    E4M3,
    /// The same without the tensor's scale, so chosen scales run only from 1/64 to 448.
    PlainE4M3,
}

impl ScaleType {
    #[inline(always)]
    fn minifloat(self) -> Option<Minifloat> {
        match self {
            Self::F32 | Self::E8M0 => None,
            Self::F16 => Some(Minifloat::F16),
            Self::Bf16 => Some(Minifloat::BF16),
            Self::E4M3 | Self::PlainE4M3 => Some(Minifloat::E4M3),
        }
    }

    #[inline(always)]
    pub(crate) fn bits(self) -> usize {
        self.minifloat().map_or(if self == Self::F32 { 32 } else { 8 }, Minifloat::bits)
    }

    /// The smallest scale. GPUs may flush subnormal `f32`s to zero, so only E8M0 has one.
    pub(crate) fn min(self) -> f32 {
        match self {
            Self::F32 | Self::Bf16 => f32::MIN_POSITIVE,
            Self::E8M0 => decode(0, self),
            _ => decode(1, self),
        }
    }

    pub(crate) fn max(self) -> f32 {
        let widest = if self == Self::F32 { f32::MAX } else { decode(254, Self::E8M0) };
        self.minifloat().map_or(widest, Minifloat::max)
    }
}

/// Decodes the low bits of `code`, which are finite.
#[cube]
#[inline(always)]
pub(crate) fn decode(code: u32, #[comptime] scale: ScaleType) -> f32 {
    if comptime![scale == ScaleType::F32] {
        f32::from_bits(code)
    } else if comptime![scale == ScaleType::E8M0] {
        f32::from_bits(((code & 0xff) << 23).max(LEADING_ONE / 2))
    } else if comptime![scale == ScaleType::F16] {
        from_f16(code)
    } else {
        minifloat::decode(code, 0u32, comptime![scale.minifloat().unwrap()])
    }
}

#[inline(always)]
fn from_f16(code: u32) -> f32 {
    minifloat::decode(code, 0, Minifloat::F16)
}

in_kernels!(from_f16 => from_f16_by_device);

/// Devices with tensor cores convert in one instruction. Others may flush the subnormals.
#[cube]
fn from_f16_by_device(code: u32) -> f32 {
    let device = cubecl::frontend::comptime::device_properties().comptime();
    if comptime![device.features.matmul.mma.is_empty()] {
        minifloat::decode(code, 0u32, Minifloat::F16)
    } else {
        f32::cast_from(Vector::<half::f16, Const<2>>::reinterpret(code).extract(0usize))
    }
}

/// Decodes a code from elsewhere, which may be an infinity or NaN.
pub(crate) fn decode_any(code: u32, scale: ScaleType) -> f32 {
    let checked = |float: Minifloat| minifloat::decode(code, 0, float.overflowing(true));
    scale.minifloat().map_or_else(|| decode(code, scale), checked)
}

/// The nearest code.
#[cube]
#[inline(always)]
pub(crate) fn encode(value: f32, #[comptime] scale: ScaleType) -> u32 {
    if comptime![scale == ScaleType::F32] {
        value.to_bits()
    } else if comptime![scale == ScaleType::E8M0] {
        (exact::finite_magnitude(value).to_bits() + LEADING_ONE / 2) >> 23
    } else {
        minifloat::nearest(value, comptime![scale.minifloat().unwrap()])
    }
}

/// The code at or above a value that is not negative, and not past the type's largest.
#[cube]
#[inline(always)]
pub(crate) fn encode_up(value: f32, #[comptime] scale: ScaleType) -> u32 {
    if comptime![scale == ScaleType::F32] {
        value.to_bits()
    } else if comptime![scale == ScaleType::Bf16] {
        (value.to_bits() + 0xffff) >> 16
    } else {
        let nearest = encode(value, scale);
        nearest + select(decode(nearest, scale) < value, 1u32, 0u32)
    }
}

/// The code at or below a value that the type's range holds.
#[cube]
#[inline(always)]
pub(crate) fn encode_down(value: f32, #[comptime] scale: ScaleType) -> u32 {
    let nearest = encode(value, scale);
    let below = select(value < 0.0f32, nearest + 1, nearest.max(1u32) - 1);
    select(decode(nearest, scale) > value, below, nearest)
}
