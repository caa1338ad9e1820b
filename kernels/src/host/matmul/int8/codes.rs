//! Turning a weight's packed codes into bytes, in registers.

use bytemuck::cast;
use pulp::Simd;

use super::isa::{FULL, Isa, MEDIUM, NARROW, Words};
use crate::{
    Layout,
    format::{Format, ZeroKind, bits::mask, element::Element, encoding},
    host::simd::{
        lanes::{from_fn, load, permute},
        levels::lowered,
    },
};

/// How a layout's levels are written as bytes: `level = (byte - middle) * unit`.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub bits: usize,
    pub width: u8,
    pub middle: i32,
    pub unit: f32,
    /// Each code's byte, if the levels are not the codes themselves.
    table: Option<[u8; 16]>,
    /// From a column to its block.
    pub block_shift: u32,
}

impl Plan {
    /// `None` if the weight must first be decoded and rounded again.
    pub fn new<I: Isa>(layout: &Layout) -> Option<Self> {
        let (format, block_size) = (layout.format(), layout.block_cols());
        let plan = match (format.element, format.bits()) {
            (Element::Integer(integer), bits @ (1..=6 | 8)) => {
                Self::integers::<I>(bits, integer.middle as i32)
            }
            (Element::Float(float), _) if float.overflows => return None,
            (_, ..=4) => Self::listed::<I>(format)?,
            _ => return None,
        };
        let block_shift = match layout.grid_cols() {
            1 => usize::BITS - 1,
            _ if block_size.is_power_of_two() && block_size >= (4 * groups(plan.bits)).max(16) => {
                block_size.ilog2()
            }
            _ => return None,
        };
        Some(Self { block_shift, ..plan })
    }

    /// For unsigned codes in blocks of 32.
    pub fn integers<I: Isa>(bits: usize, middle: i32) -> Self {
        let width = match bits {
            ..=4 => NARROW,
            5..=7 => MEDIUM,
            _ => FULL,
        };
        let middle = if width == FULL && I::SIGNS_FULL_CODES { middle - 128 } else { middle };
        Self { bits, width, middle, unit: 1.0, table: None, block_shift: 5 }
    }

    /// Levels that are whole or halves stay exact. Others are rounded to 1/127 of the largest.
    fn listed<I: Isa>(format: Format) -> Option<Self> {
        let (levels, reach) = (encoding::listed_levels::<16>(format), format.element.reach());
        let is_exact = |unit: &f32| {
            reach / unit <= 127.0 && levels.iter().all(|level| (level / unit).fract() == 0.0)
        };
        let unit = [1.0, 0.5].into_iter().find(is_exact).unwrap_or(reach / 127.0);
        let plan = match format.bits() {
            4 => Self { bits: 4, ..Self::integers::<I>(8, 128) },
            bits if reach / unit < 8.0 => Self::integers::<I>(bits, 7),
            _ => return None,
        };
        let table = levels.map(|level| ((level / unit).round() as i32 + plan.middle) as u8);
        Some(Self { unit, table: Some(table), ..plan })
    }

    /// Runs `work` with the unpacker of these codes.
    #[inline(always)]
    pub fn dispatch<I: Isa>(&self, isa: I, work: impl WithUnpacker<I>) {
        match (self.bits, self.width) {
            (1, _) => work.with(Unpacker::<I, 1, NARROW>::new(isa, self)),
            (2, _) => work.with(Unpacker::<I, 2, NARROW>::new(isa, self)),
            (3, _) => work.with(Unpacker::<I, 3, NARROW>::new(isa, self)),
            (4, NARROW) => work.with(Unpacker::<I, 4, NARROW>::new(isa, self)),
            (4, _) => work.with(Unpacker::<I, 4, FULL>::new(isa, self)),
            (5, _) => work.with(Unpacker::<I, 5, MEDIUM>::new(isa, self)),
            (6, _) => work.with(Unpacker::<I, 6, MEDIUM>::new(isa, self)),
            _ => work.with(Unpacker::<I, 8, FULL>::new(isa, self)),
        }
    }
}

/// Turns stored zero points into offsets that are added after scaling, as offsets already are.
/// Says whether there are any.
#[inline(always)]
pub(super) fn to_offsets(format: Format, scales: &[f32], zero_points: &mut [f32]) -> bool {
    if format.zero_point == ZeroKind::ZeroPoint {
        let middle = format.implied_zero();
        for (zero_point, scale) in zero_points.iter_mut().zip(scales) {
            *zero_point = (middle - *zero_point) * scale;
        }
    }
    format.zero_point != ZeroKind::Implied
}

/// How many vectors of bytes one vector of words gives. Byte `b` of group `g` is the word's code
/// `b * groups + g`, which takes only a shift and a mask; the input is put in that order instead.
pub(super) const fn groups(bits: usize) -> usize {
    if bits.is_power_of_two() { 8 / bits } else { 1 }
}

pub(super) trait WithUnpacker<I: Isa> {
    fn with<const BITS: usize, const WIDTH: u8>(self, unpacker: Unpacker<I, BITS, WIDTH>);
}

#[derive(Clone, Copy)]
pub(super) struct Unpacker<I: Isa, const BITS: usize, const WIDTH: u8> {
    pub isa: I,
    table: Option<Words<I>>,
}

impl<I: Isa, const BITS: usize, const WIDTH: u8> Unpacker<I, BITS, WIDTH> {
    pub const GROUPS: usize = groups(BITS);
    /// The packed bytes that give one vector of words.
    pub const BYTES: usize = I::LANES * 4 * Self::GROUPS * BITS / 8;

    #[inline(always)]
    fn new(isa: I, plan: &Plan) -> Self {
        let table = plan.table.filter(|_| BITS < 4 || (BITS == 4 && WIDTH == FULL));
        Self { isa, table: table.map(|table| from_fn(|byte| table[byte % 16])) }
    }

    /// Reads a whole vector. Codes that straddle bytes get a byte each.
    #[inline(always)]
    pub fn load(self, bytes: &[u8]) -> Words<I> {
        let (simd, words) = (self.isa.simd(), load(bytes));
        if BITS.is_power_of_two() {
            return words;
        }
        // Each 16 bytes get the words that hold their 16 codes, and each 16 bits a pair of codes.
        let words = permute(simd, words, from_fn(|lane| (lane / 4 * BITS / 2 + lane % 4) as u32));
        let start = |pair: usize| pair / 8 * BITS % 2 * 16 + pair % 8 * 2 * BITS;
        let pairs =
            self.isa.shuffle_bytes(words, from_fn(|byte| (start(byte / 2) / 8 + byte % 2) as u8));
        // There is no shift by each half-word's own count, so a product lifts each pair to the top.
        let lifts: Words<I> = from_fn(|pair| 1u16 << (16 - 2 * BITS - start(pair) % 8));
        let lifted = cast(simd.mul_u16s(cast(pairs), cast(lifts)));
        let [even, odd] = [mask(BITS) * 0x1_0001, mask(BITS) * 0x100_0100];
        simd.or_u32s(
            simd.and_u32s(lowered(simd, lifted, 16 - 2 * BITS as u32), simd.splat_u32s(even)),
            simd.and_u32s(lowered(simd, lifted, 8 - BITS as u32), simd.splat_u32s(odd)),
        )
    }

    #[inline(always)]
    pub fn group(self, mut words: Words<I>, group: usize) -> Words<I> {
        let simd = self.isa.simd();
        if Self::GROUPS > 1 {
            let lowered = lowered(simd, words, (group * BITS) as u32);
            words = simd.and_u32s(lowered, simd.splat_u32s(mask(BITS) * 0x0101_0101));
        }
        match self.table {
            Some(table) => self.isa.shuffle_bytes(table, words),
            None if BITS == 8 && I::SIGNS_FULL_CODES => {
                simd.xor_u32s(words, simd.splat_u32s(0x8080_8080))
            }
            None => words,
        }
    }
}
