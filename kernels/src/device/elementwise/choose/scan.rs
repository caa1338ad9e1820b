//! The statistics that a unit keeps of the values that it loads.

use cubecl::prelude::*;

use crate::{
    device::{io::floats::Chunk, launch::teams::team_max},
    format::{
        Format, SUPER_BLOCK,
        exact::{self, INFINITY},
    },
    rules::{
        mean,
        min_max::{self, Extent},
    },
};

#[derive(CubeType)]
pub(crate) struct Extremes {
    below: f32,
    above: f32,
    /// The highest [`min_max::lead`] so far. `leader` is `2 * column + sign bit` of the first value
    /// that has it.
    lead: f32,
    leader: u32,
}

#[cube]
impl Extremes {
    pub fn new(#[comptime] format: Format) -> Extremes {
        let floor = f32::new(comptime![format.extent_floor()]);
        Extremes { below: floor, above: floor, lead: floor, leader: 0u32 }
    }

    /// A unit must include its chunks in the order of their columns.
    pub fn include(&mut self, chunks: &Sequence<Chunk>, #[comptime] format: Format) {
        let floor = comptime![format.extent_floor()];
        #[unroll]
        for index in 0..chunks.len() {
            let chunk = &chunks[index];
            let vec4s = chunk.vec4s.len();
            #[unroll]
            for i in 0..comptime![4 * vec4s] {
                let value = chunk.vec4s[comptime![i / 4]].extract(comptime![i % 4]);
                let col = chunk.place.col + i;
                let mut counts = exact::magnitude(value) <= INFINITY;
                if comptime![format.has_offset()] {
                    counts = counts && col < chunk.place.end;
                    self.below = self.below.max(select(counts, -value, floor));
                    self.above = self.above.max(select(counts, value, floor));
                } else {
                    let number = select(counts, value, 0.0f32);
                    self.below = self.below.max(-number);
                    self.above = self.above.max(number);
                }
                if comptime![format.needs_sign()] {
                    let lead = min_max::lead(value, format);
                    let leads = counts && lead > self.lead;
                    let candidate = 2 * (col % SUPER_BLOCK) as u32 + (value.to_bits() >> 31);
                    self.lead = select(leads, lead, self.lead);
                    self.leader = select(leads, candidate, self.leader);
                }
            }
        }
    }

    /// The extent of all that a team's lanes saw. Only the parts that the format needs are reduced.
    pub fn of_team(&self, #[comptime] lanes: usize, #[comptime] format: Format) -> Extent {
        let mut below = 0.0f32;
        let mut above = self.above;
        if comptime![format.needs_both_ends()] {
            below = team_max::<f32>(self.below, lanes);
        } else {
            above = above.max(self.below);
        }
        let mut sign = 0u32;
        if comptime![format.needs_sign()] {
            let is_highest = self.lead == team_max::<f32>(self.lead, lanes);
            let rank = select(is_highest, self.leader, comptime![2 * SUPER_BLOCK as u32]) as f32;
            sign = (-team_max::<f32>(-rank, lanes) as u32) << 31;
        }
        Extent { below, above: team_max::<f32>(above, lanes), sign }
    }

    /// The largest [`mean::size`] that a team saw.
    pub fn peak(&self, #[comptime] lanes: usize) -> u32 {
        mean::size(team_max::<f32>(self.above.max(self.below), lanes))
    }
}

/// A 64-bit sum of magnitudes, in [`mean::units`], and how many were added.
#[derive(CubeType)]
pub(super) struct Tally {
    pub high: u32,
    pub low: u32,
    pub count: u32,
}

#[cube]
impl Tally {
    pub fn new() -> Tally {
        Tally { high: 0u32, low: 0u32, count: 0u32 }
    }

    fn add(&mut self, high: u32, low: u32, count: u32) {
        self.low += low;
        self.high += high + select(self.low < low, 1u32, 0u32);
        self.count += count;
    }

    /// Adds the magnitudes whose bits are at least `least`. The chunks must hold under 256 values,
    /// or their sum could overflow.
    pub fn include(&mut self, chunks: &Sequence<Chunk>, peak: u32, least: u32) {
        let mut sum = 0u32;
        let mut count = 0u32;
        #[unroll]
        for index in 0..chunks.len() {
            let chunk = &chunks[index];
            let vec4s = chunk.vec4s.len();
            #[unroll]
            for i in 0..comptime![4 * vec4s] {
                let size = mean::size(chunk.vec4s[comptime![i / 4]].extract(comptime![i % 4]));
                let counts = size >= least && chunk.place.col + i < chunk.place.end;
                sum += select(counts, mean::units(size, peak), 0u32);
                count += select(counts, 1u32, 0u32);
            }
        }
        self.add(0u32, sum, count);
    }

    /// Gives each of a team's lanes the tally of all.
    pub fn join_team(&mut self, #[comptime] lanes: usize) {
        #[unroll]
        for level in 0..comptime![lanes.ilog2()] {
            let other = comptime![1u32 << level];
            let (high, low) =
                (plane_shuffle_xor(self.high, other), plane_shuffle_xor(self.low, other));
            let count = plane_shuffle_xor(self.count, other);
            self.add(high, low, count);
        }
    }

    pub fn mean(&self, peak: u32) -> f32 {
        mean::mean(self.high, self.low, self.count as f32, peak)
    }
}
