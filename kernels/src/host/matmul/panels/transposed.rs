//! Decoding a whole matrix with its axes swapped, a panel at a time.

use std::ops::Range;

use pulp::{Arch, Simd, WithSimd};

use super::decode::{Decoder, PANEL};
use crate::{
    Packed,
    host::runtime::{
        memory::Aligned,
        pool::{self, Disjoint},
    },
};

/// The vectors of a panel's column, which are written side by side.
const VECTORS: usize = 4;

pub(crate) fn dequantize(arch: Arch, weight: &Packed<&[u32]>, output: &mut [f32]) {
    let (rows, output) = (weight.layout.rows(), &Disjoint::new(output));
    let task = rows.div_ceil(4 * pool::threads()).next_multiple_of(64);
    pool::for_ranges(rows, task, |rows| arch.dispatch(Task { arch, weight, rows, output }));
}

struct Task<'a> {
    arch: Arch,
    weight: &'a Packed<&'a [u32]>,
    rows: Range<usize>,
    output: &'a Disjoint<'a, f32>,
}

impl WithSimd for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { arch, weight, rows, output } = self;
        let (stride, cols, height) =
            (weight.layout.rows(), weight.layout.cols(), VECTORS * S::F32_LANES);
        let (mut decoder, mut panel) =
            (Decoder::<VECTORS>::new(arch, weight, height), Aligned::new(PANEL));
        for first in rows.clone().step_by(height) {
            let count = height.min(rows.end - first);
            decoder.begin(simd, first..first + count);
            for start in (0..cols).step_by(PANEL / height) {
                let tile = start..cols.min(start + PANEL / height);
                decoder.decode(simd, tile.clone(), &mut panel);
                for (col, values) in tile.zip(panel.chunks_exact(height)) {
                    // SAFETY: each task has its own rows of the weight, and so its own columns here.
                    let place = unsafe { output.part(col * stride + first, count) };
                    if count == height {
                        place[..height].copy_from_slice(values);
                    } else {
                        place.copy_from_slice(&values[..count]);
                    }
                }
            }
        }
    }
}
