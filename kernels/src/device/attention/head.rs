//! A head's values in the registers of a team.

use cubecl::prelude::*;

use crate::device::{
    io::{
        floats::narrowed,
        registers::{Vec4, zeroed},
    },
    launch::teams::widest_team,
};

/// The neighbouring values that a lane holds.
pub(super) const CHUNK: usize = 8;

/// Chunk `c` of a lane starts at value `(c * lanes + lane) * CHUNK` of the head.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct HeadShape {
    pub lanes: usize,
    pub chunks: usize,
}

impl HeadShape {
    pub fn new(client: &Client, head_size: usize) -> Self {
        let lanes = widest_team(client).min(1 << (head_size / CHUNK).trailing_zeros());
        Self { lanes, chunks: head_size / CHUNK / lanes }
    }

    /// How many values a lane holds.
    pub fn held(self) -> usize {
        CHUNK * self.chunks
    }

    pub fn size(self) -> usize {
        self.lanes * self.held()
    }

    pub fn vec4s(self) -> usize {
        self.size() / 4
    }
}

/// Where this lane's vec4 number `index` is in the head.
#[cube]
pub(super) fn lane_vec4(#[comptime] index: usize, #[comptime] shape: HeadShape) -> usize {
    2 * (UNIT_POS_X as usize % shape.lanes) + comptime![index / 2 * 2 * shape.lanes + index % 2]
}

#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(super) struct Head {
    pub values: Array<f32>,
    #[cube(comptime)]
    pub shape: HeadShape,
}

#[cube]
impl Head {
    pub fn zeroed(#[comptime] shape: HeadShape) -> Head {
        let values = zeroed(comptime![shape.held()]);
        Head { values, shape }
    }

    /// The head that starts at vec4 `start`.
    pub fn load(vec4s: &[Vec4], start: usize, #[comptime] shape: HeadShape) -> Head {
        let mut head = Head::zeroed(shape);
        #[unroll]
        for i in 0..comptime![2 * shape.chunks] {
            head.set_vec4(i, vec4s[start + lane_vec4(i, shape)]);
        }
        head
    }

    pub fn store<F: Float>(&self, vec4s: &mut [Vector<F, Const<4>>], start: usize) {
        #[unroll]
        for i in 0..comptime![2 * self.shape.chunks] {
            vec4s[start + lane_vec4(i, self.shape)] = narrowed::<F, Const<4>>(self.vec4(i));
        }
    }

    pub fn vec4(&self, #[comptime] index: usize) -> Vec4 {
        let mut vec4 = Vec4::empty();
        #[unroll]
        for i in 0..4usize {
            vec4.insert(i, self.values[comptime![4 * index + i]]);
        }
        vec4
    }

    pub fn set_vec4(&mut self, #[comptime] index: usize, vec4: Vec4) {
        #[unroll]
        for i in 0..4usize {
            self.values[comptime![4 * index + i]] = vec4.extract(i);
        }
    }

    pub fn multiply(&mut self, factor: f32) {
        #[unroll]
        for i in 0..comptime![self.shape.held()] {
            self.values[i] *= factor;
        }
    }

    /// Sets these bits in every value. Those of NaN make it NaN.
    pub fn set_bits(&mut self, bits: u32) {
        #[unroll]
        for i in 0..comptime![self.shape.held()] {
            self.values[i] = f32::reinterpret(u32::reinterpret(self.values[i]) | bits);
        }
    }

    pub fn add_scaled(&mut self, other: &Head, factor: f32) {
        #[unroll]
        for i in 0..comptime![self.shape.held()] {
            self.values[i] = fma(other.values[i], factor, self.values[i]);
        }
    }

    /// Multiplies each group of `size` values by the orthonormal Hadamard matrix.
    pub fn hadamard(&mut self, #[comptime] size: usize) {
        let lanes = comptime![self.shape.lanes];
        #[unroll]
        for level in 0..comptime![size.ilog2() as usize] {
            let gap = comptime![1usize << level];
            if comptime![(CHUNK..CHUNK * lanes).contains(&gap)] {
                let other = comptime![(gap / CHUNK) as u32];
                let sign = select(UNIT_POS_X & other == 0, 1.0f32, -1.0f32);
                #[unroll]
                for i in 0..comptime![self.shape.held()] {
                    let value = self.values[i];
                    self.values[i] = fma(value, sign, plane_shuffle_xor(value, other));
                }
            } else {
                let held_gap = comptime![if gap < CHUNK { gap } else { gap / lanes }];
                #[unroll]
                for pair in 0..comptime![self.shape.held() / 2] {
                    let low = comptime![pair / held_gap * 2 * held_gap + pair % held_gap];
                    let (a, b) = (self.values[low], self.values[comptime![low + held_gap]]);
                    self.values[low] = a + b;
                    self.values[comptime![low + held_gap]] = a - b;
                }
            }
        }
        if comptime![size > 1] {
            self.multiply(f32::new(comptime![(size as f32).sqrt().recip()]));
        }
    }
}

/// A cached head whose scales are not yet applied. It is cheaper to scale a dot product or a
/// softmax weight.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(super) struct Levels {
    pub unscaled: Head,
    pub scales: Sequence<f32>,
}

#[cube]
impl Levels {
    /// This lane's share of the dot product.
    pub fn partial_dot(&self, query: &Head) -> f32 {
        let mut total = 0.0f32;
        #[unroll]
        for chunk in 0..comptime![query.shape.chunks] {
            let first = comptime![chunk * CHUNK];
            let mut sum = self.unscaled.values[first] * query.values[first];
            #[unroll]
            for i in comptime![first + 1]..comptime![first + CHUNK] {
                sum = fma(self.unscaled.values[i], query.values[i], sum);
            }
            sum *= self.scales[chunk];
            total = if comptime![chunk == 0] { sum } else { total + sum };
        }
        total
    }

    pub fn add_to(&self, sums: &mut Head, weight: f32) {
        #[unroll]
        for i in 0..comptime![sums.shape.held()] {
            let factor = weight * self.scales[comptime![i / CHUNK]];
            sums.values[i] = fma(self.unscaled.values[i], factor, sums.values[i]);
        }
    }
}
