//! The types that scales are stored in.

use cubecl::prelude::*;

use crate::element::{Half, half};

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
}

impl ScaleType {
    #[inline(always)]
    pub(crate) fn half(self) -> Option<Half> {
        match self {
            Self::F32 => None,
            Self::F16 => Some(Half::F16),
            Self::Bf16 => Some(Half::Bf16),
        }
    }

    #[inline(always)]
    pub(crate) fn bits(self) -> usize {
        if self == Self::F32 { 32 } else { 16 }
    }

    /// The smallest scale. It is a normal `f32`, because GPUs may flush the others to zero.
    pub(crate) fn min(self) -> f32 {
        if self == Self::F16 { self.decode(1) } else { f32::MIN_POSITIVE }
    }

    pub(crate) fn max(self) -> f32 {
        self.half().map_or(f32::MAX, Half::max)
    }

    #[inline(always)]
    pub(crate) fn decode(self, field: u32) -> f32 {
        self.half().map_or(f32::from_bits(field), |half| half.decode(field))
    }

    #[inline(always)]
    pub(crate) fn encode(self, scale: f32) -> u32 {
        self.half().map_or(scale.to_bits(), |half| half.encode(scale))
    }

    /// Fitted scales round up, so that a block's largest value is not clipped.
    #[inline(always)]
    pub(crate) fn round_up(self, scale: f32) -> f32 {
        if self == Self::Bf16 {
            return f32::from_bits((scale.to_bits() + 0xffff) & 0xffff_0000);
        }
        let nearest = self.encode(scale);
        self.decode(nearest + u32::from(self.decode(nearest) < scale))
    }

    pub(crate) fn round_down(self, scale: f32) -> f32 {
        let nearest = self.encode(scale);
        self.decode(nearest - u32::from(self.decode(nearest) > scale))
    }
}

#[cube]
pub(crate) fn decode(field: u32, #[comptime] scale: ScaleType) -> f32 {
    if comptime![scale == ScaleType::F32] {
        f32::reinterpret(field)
    } else {
        half::decode(field, comptime![scale.half().unwrap()])
    }
}

#[cube]
pub(crate) fn encode(value: f32, #[comptime] scale: ScaleType) -> u32 {
    if comptime![scale == ScaleType::F32] {
        u32::reinterpret(value)
    } else {
        half::encode(value, comptime![scale.half().unwrap()])
    }
}

#[cube]
pub(crate) fn round_up(value: f32, #[comptime] scale: ScaleType) -> f32 {
    if comptime![scale == ScaleType::F32] {
        value
    } else if comptime![scale == ScaleType::Bf16] {
        f32::reinterpret((u32::reinterpret(value) + 0xffff) & 0xffff_0000u32)
    } else {
        let nearest = encode(value, scale);
        decode(nearest + select(decode(nearest, scale) < value, 1u32, 0u32), scale)
    }
}
