//! The input in fixed point, which narrow integers can meet with few instructions.
//!
//! Each run of the input is counted in a power of two, its *grain*, in which its largest value has
//! 22 bits. The sum of a run's counts times its codes is exact.

mod differences;

use cubecl::{ir::PciVendor, prelude::*};

use crate::{
    device::{
        io::words::{Codes, Quad},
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

/// What all of a run's counts share.
#[derive(CubeType)]
struct Summary {
    grain: u32,
    /// Their sum.
    total: u32,
}

/// A unit's share of a run.
#[derive(CubeType)]
pub(super) struct Counts {
    own: Sequence<u32>,
    summary: Summary,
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
    Counts { own, summary: Summary { grain, total: team_sum::<u32>(total, fixed.team) }, fixed }
}

#[cube]
impl Counts {
    /// What is held in place of the share's quad at `index`.
    pub fn quad(&self, #[comptime] index: usize) -> Codes {
        differences::quad(self, index)
    }

    pub fn summary_quad(&self) -> Codes {
        differences::summary_quad(&self.summary)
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
    let products = differences::products(quads, &runs.codes, rows, fixed.bits);
    let summary = differences::summary(quads);
    let (grain, total) = (f32::from_bits(summary.grain), i32::reinterpret(summary.total));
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
