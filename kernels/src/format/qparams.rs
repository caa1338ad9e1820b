//! A block's quantization parameters, or *qparams*: its scale and its zero point.

use cubecl::prelude::*;

use super::{Format, Rule, Scale, ZeroKind, bits::mask, exact, rounding::Rounding, scale};
use crate::ScaleType;

/// A block's qparams as they are stored, each in the low bits of a word.
#[derive(CubeType, Debug, Clone, Copy, Default)]
#[expand(derive(Clone, Copy))]
pub(crate) struct RawQParams {
    pub scale: u32,
    pub zero_point: u32,
    /// The second-level scale, which the block shares with others.
    pub outer: u32,
}

/// A block's qparams as numbers. `zero_point` is the code that stands for zero, or in a format with
/// offsets the float that is added after scaling.
#[derive(CubeType, Debug, Clone, Copy, Default)]
#[expand(derive(Clone, Copy))]
pub(crate) struct QParams {
    pub scale: f32,
    pub zero_point: f32,
}

crate::macros::copied_on_deref!(QParamsExpand);

/// The scale before any outer one.
#[cube]
#[inline(always)]
pub(crate) fn block_scale(code: u32, #[comptime] format: Format) -> f32 {
    match comptime![format.scale] {
        Scale::None => exact::constant(1.0f32),
        Scale::Float(scale_type) => scale::decode(code, scale_type),
        Scale::Multiple { bits, zero } => {
            exact::small_integer(code & comptime![mask(bits as usize)]) - comptime![zero as f32]
        }
    }
}

/// The same for the zero point.
#[cube]
#[inline(always)]
pub(crate) fn block_zero_point(code: u32, #[comptime] format: Format) -> f32 {
    if comptime![format.zero_point == ZeroKind::Implied] {
        exact::constant(comptime![format.implied_zero()])
    } else if comptime![format.zero_point == ZeroKind::ZeroPoint] {
        (code & comptime![mask(format.bits())]) as f32
    } else if comptime![format.has_super_blocks()] {
        -block_scale(code, format)
    } else {
        block_scale(code, format)
    }
}

/// What multiplies a block's own scale and zero point.
#[cube]
#[inline(always)]
pub(crate) fn outer(code: u32, #[comptime] format: Format) -> QParams {
    let mut scale = 1.0f32;
    let mut zero_point = 1.0f32;
    if comptime![format.has_tensor_scale()] {
        scale = f32::from_bits(code);
    } else if comptime![format.has_super_blocks()] {
        scale = scale::decode(code, ScaleType::F16);
        if comptime![format.has_offset()] {
            zero_point = scale::decode(code >> 16, ScaleType::F16);
        }
    }
    QParams { scale, zero_point }
}

#[cube]
#[inline(always)]
pub(crate) fn decode(stored: RawQParams, #[comptime] format: Format) -> QParams {
    let mut scale = block_scale(stored.scale, format);
    let mut zero_point = block_zero_point(stored.zero_point, format);
    if comptime![format.has_tensor_scale()] {
        scale = exact::mul(scale, f32::from_bits(stored.outer));
    } else if comptime![format.has_super_blocks()] {
        // These products are exact.
        let outer = outer(stored.outer, format);
        scale *= outer.scale;
        zero_point *= outer.zero_point;
    }
    QParams { scale, zero_point }
}

/// The qparams that encode a block. In place of the scale they have what the format's [`Rounding`]
/// needs: usually the inverse scale, but the scale itself where it divides, or a threshold.
#[cube]
#[inline(always)]
pub(crate) fn inverse(stored: RawQParams, #[comptime] format: Format) -> QParams {
    let qparams = decode(stored, format);
    let scale = if comptime![format.rounding == Rounding::Quotient || format.scale == Scale::None] {
        qparams.scale
    } else if comptime![format.rule == Rule::MeanKept(None)] {
        exact::finite_magnitude(qparams.scale * 0.5f32)
    } else if comptime![format.rounding == Rounding::Threshold] {
        exact::constant(comptime![format.given_threshold()])
    } else if comptime![format.has_tensor_scale()] {
        // In this order, as NVFP4's owners have it.
        let outer = exact::quotient(1.0f32, f32::from_bits(stored.outer));
        exact::quotient(outer, block_scale(stored.scale, format))
    } else {
        exact::quotient(1.0f32, qparams.scale)
    };
    QParams { scale, zero_point: qparams.zero_point }
}
