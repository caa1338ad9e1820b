//! The rules that choose a block's parameters. Like elements, they run on the host and in kernels.

pub(crate) mod extent;
mod fan;
pub(crate) mod mean;
pub(crate) mod search;

use cubecl::prelude::*;

use crate::{
    Mapping, ScaleType,
    element::{Element, Minifloat},
    format::{Format, Limits, Rounding, Rule},
    scale,
    step::{Step, Stored},
};

/// Its reciprocal, and the distance from its negative, are still normal floats.
const HUGE: f32 = f32::from_bits(253 << 23);

/// A block's fields, and the aim that its own values are encoded by.
#[derive(CubeType, Clone, Copy, Default)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Choice {
    pub stored: Stored,
    pub aim: Step,
}

impl Format {
    /// The steps that a block's extent is divided into; under `NoClipping`, its positive side.
    #[inline(always)]
    pub(crate) fn steps(self) -> f32 {
        let top = self.integer().map_or(0.0, |integer| integer.top as f32);
        match self.rule {
            Rule::Range(Mapping::NoClipping) => self.element.ends().1,
            Rule::Range(Mapping::FullRange) => top / 2.0,
            Rule::Range(Mapping::Affine) => top,
            Rule::Outer => self.element.reach() * Minifloat::E4M3.max(),
            _ => self.element.reach(),
        }
    }

    /// The format whose per-tensor scale is the outer scale of this one.
    pub(crate) fn outer(self) -> Self {
        Self { rule: Rule::Outer, ..Self::of(self.element) }.with_limits(None)
    }

    /// Sets the limits that the rest of the format and this floor under its scales give.
    pub(crate) fn with_limits(self, floor: Option<f32>) -> Self {
        let scale_type = self.scale_type().unwrap_or(ScaleType::F32);
        let finite = (f32::MAX / self.steps().max(self.element.reach())).next_down();
        let usable = if self.rounding == Rounding::Quotient { f32::MAX } else { HUGE };
        let high = scale::encode_down(finite.min(usable).min(scale_type.max()), scale_type);
        let high = scale::decode(high, scale_type);
        let least = match scale_type {
            ScaleType::E4M3 | ScaleType::PlainE4M3 => Minifloat::E4M3.min_normal(),
            // Its product with the smallest E4M3 scale is normal.
            _ if self.rule == Rule::Outer => f32::from_bits(10 << 23),
            _ => scale_type.min(),
        };
        let low = floor.unwrap_or(least).max(least).min(high);
        // Only a scale of zero is sure to give these formats' zeros back.
        let needs_zero = matches!(self.element, Element::Table(_) | Element::Sign)
            || self.has_offset()
            || self.rounding == Rounding::Threshold;
        let empty = match floor {
            None if needs_zero => 0.0,
            None if scale_type.bits() > 8 => 1.0,
            _ => low,
        };
        let [low, high, empty] = [low, high, empty].map(f32::to_bits);
        Self { limits: Limits { low, high, empty }, ..self }
    }
}

/// The scale nearest to `wanted` that the format allows a block whose extent is `size`.
#[cube]
#[inline(always)]
fn bounded(wanted: f32, size: f32, #[comptime] format: Format) -> f32 {
    let limits = comptime![format.limits];
    let bits = wanted.to_bits().max(comptime![limits.low]).min(comptime![limits.high]);
    f32::from_bits(select(size == 0.0f32, comptime![limits.empty], bits))
}
