//! Keeping scaled weights within the range of f16.
//!
//! Each row's scales are multiplied by a power of two, its *prescale*, which is divided out of its
//! sums at the end. When a scale would overflow, the prescale is lowered, and the sums so far with
//! it.

use cubecl::prelude::*;

use super::{kernel::Kernel, pairs::Pair};
use crate::{
    device::{
        io::{floats::power_over, registers::Sums},
        launch::teams::team_max,
        matmul::weight::ReadyChunks,
    },
    format::qparams::QParams,
};

/// A weight that is still subnormal after this is too small to show in an f16 result.
const FIRST_PRESCALE: f32 = (1u64 << 40) as f32;
/// A new prescale lets scales double this many times, so that it seldom changes again.
const HEADROOM: i32 = 4;

#[derive(CubeType)]
pub(super) struct RowPrescales {
    rows: Array<f32>,
    #[cube(comptime)]
    kernel: Kernel,
}

#[cube]
impl RowPrescales {
    pub fn new(#[comptime] kernel: Kernel) -> RowPrescales {
        let mut rows = Array::<f32>::new(comptime![kernel.prescaled_rows().max(1)]);
        #[unroll]
        for row in 0..comptime![kernel.prescaled_rows()] {
            rows[row] = FIRST_PRESCALE;
        }
        RowPrescales { rows, kernel }
    }

    /// Lowers the prescales as far as a step's chunks need.
    pub fn admit(&mut self, step_chunks: &Sequence<ReadyChunks>, sums: &mut Sums<f32>) {
        let kernel = comptime![self.kernel];
        let (ceiling, segments) =
            (comptime![kernel.scale_ceiling()], comptime![kernel.chunk.segments]);
        if comptime![kernel.prescaled_rows() > 0] {
            let mut largest = Sequence::<f32>::new();
            let mut overflows = false;
            #[unroll]
            for row in 0..comptime![kernel.prescaled_rows()] {
                let mut size = 0.0f32;
                #[unroll]
                for i in 0..comptime![kernel.tile.depth * segments] {
                    let chunks = step_chunks.index(comptime![i / segments]);
                    let qparams = chunks.qparams[comptime![row * segments + i % segments]];
                    size = size.max(qparams.scale.abs());
                    if comptime![kernel.pairing.format.has_offset()] {
                        size = size.max(qparams.zero_point.abs());
                    }
                }
                overflows |= size * self.rows[row] >= comptime![2f32.powi(ceiling)];
                largest.push(size);
            }
            if plane_any(overflows) {
                #[unroll]
                for row in 0..comptime![kernel.prescaled_rows()] {
                    let size = team_max::<f32>(largest[row], 4usize);
                    let prescale =
                        power_over(comptime![ceiling - HEADROOM], size).min(self.rows[row]);
                    self.scale_sums(sums, prescale, row);
                    self.rows[row] = prescale;
                }
            }
        }
    }

    /// The chunks with their scales multiplied by the prescales.
    pub fn applied(&self, chunks: &ReadyChunks) -> ReadyChunks {
        let mut qparams = Sequence::<QParams>::new();
        #[unroll]
        for i in 0..chunks.qparams.len() {
            let unscaled = chunks.qparams[i];
            let (mut scale, mut zero_point) = (unscaled.scale, unscaled.zero_point);
            if comptime![self.kernel.prescaled_rows() > 0] {
                let prescale = self.rows[comptime![i / self.kernel.chunk.segments]];
                scale *= prescale;
                if comptime![self.kernel.pairing.format.has_offset()] {
                    zero_point *= prescale;
                }
            }
            qparams.push(QParams { scale, zero_point });
        }
        ReadyChunks { codes: chunks.codes, qparams }
    }

    pub fn remove_from(&self, sums: &mut Sums<f32>) {
        #[unroll]
        for row in 0..comptime![self.kernel.prescaled_rows()] {
            self.scale_sums(sums, 1.0f32, row);
        }
    }

    /// Rescales a row's sums from its present prescale to a new one.
    fn scale_sums(&self, sums: &mut Sums<f32>, prescale: f32, #[comptime] row: usize) {
        let factor = Pair::<f32>::cast_from(prescale * power_over(0i32, self.rows[row]));
        let inputs = comptime![self.kernel.tile.inputs];
        #[unroll]
        for tile in 0..inputs {
            let sum = sums.index_mut(comptime![row / 2 * inputs + tile]);
            sum[comptime![row % 2]] *= factor;
        }
    }
}
