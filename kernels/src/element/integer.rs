//! Integer codes on an even grid.
//!
//! `field = clamp(round_half_even(x / scale) + zero)` and `x' = (field - zero) * scale`, in `f32`.
//! A signed code is stored plus `2^(bits - 1)`, so kernels see only unsigned fields.

use cubecl::prelude::*;

use super::{
    Fields, Quad, Steps,
    exact::{self, INFINITY, MAGNITUDE, normal_or_zero},
};
use crate::{
    Mapping, ScaleType, bits,
    format::{Format, Step},
    scale,
};

/// From here to twice this, floats are the integers, and the mantissa counts them.
const INTEGERS: f32 = 8_388_608.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Integer {
    pub bits: u8,
    pub signed: bool,
    pub mapping: Mapping,
}

impl Integer {
    #[inline(always)]
    pub fn bottom(self) -> u32 {
        u32::from(self.mapping == Mapping::Symmetric)
    }

    #[inline(always)]
    pub fn middle(self) -> u32 {
        1 << (self.bits - 1)
    }

    #[inline(always)]
    pub fn top(self) -> u32 {
        bits::mask(self.bits as usize)
    }

    pub fn farthest_level(self) -> u32 {
        if self.mapping == Mapping::Affine { self.top() } else { self.middle() - self.bottom() }
    }

    /// The steps that a block's extent is divided into; under `NoClipping`, its positive side.
    #[inline(always)]
    fn steps(self) -> f32 {
        match self.mapping {
            Mapping::Symmetric | Mapping::NoClipping => (self.middle() - 1) as f32,
            Mapping::FullRange => self.top() as f32 / 2.0,
            Mapping::Affine => self.top() as f32,
        }
    }

    #[inline(always)]
    fn unclamped(value: f32, step: Step) -> f32 {
        (normal_or_zero(value) / step.scale).round_ties_even() + step.zero
    }

    #[inline(always)]
    pub fn encode(self, value: f32, step: Step) -> u32 {
        let field = Self::unclamped(value, step);
        let (bottom, top) = (self.bottom() as f32, self.top() as f32);
        let field = if field > bottom { field } else { bottom };
        let field = if field < top { field } else { top };
        // Unlike `as u32`, this vectorizes.
        (field + INTEGERS).to_bits() & 0xffff
    }

    #[inline(always)]
    pub fn decode(field: u32, step: Step) -> f32 {
        (field as i32 as f32 - step.zero) * step.scale
    }

    #[inline(always)]
    pub fn saturates(self, value: f32, step: Step) -> bool {
        let field = Self::unclamped(value, step);
        (field < self.bottom() as f32) | (field > self.top() as f32)
    }
}

/// Chooses a block's step from its range.
#[derive(Clone, Copy)]
pub(crate) struct Fitter {
    kind: Option<(Integer, ScaleType)>,
    bounds: (f32, f32),
    empty_scale: f32,
}

type Batch<T> = [T; Fitter::BATCH];

impl Fitter {
    pub const BATCH: usize = 8;

    pub fn new(format: Format) -> Self {
        Self {
            kind: format.integer().zip(format.scale),
            bounds: format.scale_bounds(),
            empty_scale: format.empty_scale(),
        }
    }

    /// Gives the common kinds their own copy of the loop, which then vectorizes.
    #[inline(always)]
    pub fn fit_batch(&self, lows: &Batch<f32>, highs: &Batch<f32>) -> Batch<Step> {
        let known = |integer, mapping| Self {
            kind: Some((Integer { mapping, ..integer }, ScaleType::Bf16)),
            ..*self
        };
        match self.kind {
            Some((integer @ Integer { mapping: Mapping::Symmetric, .. }, ScaleType::Bf16)) => {
                known(integer, Mapping::Symmetric).fit_each(lows, highs)
            }
            Some((integer @ Integer { mapping: Mapping::Affine, .. }, ScaleType::Bf16)) => {
                known(integer, Mapping::Affine).fit_each(lows, highs)
            }
            _ => self.fit_each(lows, highs),
        }
    }

    #[inline(always)]
    fn fit_each(self, lows: &Batch<f32>, highs: &Batch<f32>) -> Batch<Step> {
        let mut steps = Batch::<Step>::default();
        for (index, step) in steps.iter_mut().enumerate() {
            *step = self.fit(lows[index], highs[index]);
        }
        steps
    }

    #[inline(always)]
    pub fn fit(&self, low: f32, high: f32) -> Step {
        let Some((integer, scale_type)) = self.kind else {
            return Step { scale: 1.0, zero: 0.0 };
        };
        // Neither is NaN from here on, so plain comparisons do.
        let larger = |a: f32, b: f32| if a > b { a } else { b };
        let smaller = |a: f32, b: f32| if a < b { a } else { b };
        let extent = |end: f32| smaller(larger(normal_or_zero(end), 0.0), f32::MAX);
        let (below, above) = (extent(-low), extent(high));
        let middle = integer.middle() as f32;
        let wanted = match integer.mapping {
            Mapping::Symmetric | Mapping::FullRange => larger(below, above) / integer.steps(),
            Mapping::NoClipping => larger(below / middle, above / integer.steps()),
            Mapping::Affine => smaller(below + above, f32::MAX) / integer.steps(),
        };
        let wanted = if larger(below, above) == 0.0 { self.empty_scale } else { wanted };
        let scale = scale_type.round_up(smaller(larger(wanted, self.bounds.0), self.bounds.1));
        let zero = match integer.mapping {
            Mapping::Affine => smaller((below / scale).round_ties_even(), integer.top() as f32),
            _ => middle,
        };
        Step { scale, zero }
    }
}

/// The scale and zero field for a block from `-below` to `above`, neither negative nor NaN.
#[cube]
pub(crate) fn fit(below: f32, above: f32, #[comptime] format: Format) -> (f32, f32) {
    let integer = comptime![format.integer().unwrap()];
    let steps = comptime![integer.steps()];
    let below = exact::finite_magnitude(below);
    let above = exact::finite_magnitude(above);
    let wanted = if comptime![integer.mapping == Mapping::Affine] {
        exact::divide(exact::finite_magnitude(below + above), steps)
    } else if comptime![integer.mapping == Mapping::NoClipping] {
        exact::divide(below, comptime![integer.middle() as f32]).max(exact::divide(above, steps))
    } else {
        exact::divide(below.max(above), steps)
    };
    let wanted = select(below.max(above) == 0.0f32, comptime![format.empty_scale()], wanted);
    // Positive floats order as their bits do, and bits survive being printed into a shader.
    let bounded = u32::reinterpret(wanted)
        .max(comptime![format.scale_bounds().0.to_bits()])
        .min(comptime![format.scale_bounds().1.to_bits()]);
    let scale = scale::round_up(f32::reinterpret(bounded), comptime![format.scale.unwrap()]);
    let zero = if comptime![integer.mapping == Mapping::Affine] {
        let steps_below = exact::round_half_even(exact::divide(below, scale));
        f32::cast_from(steps_below.min(comptime![integer.top()]))
    } else {
        f32::new(comptime![integer.middle() as f32])
    };
    (scale, zero)
}

/// `round_half_even(values / scale) + zero`, exact wherever it matters to a code.
///
/// A product with the reciprocal is within 2^-21 of the quotient, so it rounds the same way unless
/// it is that close to a tie. Only those rare quads pay for exact division.
#[cube]
fn unclamped(values: Quad, steps: Steps, #[comptime] integer: Integer) -> Quad {
    let ratio = values * (Quad::new(1.0f32) / steps.scale);
    let mut levels = ratio.round();
    let distance = (ratio - levels).abs();
    let magnitudes = Fields::reinterpret(values) & Fields::new(MAGNITUDE);
    // Outside 2^-120 to 2^120 a scale's reciprocal, or a flushed input, spoils the product.
    let scale_offsets = Fields::reinterpret(steps.scale) - Fields::new(7u32 << 23);

    let clear_of_tie = comptime![0.5f32 - 2f32.powi(integer.bits as i32 - 20)];
    if largest(distance) > clear_of_tie
        || largest(magnitudes) >= INFINITY
        || largest(scale_offsets) > 240u32 << 23
    {
        #[unroll]
        for i in 0..4usize {
            let value = values.extract(i);
            let quotient = exact::divide(value, steps.scale.extract(i));
            let level = f32::cast_from(exact::round_half_even(quotient));
            levels.insert(i, select(i32::reinterpret(value) < 0, -level, level));
        }
    }
    levels + steps.zero
}

#[cube]
fn largest<T: Numeric>(values: Vector<T, Const<4>>) -> T {
    let first = max(values.extract(0usize), values.extract(1usize));
    max(first, max(values.extract(2usize), values.extract(3usize)))
}

#[cube]
pub(crate) fn encode(values: Quad, steps: Steps, #[comptime] integer: Integer) -> Fields {
    let fields = unclamped(values, steps, integer)
        .max(Quad::new(comptime![integer.bottom() as f32]))
        .min(Quad::new(comptime![integer.top() as f32]));
    Fields::reinterpret(fields + Quad::new(INTEGERS)) & Fields::new(comptime![integer.top()])
}

#[cube]
pub(crate) fn saturates(
    values: Quad,
    steps: Steps,
    #[comptime] integer: Integer,
) -> Vector<bool, Const<4>> {
    let centre = comptime![(integer.top() + integer.bottom()) as f32 / 2.0];
    let radius = comptime![(integer.top() - integer.bottom()) as f32 / 2.0];
    (unclamped(values, steps, integer) - Quad::new(centre)).abs().greater_than(&Quad::new(radius))
}

/// The float whose mantissa counts ones from bit `position` up.
#[inline(always)]
pub(crate) const fn carrier(position: u32) -> f32 {
    f32::from_bits(INTEGERS.to_bits() - (position << 23))
}

/// `field - zero`, without an integer conversion, which is slow on GPUs.
///
/// The field is masked in place into the mantissa of a float that counts it exactly. Fields of the
/// same half word then share one shift.
#[cube]
pub(crate) fn level(
    word: u32,
    zero: f32,
    #[comptime] shift: u32,
    #[comptime] integer: Integer,
) -> f32 {
    let position = comptime![if shift % 16 + integer.bits as u32 <= 23 { shift % 16 } else { 0 }];
    let field = (word >> comptime![shift - position]) & comptime![integer.top() << position];
    let carrier = comptime![carrier(position)];
    f32::reinterpret(field | comptime![carrier.to_bits()]) - (zero + carrier)
}
