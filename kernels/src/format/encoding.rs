//! Encoding and decoding one value of any format. These functions run on the host and in kernels.
//!
//! `table` is [`Element::table`], or a copy of it on the device.

use cubecl::prelude::*;

use super::{
    Format,
    element::{Element, integer, minifloat, sign, table},
    exact::{self, INFINITY},
    qparams::QParams,
    rounding::Rounding,
};

/// The code that stands for zero in a block with this zero point.
#[cube]
#[inline(always)]
pub(crate) fn zero(zero_point: f32, #[comptime] format: Format) -> f32 {
    if comptime![format.has_offset()] {
        exact::constant(comptime![format.implied_zero()])
    } else {
        zero_point
    }
}

/// A value in units of its block's scale. It is finite, and a zero keeps its sign.
#[cube]
#[inline(always)]
fn ratio(value: f32, inverse: QParams, #[comptime] format: Format) -> f32 {
    let mut distance = exact::number(value);
    if comptime![format.has_offset()] {
        distance = exact::number(distance - inverse.zero_point);
    }
    let size = exact::finite_magnitude(distance * inverse.scale);
    exact::signed(size, distance.to_bits() ^ inverse.scale.to_bits())
}

/// An integer's code, before it is kept within the codes.
#[cube]
#[inline(always)]
fn unclamped(value: f32, inverse: QParams, noise: f32, #[comptime] format: Format) -> f32 {
    let zero = zero(inverse.zero_point, format);
    if comptime![format.rounding == Rounding::Quotient] {
        exact::whole_quotient(value, inverse.scale) + zero
    } else if comptime![format.rounding == Rounding::Threshold] {
        let is_kept = exact::number(value).abs() > inverse.scale;
        exact::signed(select(is_kept, 1.0f32, 0.0f32), value.to_bits()) + zero
    } else {
        integer::round(ratio(value, inverse, format), zero, noise, format.rounding)
    }
}

/// `noise` is uniform from 0 to 1. Only stochastic rounding looks at it.
#[cube]
#[inline(always)]
pub(crate) fn encode(
    value: f32,
    inverse: QParams,
    noise: f32,
    table: &[f32],
    #[comptime] format: Format,
) -> u32 {
    let rounding = comptime![format.rounding];
    match comptime![format.element] {
        Element::Integer(kind) => integer::code(unclamped(value, inverse, noise, format), kind),
        Element::Float(kind) => {
            minifloat::encode(ratio(value, inverse, format), noise, kind, rounding)
        }
        Element::Table(kind) => {
            table::encode(ratio(value, inverse, format), noise, table, kind, rounding)
        }
        Element::Sign => sign::encode(ratio(value, inverse, format), noise, rounding),
    }
}

/// Whether a value would round to a code past the last, if there were one.
#[cube]
#[inline(always)]
pub(crate) fn saturates(
    value: f32,
    inverse: QParams,
    noise: f32,
    #[comptime] format: Format,
) -> bool {
    match comptime![format.element] {
        Element::Integer(kind) => {
            integer::saturates(unclamped(value, inverse, noise, format), kind)
        }
        Element::Float(kind) => {
            minifloat::saturates(ratio(value, inverse, format), noise, kind, format.rounding)
        }
        Element::Table(kind) => table::saturates(ratio(value, inverse, format), kind),
        Element::Sign => sign::saturates(ratio(value, inverse, format)),
    }
}

/// The value of the code at `shift` in `word`, before its scale and any offset. `blank` is 0, as
/// for an integer.
#[cube]
#[inline(always)]
pub(crate) fn level(
    word: u32,
    zero_point: f32,
    blank: u32,
    table: &[f32],
    #[comptime] shift: u32,
    #[comptime] format: Format,
) -> f32 {
    match comptime![format.element] {
        Element::Integer(kind) => {
            integer::level(word, zero(zero_point, format), blank, shift, kind)
        }
        Element::Float(kind) => minifloat::decode(word, shift, kind),
        Element::Table(kind) => table::level(word >> shift, table, kind),
        Element::Sign => sign::level(word, shift),
    }
}

/// The [`level`] of each code in turn, where the zero point is implied. They repeat to fill the list.
#[inline(always)]
pub(crate) fn listed_levels<const COUNT: usize>(format: Format) -> [f32; COUNT] {
    let (zero_point, table) = (format.implied_zero(), format.element.table());
    std::array::from_fn(|code| level(code as u32, zero_point, 0, table, 0, format))
}

/// Decodes the lowest code of `word`.
#[cube]
#[inline(always)]
pub(crate) fn decode(
    word: u32,
    qparams: QParams,
    table: &[f32],
    #[comptime] format: Format,
) -> f32 {
    let scaled = level(word, qparams.zero_point, 0u32, table, 0u32, format) * qparams.scale;
    if comptime![format.has_offset()] {
        exact::settled(scaled) + qparams.zero_point
    } else {
        scaled
    }
}

/// What fake-quant gives for a value that encodes and decodes to `decoded`.
#[cube]
#[inline(always)]
pub(crate) fn unless_nan(value: f32, decoded: f32) -> f32 {
    select(exact::magnitude(value) > INFINITY, value, decoded)
}
