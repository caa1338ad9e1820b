//! Online softmax: a weighted sum that is built up a few terms at a time, in any order.

use cubecl::prelude::*;

use super::{
    head::{Head, HeadShape, Levels},
    plan::Tile,
};
use crate::device::io::registers::Vec4;

/// The score of a masked key. WGSL has no infinite constants.
pub(super) const UNSEEN: f32 = -1e30;

/// One query's running sum of values, weighted by `exp(score - highest)`.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(super) struct Mix {
    pub values: Head,
    /// The highest score so far, and the sum of the weights.
    state: Array<f32>,
}

#[cube]
impl Mix {
    pub fn new(#[comptime] shape: HeadShape) -> Mix {
        let mut state = Array::<f32>::new(2usize);
        state[0usize] = UNSEEN;
        state[1usize] = 0.0f32;
        Mix { values: Head::zeroed(shape), state }
    }

    /// Raises the highest score to at least `score`, and rescales the sums to match.
    pub fn raise(&mut self, score: f32) {
        let highest = self.state[0usize].max(score);
        let factor = (self.state[0usize] - highest).exp();
        self.values.multiply(factor);
        self.state[0usize] = highest;
        self.state[1usize] *= factor;
    }

    /// The weight of a score that is at most the highest.
    pub fn weight(&self, score: f32) -> f32 {
        select(score == UNSEEN, 0.0f32, (score - self.state[0usize]).exp())
    }

    pub fn add(&mut self, value: &Levels, weight: f32) {
        value.add_to(&mut self.values, weight);
        self.state[1usize] += weight;
    }

    /// Adds what [`Mix::store_partial`] wrote.
    pub fn add_partial(&mut self, partials: &[Vec4], index: usize, exists: bool) {
        let shape = comptime![self.values.shape];
        let start = index * comptime![shape.vec4s() + 1];
        let (values, state) = (Head::load(partials, start + 1, shape), partials[start]);
        let score = select(exists, state.extract(0usize), UNSEEN);
        self.raise(score);
        let weight = self.weight(score);
        self.values.add_scaled(&values, weight);
        self.state[1usize] = fma(state.extract(1usize), weight, self.state[1usize]);
    }

    pub fn store_partial<F: Float>(&self, partials: &mut [Vector<F, Const<4>>], index: usize) {
        let start = index * comptime![self.values.shape.vec4s() + 1];
        let mut state = Vec4::new(self.state[1usize]);
        state.insert(0usize, self.state[0usize]);
        partials[start] = Vector::cast_from(state);
        self.values.store::<F>(partials, start + 1);
    }

    /// Divides by the weights, and undoes the values' rotation. With no terms it gives zeros.
    pub fn finish(&mut self, #[comptime] value_hadamard_size: usize) {
        let total = self.state[1usize];
        self.values.multiply(select(total == 0.0f32, 0.0f32, 1.0f32 / total));
        self.values.hadamard(value_hadamard_size);
    }
}

/// Adds up the mixes of all of a cube's teams. Team `q` gets the sum for query `q`, if there is
/// one.
#[cube]
pub(super) fn merge_teams(mixes: &mut Sequence<Mix>, #[comptime] tile: Tile) -> Mix {
    let (planes, vec4s) = (comptime![tile.planes()], comptime![tile.head.vec4s()]);
    let levels = comptime![(tile.plane / tile.head.lanes).ilog2()];
    let (unit, lanes) = (UNIT_POS_X as usize, comptime![tile.head.lanes as u32]);
    let (plane, leads) = (unit / tile.plane, unit % tile.plane < comptime![tile.head.lanes]);
    let mut scores = Shared::<[f32]>::new_slice(comptime![tile.queries * planes]);
    let mut totals = Shared::<[f32]>::new_slice(comptime![tile.queries * planes]);
    let mut sums = Shared::<[Vec4]>::new_slice(comptime![tile.queries * planes * vec4s]);
    #[unroll]
    for query in 0..tile.queries {
        let mut highest = mixes.index(query).state[0usize];
        #[unroll]
        for level in 0..levels {
            highest = highest.max(plane_shuffle_xor(highest, comptime![lanes << level]));
        }
        scores[query * planes + plane] = highest;
    }
    sync_cube();
    let (team, mut merged) = (unit / comptime![tile.head.lanes], Mix::new(comptime![tile.head]));
    #[unroll]
    for query in 0..tile.queries {
        let mut highest = scores[comptime![query * planes]];
        #[unroll]
        for other in 1..planes {
            highest = highest.max(scores[comptime![query * planes + other]]);
        }
        merged.state[0usize] = select(team == query, highest, merged.state[0usize]);
        let mix = mixes.index_mut(query);
        mix.raise(highest);
        #[unroll]
        for level in 0..levels {
            let other = comptime![lanes << level];
            mix.state[1usize] += plane_shuffle_xor(mix.state[1usize], other);
            #[unroll]
            for i in 0..comptime![tile.head.held()] {
                mix.values.values[i] += plane_shuffle_xor(mix.values.values[i], other);
            }
        }
        if leads {
            totals[query * planes + plane] = mix.state[1usize];
            mix.values.store::<f32>(&mut sums, (query * planes + plane) * vec4s);
        }
    }
    sync_cube();
    if team < tile.queries {
        #[unroll]
        for other in 0..planes {
            let at = team * planes + other;
            merged.values.add_scaled(&Head::load(&sums, at * vec4s, comptime![tile.head]), 1.0f32);
            merged.state[1usize] += totals[at];
        }
    }
    merged
}
