//! What one field of a packed tensor means.
//!
//! Each kind of element has one file, whose functions run both on the host and in kernels. Those
//! know elements only through this module. `table` is [`Element::table`], or a copy on the device.

pub(crate) mod integer;
pub(crate) mod minifloat;
mod sign;
pub(crate) mod table;

use cubecl::prelude::*;

pub(crate) use self::{integer::Integer, minifloat::Minifloat, table::Table};
use crate::{
    exact::{self, INFINITY},
    format::{Format, Rounding},
    step::Step,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Element {
    Integer(Integer),
    Float(Minifloat),
    Table(&'static Table),
    /// -1 or 1.
    Sign,
}

impl Element {
    #[inline(always)]
    pub fn bits(self) -> usize {
        match self {
            Self::Integer(integer) => integer.bits as usize,
            Self::Float(float) => float.bits(),
            Self::Table(table) => table.bits(),
            Self::Sign => 1,
        }
    }

    /// What a codebook looks up, and for other elements nothing.
    #[inline(always)]
    pub fn table(self) -> &'static [f32] {
        match self {
            Self::Table(table) => table.entries(),
            _ => &[],
        }
    }

    /// The lowest and the highest level, where the zero is the implied one.
    #[inline(always)]
    pub fn ends(self) -> (f32, f32) {
        match self {
            Self::Integer(Integer { bottom, middle, top, .. }) => {
                (bottom as f32 - middle as f32, top as f32 - middle as f32)
            }
            Self::Float(float) => (-float.max(), float.max()),
            Self::Table(table) => (table.levels()[0], table.levels()[table.count() - 1]),
            Self::Sign => (-1.0, 1.0),
        }
    }

    /// The largest magnitude of a level.
    #[inline(always)]
    pub fn reach(self) -> f32 {
        self.ends().1.max(-self.ends().0)
    }

    /// Whether encoding may give a code that is not finite.
    pub fn overflows(self) -> bool {
        matches!(self, Self::Float(float) if float.overflows)
    }

    /// What is added to a user's code to give its field.
    pub fn code_offset(self) -> i32 {
        match self {
            Self::Integer(integer) if integer.signed => integer.middle as i32,
            _ => 0,
        }
    }

    /// The range of valid codes that `code` is in, or should be.
    pub fn code_range(self, code: i32) -> (i64, i64) {
        let (low, high) = match self {
            Self::Integer(integer) => (integer.bottom, integer.top),
            Self::Float(float) => float.field_range(code),
            Self::Table(table) => (0, table.count() as u32 - 1),
            Self::Sign => (0, 1),
        };
        let offset = i64::from(self.code_offset());
        (i64::from(low) - offset, i64::from(high) - offset)
    }
}

/// The field that stands for zero in a block with this origin.
#[cube]
#[inline(always)]
pub(crate) fn zero(origin: f32, #[comptime] format: Format) -> f32 {
    if comptime![format.has_offset()] {
        exact::constant(comptime![format.implied_zero()])
    } else {
        origin
    }
}

/// A value in units of its block's scale. It is finite, and a zero keeps its sign.
#[cube]
#[inline(always)]
fn ratio(value: f32, aim: Step, #[comptime] format: Format) -> f32 {
    let mut distance = exact::number(value);
    if comptime![format.has_offset()] {
        distance = exact::number(distance - aim.origin);
    }
    let size = exact::finite_magnitude(distance * aim.scale);
    exact::signed(size, distance.to_bits() ^ aim.scale.to_bits())
}

/// An integer's field, before it is kept within the codes.
#[cube]
#[inline(always)]
fn unclamped(value: f32, aim: Step, noise: f32, #[comptime] format: Format) -> f32 {
    let zero = zero(aim.origin, format);
    if comptime![format.rounding == Rounding::Quotient] {
        exact::whole_quotient(value, aim.scale) + zero
    } else if comptime![format.rounding == Rounding::Threshold] {
        let is_kept = exact::number(value).abs() > aim.scale;
        exact::signed(select(is_kept, 1.0f32, 0.0f32), value.to_bits()) + zero
    } else {
        integer::round(ratio(value, aim, format), zero, noise, format.rounding)
    }
}

/// `noise` is uniform from 0 to 1. Only stochastic rounding looks at it.
#[cube]
#[inline(always)]
pub(crate) fn encode(
    value: f32,
    aim: Step,
    noise: f32,
    table: &[f32],
    #[comptime] format: Format,
) -> u32 {
    let rounding = comptime![format.rounding];
    match comptime![format.element] {
        Element::Integer(kind) => integer::field(unclamped(value, aim, noise, format), kind),
        Element::Float(kind) => minifloat::encode(ratio(value, aim, format), noise, kind, rounding),
        Element::Table(kind) => {
            table::encode(ratio(value, aim, format), noise, table, kind, rounding)
        }
        Element::Sign => sign::encode(ratio(value, aim, format), noise, rounding),
    }
}

/// Whether a value would round to a code past the last, if there were one.
#[cube]
#[inline(always)]
pub(crate) fn saturates(value: f32, aim: Step, noise: f32, #[comptime] format: Format) -> bool {
    match comptime![format.element] {
        Element::Integer(kind) => integer::saturates(unclamped(value, aim, noise, format), kind),
        Element::Float(kind) => {
            minifloat::saturates(ratio(value, aim, format), noise, kind, format.rounding)
        }
        Element::Table(kind) => table::saturates(ratio(value, aim, format), kind),
        Element::Sign => sign::saturates(ratio(value, aim, format)),
    }
}

/// The value of the field at `shift` in `word`, before its scale and any offset. `blank` is 0, as
/// for an integer.
#[cube]
#[inline(always)]
pub(crate) fn level(
    word: u32,
    origin: f32,
    blank: u32,
    table: &[f32],
    #[comptime] shift: u32,
    #[comptime] format: Format,
) -> f32 {
    match comptime![format.element] {
        Element::Integer(kind) => integer::level(word, zero(origin, format), blank, shift, kind),
        Element::Float(kind) => minifloat::decode(word, shift, kind),
        Element::Table(kind) => table::level(word >> shift, table, kind),
        Element::Sign => sign::level(word, shift),
    }
}

/// The [`level`] of each field in turn, where the origin is implied. They repeat to fill the list.
#[inline(always)]
pub(crate) fn listed_levels<const COUNT: usize>(format: Format) -> [f32; COUNT] {
    let (origin, table) = (format.implied_zero(), format.element.table());
    std::array::from_fn(|field| level(field as u32, origin, 0, table, 0, format))
}

/// Decodes the lowest field of `word`.
#[cube]
#[inline(always)]
pub(crate) fn decode(word: u32, step: Step, table: &[f32], #[comptime] format: Format) -> f32 {
    let scaled = level(word, step.origin, 0u32, table, 0u32, format) * step.scale;
    if comptime![format.has_offset()] { exact::settled(scaled) + step.origin } else { scaled }
}

/// What fake-quant gives for a value that encodes and decodes to `decoded`.
#[cube]
#[inline(always)]
pub(crate) fn unless_nan(value: f32, decoded: f32) -> f32 {
    select(exact::magnitude(value) > INFINITY, value, decoded)
}
