//! The float matmul for several input rows.
//!
//! A panel of the weight is decoded into the first-level cache, with a row in each lane, and meets
//! all of the input before the next is. So the batch is not rounded up to whole vectors.

mod decode;
mod input;
pub(crate) mod transposed;

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use self::{
    decode::{Decoder, PANEL},
    input::PackedInput,
};
use super::Operands;
use crate::host::{
    runtime::{memory::Aligned, pool},
    simd::levels::Plan,
};

/// Fewer outputs than this would leave most of a panel, and of the memory for its rows, unused.
const FEWEST_OUTPUTS: usize = 4;
/// Enough input rows to hide the decoding, and few enough to stay in the last cache.
const MOST_ROWS: usize = 240;

/// Whether storing the decoded weights is faster than decoding them for each input row.
pub(crate) fn pays(arch: Arch, operands: &Operands<'_>) -> bool {
    let fewest_rows = match Plan::new(arch, &operands.weight.layout).map(|plan| plan.arch) {
        // Measured: decoding in its registers is cheap enough to repeat four times.
        #[cfg(target_arch = "x86_64")]
        Some(Arch::V4(_)) => 5,
        _ => 3,
    };
    operands.batch() >= fewest_rows && operands.rows.len() >= FEWEST_OUTPUTS
}

pub(crate) fn matmul(arch: Arch, operands: &Operands<'_>) {
    let batch = operands.batch();
    let size = batch.div_ceil(batch.div_ceil(MOST_ROWS));
    operands.for_batches(size, |operands| arch.dispatch(Whole { arch, operands }));
}

struct Whole<'a> {
    arch: Arch,
    operands: &'a Operands<'a>,
}

impl WithSimd for Whole<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        match S::F32_LANES {
            ..=4 => self.run::<S, 4>(simd),
            _ => self.run::<S, 2>(simd),
        }
    }
}

impl Whole<'_> {
    /// A panel is `VECTORS` high.
    #[inline(always)]
    fn run<S: Simd, const VECTORS: usize>(self, simd: S) {
        let Self { arch, operands: operands @ Operands { input, weight, .. } } = self;
        let (outputs, height) = (operands.rows.len(), VECTORS * S::F32_LANES);
        let input = &PackedInput::new(input, weight.layout.cols(), PANEL / height);
        // A task is many panels, so that what one of them prefetches is the same thread's next.
        let task = outputs.div_ceil(6 * pool::threads()).min(128).next_multiple_of(height);
        operands.for_rows(task, |rows| {
            simd.vectorize(Task::<VECTORS> { arch, input, operands, rows });
        });
    }
}

struct Task<'a, const VECTORS: usize> {
    arch: Arch,
    input: &'a PackedInput,
    operands: &'a Operands<'a>,
    rows: Range<usize>,
}

impl<const VECTORS: usize> WithSimd for Task<'_, VECTORS> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { arch, input, operands, rows } = self;
        let (weight, cols) = (operands.weight, operands.weight.layout.cols());
        let height = VECTORS * S::F32_LANES;
        let [mut panel, mut sums] = [PANEL, input.rows() * height].map(Aligned::new);
        let mut decoder = Decoder::<VECTORS>::new(arch, weight, height);
        for first in rows.clone().step_by(height) {
            let count = height.min(rows.end - first);
            decoder.begin(simd, first..first + count);
            sums.fill(0.0);
            for col in (0..cols).step_by(PANEL / height) {
                decoder.decode(simd, col..cols.min(col + PANEL / height), &mut panel);
                input.multiply::<S, VECTORS>(simd, col, panel.vectors_mut(), sums.vectors_mut());
            }
            for (row, sums) in sums.chunks(height).take(input.rows()).enumerate() {
                // SAFETY: each task has its own rows of the weight, and so its own outputs.
                let output = unsafe { operands.outputs(row, &(first..first + count)) };
                output.copy_from_slice(&sums[..count]);
            }
        }
    }
}
