//! Keeping scaled weights within the range of f16.
//!
//! Each row's scales are multiplied by a power of two, its *gain*, which is taken out of its sums
//! at the end. When a scale outgrows the gain, the gain falls, and the sums so far with it.

use cubecl::prelude::*;

use super::{kernel::Kernel, pairs::Pair};
use crate::{
    device::{
        io::{floats::power_over, registers::Sums},
        launch::teams::team_max,
        matmul::weight::Arrived,
    },
    format::qparams::QParams,
};

/// A weight that this leaves subnormal is too small to show in an f16 result.
const FIRST_GAIN: f32 = (1u64 << 40) as f32;
/// A new gain leaves scales room to double this often, so that it seldom changes again.
const HEADROOM: i32 = 4;

#[derive(CubeType)]
pub(super) struct Gains {
    rows: Array<f32>,
    #[cube(comptime)]
    kernel: Kernel,
}

#[cube]
impl Gains {
    pub fn new(#[comptime] kernel: Kernel) -> Gains {
        let mut rows = Array::<f32>::new(comptime![kernel.gained_rows().max(1)]);
        #[unroll]
        for row in 0..comptime![kernel.gained_rows()] {
            rows[row] = FIRST_GAIN;
        }
        Gains { rows, kernel }
    }

    /// Lowers the gains as far as a step's runs need.
    pub fn admit(&mut self, step: &Sequence<Arrived>, sums: &mut Sums<f32>) {
        let kernel = comptime![self.kernel];
        let (ceiling, segments) =
            (comptime![kernel.scale_ceiling()], comptime![kernel.run.segments]);
        if comptime![kernel.gained_rows() > 0] {
            let mut largest = Sequence::<f32>::new();
            let mut overflows = false;
            #[unroll]
            for row in 0..comptime![kernel.gained_rows()] {
                let mut size = 0.0f32;
                #[unroll]
                for i in 0..comptime![kernel.tile.depth * segments] {
                    let runs = step.index(comptime![i / segments]);
                    size =
                        size.max(runs.steps[comptime![row * segments + i % segments]].scale.abs());
                }
                overflows |= size * self.rows[row] >= comptime![2f32.powi(ceiling)];
                largest.push(size);
            }
            if plane_any(overflows) {
                #[unroll]
                for row in 0..comptime![kernel.gained_rows()] {
                    let size = team_max::<f32>(largest[row], 4usize);
                    let gain = power_over(comptime![ceiling - HEADROOM], size).min(self.rows[row]);
                    self.scale_sums(sums, gain, row);
                    self.rows[row] = gain;
                }
            }
        }
    }

    /// The runs with the gains in their scales.
    pub fn applied(&self, runs: &Arrived) -> Arrived {
        let mut steps = Sequence::<QParams>::new();
        #[unroll]
        for i in 0..runs.steps.len() {
            let step = runs.steps[i];
            let scale = if comptime![self.kernel.gained_rows() > 0] {
                step.scale * self.rows[comptime![i / self.kernel.run.segments]]
            } else {
                step.scale
            };
            steps.push(QParams { scale, zero_point: step.zero_point });
        }
        Arrived { codes: runs.codes, steps }
    }

    pub fn remove_from(&self, sums: &mut Sums<f32>) {
        #[unroll]
        for row in 0..comptime![self.kernel.gained_rows()] {
            self.scale_sums(sums, 1.0f32, row);
        }
    }

    /// Takes a row's sums from its present gain to another.
    fn scale_sums(&self, sums: &mut Sums<f32>, gain: f32, #[comptime] row: usize) {
        let factor = Pair::<f32>::cast_from(gain * power_over(0i32, self.rows[row]));
        let inputs = comptime![self.kernel.tile.inputs];
        #[unroll]
        for tile in 0..inputs {
            let sum = sums.index_mut(comptime![row / 2 * inputs + tile]);
            sum[comptime![row % 2]] *= factor;
        }
    }
}
