//! Turning a weight's packed codes into bytes, in registers.

use std::hint::black_box;

use bytemuck::cast;
use pulp::Simd;

use super::isa::{Isa, Words};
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
    is_full: bool,
    pub middle: i32,
    /// How far `middle` is above the format's own. The offsets make up for it.
    lift: i32,
    pub unit: f32,
    /// Each code's byte, if the levels are not the codes themselves.
    table: Option<[u8; 16]>,
    /// From a column to its block.
    pub block_shift: u32,
    /// In how many parts a block of the input is summed: two for weight blocks of 16, and where a whole
    /// block would not fit in a short sum.
    pub parts: usize,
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
        Some(Self { block_shift, parts: if block_shift == 4 { 2 } else { plan.parts }, ..plan })
    }

    /// For unsigned codes in blocks of 32.
    pub fn integers<I: Isa>(bits: usize, middle: i32) -> Self {
        let is_full = bits == 8;
        // In short sums, such codes' products fit only about their centre.
        let lift =
            if matches!(bits, 5 | 6) && I::HAS_SHORT_SUMS { (1 << (bits - 1)) - middle } else { 0 };
        let middle = if is_full && I::SIGNS_FULL_CODES { middle - 128 } else { middle + lift };
        let parts = if bits == 6 && I::HAS_SHORT_SUMS { 2 } else { 1 };
        Self { bits, is_full, middle, lift, unit: 1.0, table: None, block_shift: 5, parts }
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
        match (self.bits, self.is_full) {
            (1, _) => work.with(Unpacker::<I, 1, false>::new(isa, self)),
            (2, _) => work.with(Unpacker::<I, 2, false>::new(isa, self)),
            (3, _) => work.with(Unpacker::<I, 3, false>::new(isa, self)),
            (4, false) => work.with(Unpacker::<I, 4, false>::new(isa, self)),
            (4, true) => work.with(Unpacker::<I, 4, true>::new(isa, self)),
            (5, _) => work.with(Unpacker::<I, 5, false>::new(isa, self)),
            (6, _) => work.with(Unpacker::<I, 6, false>::new(isa, self)),
            _ => work.with(Unpacker::<I, 8, true>::new(isa, self)),
        }
    }

    /// Turns stored zero points into offsets that are added after scaling, as offsets already are.
    /// Says whether there are any.
    #[inline(always)]
    pub fn to_offsets(self, format: Format, scales: &[f32], zero_points: &mut [f32]) -> bool {
        let pairs = zero_points.iter_mut().zip(scales);
        if format.zero_point == ZeroKind::ZeroPoint {
            let middle = format.implied_zero();
            pairs.for_each(|(zero_point, scale)| *zero_point = (middle - *zero_point) * scale);
        } else if self.lift != 0 {
            pairs.for_each(|(offset, scale)| *offset += self.lift as f32 * scale);
        }
        format.zero_point != ZeroKind::Implied
    }
}

/// How many vectors of bytes one vector of words gives. Byte `b` of group `g` is the word's code
/// `b * groups + g`, which takes only a shift and a mask; the input is put in that order instead.
pub(super) const fn groups(bits: usize) -> usize {
    if bits.is_power_of_two() { 8 / bits } else { 1 }
}

pub(super) trait WithUnpacker<I: Isa> {
    fn with<const BITS: usize, const FULL: bool>(self, unpacker: Unpacker<I, BITS, FULL>);
}

#[derive(Clone, Copy)]
pub(super) struct Unpacker<I: Isa, const BITS: usize, const FULL: bool> {
    pub isa: I,
    table: Option<Words<I>>,
    /// There is no shift by each half-word's own count, so a product lifts each pair of codes to the top.
    lifts: Words<I>,
}

impl<I: Isa, const BITS: usize, const FULL: bool> Unpacker<I, BITS, FULL> {
    pub const GROUPS: usize = groups(BITS);
    /// The columns of one vector of words.
    pub const COLS: usize = I::LANES * 4 * Self::GROUPS;
    /// The packed bytes that give it.
    pub const BYTES: usize = Self::COLS * BITS / 8;

    #[inline(always)]
    fn new(isa: I, plan: &Plan) -> Self {
        let lift = |pair| 1u16 << (16 - 2 * BITS).saturating_sub(Self::start(pair) % 8);
        // For WebAssembly, the compiler turns a product with known powers of two into scalar shifts.
        let lifts = black_box(from_fn(lift));
        Self { isa, table: plan.table.map(|table| from_fn(|byte| table[byte % 16])), lifts }
    }

    /// The first bit of a pair of codes, within its 16 bytes.
    #[inline(always)]
    fn start(pair: usize) -> usize {
        pair / 8 * BITS % 2 * 16 + pair % 8 * 2 * BITS
    }

    /// Reads a whole vector. Codes that straddle bytes get a byte each.
    #[inline(always)]
    pub fn load(self, bytes: &[u8]) -> Words<I> {
        let (simd, words) = (self.isa.simd(), load(bytes));
        if BITS.is_power_of_two() {
            return words;
        }
        // Each 16 bytes get the words that hold their 16 codes, and each 16 bits a pair of codes.
        let places = from_fn(|lane| (lane / 4 * BITS / 2 + lane % 4) as u32);
        let words = if I::LANES > 4 { permute(simd, words, places) } else { words };
        let pairs = self
            .isa
            .shuffle_bytes(words, from_fn(|byte| (Self::start(byte / 2) / 8 + byte % 2) as u8));
        let lifted = cast(simd.mul_u16s(cast(pairs), cast(self.lifts)));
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
        // The constant keeps the test for a table out of the loops of the other widths.
        match self.table.filter(|_| BITS < 4 || (BITS == 4 && FULL)) {
            Some(table) => self.isa.shuffle_bytes(table, words),
            None if BITS == 8 && I::SIGNS_FULL_CODES => {
                simd.xor_u32s(words, simd.splat_u32s(0x8080_8080))
            }
            None => words,
        }
    }
}
