//! Integer codes on an even grid: `level = code - zero`.
//!
//! A signed code is stored plus the middle code, so kernels see only unsigned codes.

use cubecl::prelude::*;

use crate::format::{bits::mask, exact, rounding::Rounding};

/// From here to twice this, floats are the integers, and the mantissa counts them.
const INTEGERS: f32 = 8_388_608.0;
/// Past every code.
const FAR: f32 = 131_072.0;

/// How a block's smallest and largest values give an integer scheme's scale and zero point.
///
/// The examples are for 8 signed bits. Unsigned codes are the same plus 128.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mapping {
    /// Codes -127 to 127, scale = absmax / 127.
    Symmetric,
    /// Codes -128 to 127, scale = absmax / 127.5, as PyTorch's symmetric observers give.
    FullRange,
    /// Codes -128 to 127, scale = max(min / -128, max / 127), so that nothing is clipped.
    NoClipping,
    /// Codes -128 to 127, scale = (max - min) / 255, and a stored zero point.
    Affine,
    /// Unsigned codes only: value = code * scale + offset, with the block's minimum as a float
    /// offset of the scale's type. The range need not include zero.
    Offset,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Integer {
    pub bits: u32,
    pub signed: bool,
    /// The lowest code that encoding gives.
    pub bottom: u32,
    /// The code that stands for zero where none is stored.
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
pub(crate) fn code(unclamped: f32, #[comptime] integer: Integer) -> u32 {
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

/// Where in a mantissa the code at `shift` is masked. Codes of a half word share one shift.
#[inline(always)]
pub(crate) const fn position(shift: u32, bits: u32) -> u32 {
    if shift % 16 + bits <= 23 { shift % 16 } else { 0 }
}

/// `code - zero`, without an integer conversion, which is slow on GPUs: the code is masked in
/// place into the mantissa of a float that counts it exactly. `blank` is 0, from a register if
/// the mask and the float are to take one instruction.
#[cube]
#[inline(always)]
pub(crate) fn level(
    word: u32,
    zero: f32,
    blank: u32,
    #[comptime] shift: u32,
    #[comptime] integer: Integer,
) -> f32 {
    let position = comptime![position(shift, integer.bits)];
    let code_mask = comptime![mask(integer.bits as usize) << position];
    let code = (word >> comptime![shift - position]) & code_mask;
    let carrier = comptime![carrier(position)];
    f32::from_bits(code | (blank ^ comptime![carrier.to_bits()])) - (zero + carrier)
}
