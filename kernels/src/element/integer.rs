//! Integer codes on an even grid: `level = field - zero`.
//!
//! A signed code is stored plus the middle field, so kernels see only unsigned fields.

use cubecl::prelude::*;

use crate::{Mapping, bits::mask, exact, format::Rounding};

/// From here to twice this, floats are the integers, and the mantissa counts them.
const INTEGERS: f32 = 8_388_608.0;
/// Past every code.
const FAR: f32 = 131_072.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Integer {
    pub bits: u32,
    pub signed: bool,
    /// The lowest field that encoding gives.
    pub bottom: u32,
    /// The field that stands for zero where none is stored.
    pub middle: u32,
    pub top: u32,
}

impl Integer {
    pub const fn new(bits: u32, signed: bool, mapping: Mapping) -> Self {
        let bottom = matches!(mapping, Mapping::Symmetric) as u32;
        let middle = if matches!(mapping, Mapping::Offset) { 0 } else { 1 << (bits - 1) };
        Self { bits, signed, bottom, middle, top: mask(bits as usize) }
    }
}

/// `ratio` rounded, plus `zero`.
#[cube]
#[inline(always)]
pub(crate) fn round(ratio: f32, zero: f32, noise: f32, #[comptime] rounding: Rounding) -> f32 {
    let near = exact::within(ratio, comptime![-FAR], FAR);
    if comptime![rounding == Rounding::TiesUp] {
        exact::add(near, exact::add(zero, 0.5f32)).floor()
    } else if comptime![rounding == Rounding::TiesAway] {
        // A whole half would carry the float just below a tie across it.
        let size = (near.abs() + comptime![0.5f32.next_down()]).floor();
        exact::signed(size, near.to_bits()) + zero
    } else if comptime![rounding == Rounding::Stochastic] {
        let below = near.floor();
        below + select(exact::sub(near, below) > noise, 1.0f32, 0.0f32) + zero
    } else {
        exact::nearest(near) + zero
    }
}

#[cube]
#[inline(always)]
pub(crate) fn field(unclamped: f32, #[comptime] integer: Integer) -> u32 {
    let (bottom, top) = (comptime![integer.bottom as f32], comptime![integer.top as f32]);
    // Unlike a cast, this vectorizes.
    (exact::within(unclamped, bottom, top) + INTEGERS).to_bits()
        & comptime![mask(integer.bits as usize)]
}

#[cube]
#[inline(always)]
pub(crate) fn saturates(unclamped: f32, #[comptime] integer: Integer) -> bool {
    let centre = comptime![(integer.top + integer.bottom) as f32 / 2.0];
    (unclamped - centre).abs() > comptime![(integer.top - integer.bottom) as f32 / 2.0]
}

/// The float whose mantissa counts ones from bit `position` up.
#[inline(always)]
pub(crate) const fn carrier(position: u32) -> f32 {
    f32::from_bits(INTEGERS.to_bits() - (position << 23))
}

/// Where in a mantissa the field at `shift` is masked. Fields of a half word share one shift.
#[inline(always)]
pub(crate) const fn position(shift: u32, bits: u32) -> u32 {
    if shift % 16 + bits <= 23 { shift % 16 } else { 0 }
}

/// `field - zero`, without an integer conversion, which is slow on GPUs: the field is masked in
/// place into the mantissa of a float that counts it exactly. `blank` is 0, from a register if
/// the mask and the float are to take one instruction.
#[cube]
#[inline(always)]
pub(super) fn level(
    word: u32,
    zero: f32,
    blank: u32,
    #[comptime] shift: u32,
    #[comptime] integer: Integer,
) -> f32 {
    let position = comptime![position(shift, integer.bits)];
    let own = comptime![mask(integer.bits as usize) << position];
    let field = (word >> comptime![shift - position]) & own;
    let carrier = comptime![carrier(position)];
    f32::from_bits(field | (blank ^ comptime![carrier.to_bits()])) - (zero + carrier)
}
