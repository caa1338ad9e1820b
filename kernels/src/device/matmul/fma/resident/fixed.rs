//! The input in fixed point, which narrow integers can meet with few instructions.
//!
//! Each run of the input is counted in a power of two, its *grain*, in which its largest value has
//! 22 bits. The sum of a run's counts times its codes is exact.
//!
//! Counts that meet a word's codes with a shift and a multiply-add each, and no mask.
//!
//! A shifted word is a code, plus 2^bits times the word as it is shifted for the next code. So
//! each count is held less 2^bits times the count before it, and the higher codes cancel:
//!
//! ```text
//! sum of code[i] * count[i] = sum of (word >> i * bits) * (count[i] - (count[i - 1] << bits))
//! ```
//!
//! The terms wrap around, and their sum is still exact.

use cubecl::{ir::PciVendor, prelude::*};

use crate::{
    device::{
        io::registers::{Codes, Quad},
        launch::teams::{team_max, team_sum, widest_team},
        matmul::weight::{Arrived, RunShape},
    },
    format::{
        Format, encoding,
        exact::{self, ROUNDER},
    },
};

/// It has as many words as a code has bits.
const RUN: RunShape = RunShape { cols: 32, segments: 1 };
/// With more, a run's sum could pass an `i32`.
const PRECISION: u32 = 22;
const NAN: u32 = f32::NAN.to_bits();

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Fixed {
    /// Those of a code.
    bits: usize,
    /// The neighbouring units that share a run's counting.
    team: usize,
}

impl Fixed {
    pub fn new(client: &Client, format: Format, run: RunShape) -> Option<Self> {
        let (card, bits) = (client.properties().identity.physical.as_ref(), format.bits());
        // Other vendors' cards multiply 32-bit integers at a quarter of their float rate. A software
        // device has no card.
        let is_fast = card.is_none_or(|card| card.vendor == Some(PciVendor::Nvidia));
        let suits = format.integer().is_some() && matches!(bits, 1 | 2 | 4) && run == RUN;
        (is_fast && suits).then(|| Self { bits, team: bits.min(widest_team(client)) })
    }

    /// The quads of the input that a unit counts. They meet whole words of codes.
    pub fn share_quads(self) -> usize {
        RUN.cols / 4 / self.team
    }
}

/// A unit's share of a run.
#[derive(CubeType)]
pub(super) struct Counts {
    own: Sequence<u32>,
    grain: u32,
    /// The sum of all counts.
    total: u32,
    #[cube(comptime)]
    fixed: Fixed,
}

#[cube]
pub(super) fn count(quads: &Sequence<Quad>, #[comptime] fixed: Fixed) -> Counts {
    // This floor keeps the grain a normal float.
    let mut largest = comptime![PRECISION << 23].runtime();
    #[unroll]
    for i in 0..comptime![4 * quads.len()] {
        largest = largest.max(exact::magnitude(quads[comptime![i / 4]].extract(comptime![i % 4])));
    }
    let highest = team_max::<u32>(largest, fixed.team) >> 23;
    let exponent = highest - comptime![PRECISION - 1];
    let inverse = f32::from_bits((254 - exponent) << 23);
    let mut own = Sequence::<u32>::new();
    let mut total = 0u32;
    #[unroll]
    for i in 0..comptime![4 * quads.len()] {
        let rounded = fma(quads[comptime![i / 4]].extract(comptime![i % 4]), inverse, ROUNDER);
        own.push(rounded.to_bits() - comptime![ROUNDER.to_bits()]);
        total += own[i];
    }
    let grain = select(highest == 255, NAN, exponent << 23);
    Counts { own, grain, total: team_sum::<u32>(total, fixed.team), fixed }
}

#[cube]
impl Counts {
    /// What is held in place of the share's quad at `index`.
    pub fn quad(&self, #[comptime] index: usize) -> Codes {
        let bits = comptime![self.fixed.bits];
        let mut quad = Codes::new(0u32);
        #[unroll]
        for side in 0..4usize {
            let at = comptime![4 * index + side];
            let mut difference = self.own[at];
            if comptime![!(at * bits).is_multiple_of(32)] {
                difference -= self.own[comptime![at - 1]] << comptime![bits as u32];
            }
            quad.insert(side, difference);
        }
        quad
    }

    pub fn summary_quad(&self) -> Codes {
        let mut quad = Codes::new(self.grain);
        quad.insert(1usize, self.total);
        quad
    }
}

/// Adds the product of a run's `quads` with the run of each of `rows`.
#[cube]
pub(super) fn multiply(
    quads: &Sequence<Codes>,
    runs: &Arrived,
    sums: &mut Array<f32>,
    #[comptime] rows: usize,
    #[comptime] format: Format,
    #[comptime] fixed: Fixed,
) {
    let products = dot_products(quads, &runs.codes, rows, fixed.bits);
    let summary = quads[comptime![RUN.cols / 4]];
    let (grain_bits, total_bits) = (summary.extract(0usize), summary.extract(1usize));
    let (grain, total) = (f32::from_bits(grain_bits), i32::reinterpret(total_bits));
    #[unroll]
    for row in 0..rows {
        let step = runs.steps[row];
        let sum = products[row] - total * i32::cast_from(encoding::zero(step.zero_point, format));
        sums[row] = fma(f32::cast_from(sum) * grain, step.scale, sums[row]);
        if comptime![format.has_offset()] {
            sums[row] = fma(f32::cast_from(total) * grain, step.zero_point, sums[row]);
        }
    }
}

/// Each row's sum of codes times counts.
#[cube]
fn dot_products(
    quads: &Sequence<Codes>,
    codes: &Array<u32>,
    #[comptime] rows: usize,
    #[comptime] bits: usize,
) -> Sequence<i32> {
    let mut sums = Array::<u32>::new(rows);
    // A count at a time, so that few are in registers.
    #[unroll]
    for i in 0..comptime![RUN.cols * rows] {
        let (col, row) = (comptime![i / rows], comptime![i % rows]);
        let word = codes[comptime![row * bits + col * bits / 32]];
        let difference = quads[comptime![col / 4]].extract(comptime![col % 4]);
        let term = (word >> comptime![(col * bits % 32) as u32]) * difference;
        sums[row] = if comptime![col == 0] { term } else { sums[row] + term };
    }
    let mut products = Sequence::<i32>::new();
    #[unroll]
    for row in 0..rows {
        products.push(i32::reinterpret(sums[row]));
    }
    products
}
