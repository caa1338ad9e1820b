//! The rules that need only a block's smallest and largest value.

use cubecl::prelude::*;

use super::{Choice, bounded};
use crate::{
    Mapping, PowerRounding, ScaleType,
    format::{
        Anchor, Format, HUGE, Rule,
        exact::{self, INFINITY, LEADING_ONE, MANTISSA, SIGN},
        qparams::{self, QParams, RawQParams},
        scale,
    },
};

/// How far a block's values reach. NaN does not count.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Extent {
    /// The largest of the values negated, and of [`Format::extent_floor`].
    pub below: f32,
    /// The same of the values themselves.
    pub above: f32,
    /// The sign bit of the first value with the highest [`lead`], if the format asks for it.
    pub sign: u32,
}

/// The sign that [`Extent::sign`] has for these values.
#[inline(always)]
pub(crate) fn first_sign(values: &[f32], below: f32, above: f32, format: Format) -> u32 {
    let highest = exact::number(if format.has_offset() { below } else { below.max(above) });
    let leads = |value: &&f32| !value.is_nan() && lead(**value, format) == highest;
    // Mostly the ends alone tell.
    match format.has_offset() {
        true if highest != 0.0 => (-highest).to_bits() & SIGN,
        false if below != above => u32::from(below > above) << 31,
        _ => values.iter().find(leads).map_or(0, |value| value.to_bits() & SIGN),
    }
}

/// How strong the claim of a value that is not NaN is to be the block's anchor.
#[cube]
#[inline(always)]
pub(crate) fn lead(value: f32, #[comptime] format: Format) -> f32 {
    let number = exact::number(value);
    if comptime![format.has_offset()] { -number } else { number.abs() }
}

/// `outer` is the tensor's scale, if the format has one.
#[cube]
#[inline(always)]
pub(crate) fn choose(seen: Extent, outer: u32, #[comptime] format: Format) -> Choice {
    let extent = if comptime![format.has_offset()] { zero_if_empty(seen) } else { seen };
    if comptime![format.rule == Rule::Ends] {
        let stored =
            RawQParams { scale: (-seen.below).to_bits(), zero_point: seen.above.to_bits(), outer };
        Choice { stored, inverse: qparams::decode(stored, format) }
    } else if comptime![matches!(format.rule, Rule::Ggml(anchor) if anchor != Anchor::Logarithm)] {
        anchored(extent, format)
    } else {
        let stored = if comptime![format.has_offset()] {
            with_offset(extent, format)
        } else if comptime![format.scale_type() == Some(ScaleType::E8M0)] {
            RawQParams { scale: power(peak(extent), format), zero_point: 0u32, outer: 0u32 }
        } else {
            around_zero(extent, outer, format)
        };
        Choice { stored, inverse: qparams::inverse(stored, format) }
    }
}

#[cube]
#[inline(always)]
pub(crate) fn is_empty(extent: Extent) -> bool {
    extent.above < -extent.below
}

#[cube]
#[inline(always)]
fn zero_if_empty(extent: Extent) -> Extent {
    Extent {
        below: select(is_empty(extent), 0.0f32, extent.below),
        above: select(is_empty(extent), 0.0f32, extent.above),
        sign: extent.sign,
    }
}

#[cube]
#[inline(always)]
fn peak(extent: Extent) -> f32 {
    let (below, above) = (exact::magnitude(extent.below), exact::magnitude(extent.above));
    exact::finite_magnitude(f32::from_bits(below.max(above)))
}

#[cube]
#[inline(always)]
fn tamed(value: f32, #[comptime] limit: f32) -> f32 {
    let size = exact::finite_magnitude(value).to_bits().min(comptime![limit.to_bits()]);
    exact::signed(f32::from_bits(size), value.to_bits())
}

#[cube]
#[inline(always)]
fn around_zero(extent: Extent, outer: u32, #[comptime] format: Format) -> RawQParams {
    let (steps, scale_type) = (comptime![format.steps()], comptime![format.scale_type().unwrap()]);
    let below = exact::finite_magnitude(extent.below);
    let above = exact::finite_magnitude(extent.above);
    let mut wanted = if comptime![format.rule == Rule::Range(Mapping::Affine)] {
        exact::divide(exact::finite_magnitude(below + above), steps)
    } else if comptime![format.rule == Rule::Range(Mapping::NoClipping)] {
        exact::divide(below, comptime![format.implied_zero()]).max(exact::divide(above, steps))
    } else {
        exact::divide(peak(extent), steps)
    };
    if comptime![format.has_tensor_scale()] {
        wanted = exact::divide(wanted, f32::from_bits(outer));
    }
    let allowed = bounded(wanted, peak(extent), format);
    // Rounding up clips nothing, but three bits of mantissa would lose more by it.
    let code = if comptime![scale_type.bits() == 8] {
        scale::encode(allowed, scale_type)
    } else {
        scale::encode_up(allowed, scale_type)
    };
    let mut zero_point = 0u32;
    if comptime![format.rule == Rule::Range(Mapping::Affine)] {
        let steps_below = exact::whole_quotient(below, scale::decode(code, scale_type));
        zero_point = crate::format::element::integer::code(
            steps_below,
            comptime![format.integer().unwrap()],
        );
    }
    RawQParams { scale: code, zero_point, outer }
}

/// The offset is rounded down and the scale up, so that nothing is clipped.
#[cube]
#[inline(always)]
fn with_offset(extent: Extent, #[comptime] format: Format) -> RawQParams {
    let scale_type = comptime![format.scale_type().unwrap()];
    let low = tamed(-extent.below, comptime![scale_type.max().min(HUGE)]);
    // Which zero a maximum gives differs between devices.
    let zero_point = select(exact::magnitude(low) == 0, 0u32, scale::encode_down(low, scale_type));
    let range = exact::sub(tamed(extent.above, HUGE), scale::decode(zero_point, scale_type));
    let size = exact::finite_magnitude(range.max(0.0f32));
    let allowed = bounded(exact::divide(size, comptime![format.steps()]), size, format);
    RawQParams { scale: scale::encode_up(allowed, scale_type), zero_point, outer: 0u32 }
}

/// The E8M0 code for a block's largest magnitude.
#[cube]
#[inline(always)]
fn power(peak: f32, #[comptime] format: Format) -> u32 {
    let largest = comptime![(format.steps().to_bits() >> 23) - 127];
    let code = if comptime![format.rule == Rule::Power(PowerRounding::RatioCeil)] {
        (exact::divide(peak, comptime![format.steps()]).to_bits() + MANTISSA) >> 23
    } else if comptime![format.rule == Rule::Ggml(Anchor::Logarithm)] {
        rounded_logarithm(peak).max(largest) - largest
    } else {
        ((peak.to_bits() + comptime![format.power_carry()]) >> 23).max(largest) - largest
    };
    code.max(comptime![format.limits.low >> 23]).min(comptime![format.limits.high >> 23])
}

/// `floor(log2f(peak)) + 127`. The logarithm of a float just below a power of two rounds up to it.
#[cube]
#[inline(always)]
fn rounded_logarithm(peak: f32) -> u32 {
    let exponent = peak.to_bits() >> 23;
    let floats_below = exact::small_integer(LEADING_ONE - 1 - (peak.to_bits() & MANTISSA)) + 1.0f32;
    let whole_part =
        select(exponent >= 127, exponent.max(127u32) - 127, 126 - exponent.min(126u32));
    let half_spacing = f32::from_bits(exact::small_integer(whole_part).to_bits() & INFINITY);
    let gap = exact::settled(floats_below) * comptime![std::f32::consts::LOG2_E];
    exponent + select(gap < half_spacing, 1u32, 0u32)
}

/// ggml's closed rules with a float scale.
#[cube]
#[inline(always)]
fn anchored(extent: Extent, #[comptime] format: Format) -> Choice {
    let (bottom, top) = (comptime![format.element.ends().0], comptime![format.element.ends().1]);
    let scale_type = comptime![format.scale_type().unwrap()];
    let peak = tamed(peak(extent), HUGE);
    let extreme = exact::signed(peak, select(peak == 0.0f32, 0u32, extent.sign));
    let low = exact::signed(tamed(extent.below, HUGE).abs(), extent.sign & SIGN);

    let wanted = if comptime![format.rule == Rule::Ggml(Anchor::Peak)] {
        exact::divide(peak, top)
    } else if comptime![format.rule == Rule::Ggml(Anchor::Extreme)] {
        exact::quotient(extreme, bottom)
    } else if comptime![format.rule == Rule::Ggml(Anchor::Minimum)] {
        exact::divide(tamed(extent.above, HUGE) - low, top)
    } else {
        exact::quotient(1.0f32, exact::quotient(bottom, extreme))
    };
    let inverse_scale = if comptime![format.rule == Rule::Ggml(Anchor::InverseExtreme)] {
        exact::quotient(bottom, extreme)
    } else {
        exact::quotient(1.0f32, wanted)
    };
    let mut zero_point = 0u32;
    let mut exact_zero = exact::constant(comptime![format.implied_zero()]);
    if comptime![format.has_offset()] {
        zero_point = scale::encode(low, scale_type);
        exact_zero = low;
    }
    let stored = RawQParams { scale: scale::encode(wanted, scale_type), zero_point, outer: 0u32 };
    Choice { stored, inverse: QParams { scale: inverse_scale, zero_point: exact_zero } }
}
