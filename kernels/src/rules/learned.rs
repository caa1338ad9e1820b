//! Parameters as plain floats, which training can move.
//!
//! They are each block's scale, with any outer scale multiplied in, and then each block's zero point
//! or offset if the scheme stores one.

use cubecl::prelude::*;

use crate::{
    ScaleType,
    format::{
        Format, ZeroKind,
        element::integer,
        encoding, exact,
        qparams::{self, QParams, RawQParams},
        rounding::Rounding,
        scale,
    },
};

/// A block's two floats.
#[cube]
#[inline(always)]
pub(crate) fn floats(stored: RawQParams, #[comptime] format: Format) -> QParams {
    let qparams = qparams::decode(stored, format);
    let zero_point = qparams.zero_point - comptime![format.element.code_offset() as f32];
    QParams { scale: qparams.scale, zero_point }
}

/// The outer code of the blocks from `first` to `end`, whose zero points are `blocks` further on.
#[cube]
pub(crate) fn shared_code(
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
        let wanted_scale = exact::number(floats[block]);
        if comptime![format.has_offset()] {
            extreme = select(wanted_scale > extreme, wanted_scale, extreme);
            let depth = -exact::number(floats[blocks + block]);
            deepest = select(depth > deepest, depth, deepest);
        } else {
            extreme = select(wanted_scale.abs() > extreme.abs(), wanted_scale, extreme);
        }
    }
    let last = comptime![if format.has_offset() { highest } else { lowest }];
    let scale = float_code(exact::quotient(extreme, last), ScaleType::F16);
    scale | (float_code(exact::quotient(deepest, highest), ScaleType::F16) << 16)
}

/// The nearest finite code.
#[cube]
#[inline(always)]
fn float_code(value: f32, #[comptime] scale_type: ScaleType) -> u32 {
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

/// The codes nearest to a block's floats. A scale that training took below zero becomes the
/// smallest, unless the format has negative ones.
#[cube]
pub(crate) fn rounded(wanted: QParams, outer: u32, #[comptime] format: Format) -> RawQParams {
    let (wanted_scale, shift) = (exact::number(wanted.scale), exact::number(wanted.zero_point));
    let shared = qparams::outer(outer, format);
    let scale = if comptime![format.has_super_blocks()] {
        multiple(wanted_scale, shared.scale, format)
    } else {
        let size = exact::finite_magnitude(if comptime![format.has_tensor_scale()] {
            exact::quotient(wanted_scale, shared.scale)
        } else {
            wanted_scale
        });
        let bits = size.to_bits().min(comptime![format.limits.high]);
        let allowed = if comptime![format.has_signed_scales()] {
            exact::signed(f32::from_bits(bits), wanted_scale.to_bits())
        } else {
            f32::from_bits(
                select(wanted_scale < 0.0f32, 0u32, bits).max(comptime![format.limits.low]),
            )
        };
        scale::encode(allowed, comptime![format.scale_type().unwrap()])
    };
    let mut zero_point = 0u32;
    if comptime![format.zero_point == ZeroKind::ZeroPoint] {
        let zero = comptime![format.element.code_offset() as f32];
        let unclamped = integer::round(shift, zero, 0.0f32, Rounding::Even);
        zero_point = integer::code(unclamped, comptime![format.integer().unwrap()]);
    } else if comptime![format.has_offset() && format.has_super_blocks()] {
        zero_point = multiple(-shift, shared.zero_point, format);
    } else if comptime![format.has_offset()] {
        zero_point = float_code(shift, comptime![format.scale_type().unwrap()]);
    }
    RawQParams { scale, zero_point, outer }
}

/// How fake-quant's result changes with its block's floats, if rounding counts as the identity.
#[cube]
#[inline(always)]
pub(crate) fn slopes(
    value: f32,
    code: u32,
    saturates: bool,
    qparams: QParams,
    table: &[f32],
    #[comptime] format: Format,
) -> QParams {
    let mut distance = exact::number(value);
    let mut outside = -qparams.scale;
    if comptime![format.has_offset()] {
        distance -= qparams.zero_point;
        outside = 1.0f32;
    }
    let is_flat = saturates | (exact::finite_magnitude(qparams.scale) == 0.0f32);
    let ratio = select(is_flat, 0.0f32, distance / qparams.scale);
    // A level is a difference of two large floats, and the ratio must not join one of them.
    let level =
        exact::settled(encoding::level(code, qparams.zero_point, 0u32, table, 0u32, format));
    QParams { scale: level - ratio, zero_point: select(saturates, outside, 0.0f32) }
}
