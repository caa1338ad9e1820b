//! Parameters as plain floats, which training can move.
//!
//! They are each block's scale, with any outer scale multiplied in, and then each block's zero point
//! or offset if the scheme stores one.

use std::ops::{Range, RangeInclusive};

use cubecl::prelude::*;

use crate::{
    Layout, Mapping, Result, ScaleType, Scheme,
    element::{self, Element, integer},
    exact,
    format::{Format, Origin, Rounding, Rule, SUPER_BLOCK, Scale},
    scale,
    step::{self, Step, Stored},
};

impl Scheme {
    /// Whether its levels are evenly spaced integers.
    pub fn is_integer(&self) -> bool {
        self.format.integer().is_some()
    }

    /// Whether each block stores a zero point.
    pub fn has_zero_points(&self) -> bool {
        self.format.origin == Origin::ZeroPoint
    }

    /// Whether each block stores an offset.
    pub fn has_offsets(&self) -> bool {
        self.format.has_offset()
    }

    /// The lowest and the highest level, before any zero point, scale and offset.
    pub fn levels(&self) -> RangeInclusive<f32> {
        let (low, high) = self.format.element.ends();
        let zero = self.format.implied_zero() - self.format.element.code_offset() as f32;
        let shift = if self.has_zero_points() { zero } else { 0.0 };
        low + shift..=high + shift
    }
}

impl Layout {
    /// How many floats its parameters are: each block's scale, then any zero points or offsets.
    ///
    /// # Errors
    ///
    /// [`Error::Scheme`](crate::Error::Scheme) for `f16` and `bf16`, which have none.
    #[doc(hidden)]
    pub fn param_floats(&self) -> Result<usize> {
        match self.format().scale {
            Scale::None => Err(self.scheme().fault("it has no scales to learn")),
            _ => Ok(self.blocks() * self.format().floats()),
        }
    }

    /// The layout that gives a transposed matrix the transposed values, if there is one. ggml's
    /// types and stochastic rounding have none.
    #[doc(hidden)]
    pub fn transposed(&self) -> Option<Self> {
        self.permute(&[1, 0]).ok().filter(|_| self.format().rounding != Rounding::Stochastic)
    }

    /// The layout whose fitted parameters are each block's smallest value, then each one's largest.
    pub(crate) fn ends(&self) -> Result<Self> {
        self.scheme().check_fits_range()?;
        let builder = Scheme::unsigned(8).mapping(Mapping::Offset).scale_type(ScaleType::F32);
        let mut scheme = builder.granularity(self.scheme().granularity().clone()).build()?;
        scheme.format.rule = Rule::Ends;
        Self::new(&scheme, self.shape())
    }

    /// The blocks that share an outer field with this one.
    pub(crate) fn siblings(&self, block: usize) -> Range<usize> {
        let (col, count) = (block % self.grid_cols(), self.format().siblings());
        let first = block - col % count;
        first..(first + count).min(block - col + self.grid_cols())
    }

    /// The layout whose one scale, fitted to the blocks' scales, is the tensor's outer scale.
    pub(crate) fn over_scales(&self) -> Option<Self> {
        let mut scheme = self.outer()?.scheme().clone();
        scheme.format = Format::of(Element::Sign).outer();
        Self::new(&scheme, &[self.blocks()]).ok()
    }
}

impl Format {
    /// The floats of a block.
    pub(crate) fn floats(self) -> usize {
        1 + usize::from(self.origin != Origin::Implied)
    }

    pub(crate) fn siblings(self) -> usize {
        if self.has_super_blocks() { SUPER_BLOCK / self.search_side() } else { 1 }
    }

    fn has_signed_scales(self) -> bool {
        matches!(self.rule, Rule::Ggml(_) | Rule::Search { .. })
            && self.scale_type() != Some(ScaleType::E8M0)
    }
}

/// A block's two floats.
#[cube]
#[inline(always)]
pub(crate) fn floats(stored: Stored, #[comptime] format: Format) -> Step {
    let step = step::step(stored, format);
    let origin = step.origin - comptime![format.element.code_offset() as f32];
    Step { scale: step.scale, origin }
}

/// The outer field of the blocks from `first` to `end`, whose origins are `blocks` further on.
#[cube]
pub(crate) fn shared_field(
    floats: &[f32],
    first: usize,
    end: usize,
    blocks: usize,
    #[comptime] format: Format,
) -> u32 {
    let (lowest, highest) = (comptime![format.multiples().0], comptime![format.multiples().1]);
    let mut extreme = 0.0f32;
    let mut deepest = 0.0f32;
    for block in first..end {
        let own = exact::number(floats[block]);
        if comptime![format.has_offset()] {
            extreme = select(own > extreme, own, extreme);
            let depth = -exact::number(floats[blocks + block]);
            deepest = select(depth > deepest, depth, deepest);
        } else {
            extreme = select(own.abs() > extreme.abs(), own, extreme);
        }
    }
    let last = comptime![if format.has_offset() { highest } else { lowest }];
    let scale = float_field(exact::quotient(extreme, last), ScaleType::F16);
    scale | (float_field(exact::quotient(deepest, highest), ScaleType::F16) << 16)
}

/// The nearest finite field.
#[cube]
#[inline(always)]
fn float_field(value: f32, #[comptime] scale_type: ScaleType) -> u32 {
    let limit = comptime![scale_type.max().to_bits()];
    let size = f32::from_bits(exact::magnitude(value).min(limit));
    scale::encode(exact::signed(size, value.to_bits()), scale_type)
}

#[cube]
#[inline(always)]
fn multiple(value: f32, outer: f32, #[comptime] format: Format) -> u32 {
    let (lowest, highest) = (comptime![format.multiples().0], comptime![format.multiples().1]);
    (exact::nearest(exact::within(exact::quotient(value, outer), lowest, highest)) - lowest) as u32
}

/// The fields nearest to a block's floats. A scale that training took below zero becomes the
/// smallest, unless the format has negative ones.
#[cube]
pub(crate) fn rounded(wanted: Step, outer: u32, #[comptime] format: Format) -> Stored {
    let (own, shift) = (exact::number(wanted.scale), exact::number(wanted.origin));
    let shared = step::outer(outer, format);
    let scale = if comptime![format.has_super_blocks()] {
        multiple(own, shared.scale, format)
    } else {
        let size = exact::finite_magnitude(if comptime![format.has_tensor_scale()] {
            exact::quotient(own, shared.scale)
        } else {
            own
        });
        let bits = size.to_bits().min(comptime![format.limits.high]);
        let allowed = if comptime![format.has_signed_scales()] {
            exact::signed(f32::from_bits(bits), own.to_bits())
        } else {
            f32::from_bits(select(own < 0.0f32, 0u32, bits).max(comptime![format.limits.low]))
        };
        scale::encode(allowed, comptime![format.scale_type().unwrap()])
    };
    let mut origin = 0u32;
    if comptime![format.origin == Origin::ZeroPoint] {
        let zero = comptime![format.element.code_offset() as f32];
        let unclamped = integer::round(shift, zero, 0.0f32, Rounding::Even);
        origin = integer::field(unclamped, comptime![format.integer().unwrap()]);
    } else if comptime![format.has_offset() && format.has_super_blocks()] {
        origin = multiple(-shift, shared.origin, format);
    } else if comptime![format.has_offset()] {
        origin = float_field(shift, comptime![format.scale_type().unwrap()]);
    }
    Stored { scale, origin, outer }
}

/// How fake-quant's result changes with its block's floats, if rounding counts as the identity.
#[cube]
#[inline(always)]
pub(crate) fn slopes(
    value: f32,
    field: u32,
    saturates: bool,
    step: Step,
    table: &[f32],
    #[comptime] format: Format,
) -> Step {
    let mut distance = exact::number(value);
    let mut outside = -step.scale;
    if comptime![format.has_offset()] {
        distance -= step.origin;
        outside = 1.0f32;
    }
    let is_flat = saturates | (exact::finite_magnitude(step.scale) == 0.0f32);
    let ratio = select(is_flat, 0.0f32, distance / step.scale);
    // A level is a difference of two large floats, and the ratio must not join one of them.
    let level = exact::settled(element::level(field, step.origin, 0u32, table, 0u32, format));
    Step { scale: level - ratio, origin: select(saturates, outside, 0.0f32) }
}
