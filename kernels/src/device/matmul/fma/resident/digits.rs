//! The input in fixed point, for narrow integers on devices that multiply four bytes at once.
//!
//! Each run of the input is counted in a power of two, its *grain*, in which its largest value has
//! 22 bits. A count is three signed bytes, its digits. One mask takes four fields from a word, and
//! the four counts that meet those still fill a quad:
//!
//! ```text
//! | low digits | middle digits | high digits | the run's grain, or in odd quads its sum of counts |
//! ```

use cubecl::prelude::*;

use crate::{
    bits::mask,
    device::{
        matmul::weight::{Arrived, RunShape},
        operand::is_spirv,
        spread::{team_max, team_sum, widest_team},
        words::{Fields, Quad},
    },
    element,
    exact::{self, ROUNDER},
    format::Format,
};

/// It has as many words as a field has bits.
const RUN: RunShape = RunShape { cols: 32, segments: 1 };
const DIGITS: usize = 3;
/// With more, a run's sum could pass an `i32`.
const PRECISION: u32 = 22;
/// Added to a count, this leaves its digits in its bytes, the lower two raised by 128.
const RAISE: u32 = 0x8080;
const NAN: u32 = f32::NAN.to_bits();

/// CubeCL emulates `dp4a` in WGSL. In SPIR-V it is sure to be fast only beside matrix units.
pub(super) fn suit(client: &Client, format: Format, run: RunShape) -> bool {
    is_spirv(client)
        && !client.features().matmul.cmma.is_empty()
        && format.integer().is_some()
        && matches!(format.bits(), 1 | 2 | 4)
        && widest_team(client) >= format.bits()
        && run == RUN
}

/// The quads of the input that meet one word of fields, which is also the fields of a byte.
pub(super) fn quads_for_a_word(bits: usize) -> usize {
    8 / bits
}

/// The counts that meet a word of fields.
#[derive(CubeType)]
pub(super) struct Counts {
    own: Sequence<u32>,
    /// These two are the whole run's.
    grain: u32,
    total: u32,
    #[cube(comptime)]
    bits: usize,
}

/// Neighbouring units have the rest of the run.
#[cube]
pub(super) fn of_word(quads: &Sequence<Quad>, #[comptime] bits: usize) -> Counts {
    // This floor keeps the grain a normal float.
    let mut largest = comptime![PRECISION << 23].runtime();
    #[unroll]
    for i in 0..comptime![32 / bits] {
        largest = largest.max(exact::magnitude(quads[comptime![i / 4]].extract(comptime![i % 4])));
    }
    let highest = team_max::<u32>(largest, bits) >> 23;
    let exponent = highest - comptime![PRECISION - 1];
    let inverse = f32::from_bits((254 - exponent) << 23);
    let mut own = Sequence::<u32>::new();
    let mut total = 0u32;
    #[unroll]
    for i in 0..comptime![32 / bits] {
        let rounded = fma(quads[comptime![i / 4]].extract(comptime![i % 4]), inverse, ROUNDER);
        own.push(rounded.to_bits() - comptime![ROUNDER.to_bits()]);
        total += own[i];
    }
    let grain = select(highest == 255, NAN, exponent << 23);
    Counts { own, grain, total: team_sum::<u32>(total, bits), bits }
}

#[cube]
impl Counts {
    /// The quad for the fields at `place` in each byte.
    pub fn quad(&self, #[comptime] place: usize) -> Fields {
        let mut quad =
            Fields::new(if comptime![place.is_multiple_of(2)] { self.grain } else { self.total });
        #[unroll]
        for digit in 0..DIGITS {
            let mut word = comptime![(RAISE >> (8 * digit) & 0xff) * 0x0101_0101].runtime();
            #[unroll]
            for byte in 0..4usize {
                let raised =
                    self.own[comptime![byte * quads_for_a_word(self.bits) + place]] + RAISE;
                word ^=
                    ((raised >> comptime![8 * digit as u32]) & 0xff) << comptime![8 * byte as u32];
            }
            quad.insert(digit, word);
        }
        quad
    }
}

/// Adds the product of a run's `quads` with the run of each of `rows`.
#[cube]
pub(super) fn multiply(
    quads: &Sequence<Fields>,
    runs: &Arrived,
    sums: &mut Array<f32>,
    #[comptime] rows: usize,
    #[comptime] format: Format,
) {
    let (bits, places) = (comptime![format.bits()], comptime![quads_for_a_word(format.bits())]);
    let mut dots = Array::<i32>::new(comptime![rows * DIGITS]);
    // A quad at a time, so that few are in registers.
    #[unroll]
    for i in 0..comptime![RUN.cols / 4 * rows * DIGITS] {
        let (quad, at) = (comptime![i / (rows * DIGITS)], comptime![i % (rows * DIGITS)]);
        let word = runs.codes[comptime![at / DIGITS * bits + quad / places]];
        let lowered = word >> comptime![(quad % places * bits) as u32];
        let fields = i32::reinterpret(lowered & comptime![mask(bits) * 0x0101_0101]);
        let digits = i32::reinterpret(quads[quad].extract(comptime![at % DIGITS]));
        dots[at] =
            dp4a(fields, digits, if comptime![quad == 0] { 0i32.runtime() } else { dots[at] });
    }
    let grain = f32::from_bits(quads[0].extract(DIGITS));
    let total = i32::reinterpret(quads[1].extract(DIGITS));
    #[unroll]
    for row in 0..rows {
        let step = runs.steps[row];
        let mut sum = -total * i32::cast_from(element::zero(step.origin, format));
        #[unroll]
        for digit in 0..DIGITS {
            sum += dots[comptime![row * DIGITS + digit]] * comptime![1i32 << (8 * digit)];
        }
        sums[row] = fma(f32::cast_from(sum) * grain, step.scale, sums[row]);
        if comptime![format.has_offset()] {
            sums[row] = fma(f32::cast_from(total) * grain, step.origin, sums[row]);
        }
    }
}
