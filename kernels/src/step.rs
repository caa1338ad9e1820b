//! From a block's stored fields to the numbers that encode and decode it.

use cubecl::prelude::*;

use crate::{
    ScaleType,
    bits::mask,
    exact,
    format::{Format, Origin, Rounding, Rule, Scale},
    scale,
};

/// A block's fields, each in the low bits of a word.
#[derive(CubeType, Debug, Clone, Copy, Default)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Stored {
    pub scale: u32,
    pub origin: u32,
    /// The field that the block shares with others.
    pub outer: u32,
}

/// A block's scale, and its offset if the format has one, else the field that stands for zero.
///
/// Encoding goes by a second step, the *aim*. In place of the scale that has what the format's
/// [`Rounding`] takes: the scale, a threshold or the scale's reciprocal.
#[derive(CubeType, Debug, Clone, Copy, Default)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Step {
    pub scale: f32,
    pub origin: f32,
}

crate::copied::copied_on_deref!(StepExpand);

/// The scale before any outer one.
#[cube]
#[inline(always)]
pub(crate) fn own_scale(field: u32, #[comptime] format: Format) -> f32 {
    match comptime![format.scale] {
        Scale::None => exact::constant(1.0f32),
        Scale::Float(scale_type) => scale::decode(field, scale_type),
        Scale::Multiple { bits, zero } => {
            exact::small_integer(field & comptime![mask(bits as usize)]) - comptime![zero as f32]
        }
    }
}

/// The same for the origin.
#[cube]
#[inline(always)]
pub(crate) fn own_origin(field: u32, #[comptime] format: Format) -> f32 {
    if comptime![format.origin == Origin::Implied] {
        exact::constant(comptime![format.implied_zero()])
    } else if comptime![format.origin == Origin::ZeroPoint] {
        (field & comptime![mask(format.bits())]) as f32
    } else if comptime![format.has_super_blocks()] {
        -own_scale(field, format)
    } else {
        own_scale(field, format)
    }
}

/// What multiplies a block's own scale and origin.
#[cube]
#[inline(always)]
pub(crate) fn outer(field: u32, #[comptime] format: Format) -> Step {
    let mut scale = 1.0f32;
    let mut origin = 1.0f32;
    if comptime![format.has_tensor_scale()] {
        scale = f32::from_bits(field);
    } else if comptime![format.has_super_blocks()] {
        scale = scale::decode(field, ScaleType::F16);
        if comptime![format.has_offset()] {
            origin = scale::decode(field >> 16, ScaleType::F16);
        }
    }
    Step { scale, origin }
}

#[cube]
#[inline(always)]
pub(crate) fn step(stored: Stored, #[comptime] format: Format) -> Step {
    let mut scale = own_scale(stored.scale, format);
    let mut origin = own_origin(stored.origin, format);
    if comptime![format.has_tensor_scale()] {
        scale = exact::mul(scale, f32::from_bits(stored.outer));
    } else if comptime![format.has_super_blocks()] {
        // These products are exact.
        let outer = outer(stored.outer, format);
        scale *= outer.scale;
        origin *= outer.origin;
    }
    Step { scale, origin }
}

/// The aim that a block's fields alone give.
#[cube]
#[inline(always)]
pub(crate) fn aim(stored: Stored, #[comptime] format: Format) -> Step {
    let step = step(stored, format);
    let scale = if comptime![format.rounding == Rounding::Quotient || format.scale == Scale::None] {
        step.scale
    } else if comptime![format.rule == Rule::MeanKept(None)] {
        exact::finite_magnitude(step.scale * 0.5f32)
    } else if comptime![format.rounding == Rounding::Threshold] {
        exact::constant(comptime![format.given_threshold()])
    } else if comptime![format.has_tensor_scale()] {
        // In this order, as NVFP4's owners have it.
        let inverse = exact::quotient(1.0f32, f32::from_bits(stored.outer));
        exact::quotient(inverse, own_scale(stored.scale, format))
    } else {
        exact::quotient(1.0f32, step.scale)
    };
    Step { scale, origin: step.origin }
}

impl Format {
    #[inline(always)]
    pub(crate) fn given_threshold(self) -> f32 {
        match self.rule {
            Rule::MeanKept(Some(bits)) => f32::from_bits(bits),
            _ => 0.0,
        }
    }
}
