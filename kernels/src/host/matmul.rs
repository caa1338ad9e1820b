//! The matmul for many input rows or any format: a few weight rows are decoded into cache, and
//! multiplied by all of the input before the next are.

use std::{cell::Cell, ops::Range};

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use pulp::{Arch, Simd, WithSimd};

use super::{
    pool::{self, Disjoint},
    tile::Uses,
    tiling::{SteppedTile, Tiling},
};
use crate::Packed;

/// Weight rows multiplied at once. With two input vectors they fill 16 registers; with four, 32.
const STRIP: usize = 6;
/// With three input vectors these fill 16 registers.
const SHORT_STRIP: usize = 4;
/// Whole strips of either kind.
const STRIPS: usize = 12;
/// The decoded weights of one task, in elements: a part of the second-level cache.
const PANEL: usize = 1 << 15;
/// With fewer input rows than this, vectors run along the columns instead of across the rows.
pub(super) const FEWEST_BATCHED: usize = 6;

thread_local! {
    /// A panel, unless its rows are long. Clearing a new one takes half as long as decoding it.
    static DECODED: Cell<Vec<f32>> = Cell::default();
}

pub(super) fn matmul(arch: Arch, input: &[f32], weight: &Packed<&[u32]>, output: &mut [f32]) {
    arch.dispatch(Whole { arch, input, weight, output });
}

struct Whole<'a> {
    arch: Arch,
    input: &'a [f32],
    weight: &'a Packed<&'a [u32]>,
    output: &'a mut [f32],
}

/// Input rows side by side, so that each of its vectors holds one column of several rows.
struct Band<V> {
    rows: Range<usize>,
    columns: Vec<V>,
}

impl WithSimd for Whole<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { arch, input, weight, .. } = self;
        let (outputs, cols) = (weight.layout.rows(), weight.layout.cols());
        let batch = input.len() / cols;
        let height = S::F32_LANES * if S::REGISTER_COUNT >= 32 { 4 } else { 2 };
        let banded = if batch < FEWEST_BATCHED { 0 } else { batch };
        let mut bands: Vec<_> = ((0..banded).step_by(height))
            .map(|start| Band { rows: start..batch.min(start + height), columns: Vec::new() })
            .collect();
        // A band of one vector takes about as long as one of two.
        if let [.., before, last] = &mut bands[..]
            && S::REGISTER_COUNT < 32
            && last.rows.len() <= S::F32_LANES
        {
            before.rows.end = last.rows.end;
            bands.pop();
        }
        let (count, shared) = (bands.len(), Disjoint::new(&mut bands));
        pool::for_ranges(count, 1, |band| {
            // SAFETY: each task has its own band.
            fill::<S>(unsafe { &mut shared.part(band.start, 1)[0] }, input, cols);
        });

        let fair_share = outputs.div_ceil(4 * pool::threads());
        let size = (PANEL / cols).max(4 * STRIP).min(fair_share).next_multiple_of(STRIPS);
        let (bands, output) = (&bands[..], &Disjoint::new(self.output));
        pool::for_ranges(outputs, size, |rows| {
            simd.vectorize(Panel { arch, input, bands, weight, rows, output });
        });
    }
}

fn fill<S: Simd>(band: &mut Band<S::f32s>, input: &[f32], cols: usize) {
    let vectors = band.rows.len().div_ceil(S::F32_LANES);
    band.columns = vec![S::f32s::zeroed(); cols * vectors];
    let (columns, width) = (cast_slice_mut::<_, f32>(&mut band.columns), vectors * S::F32_LANES);
    // A cache line of each row at a time, so that both sides of the transpose stay in cache.
    for (start, columns) in (0..cols).step_by(16).zip(columns.chunks_mut(16 * width)) {
        for (lane, row) in band.rows.clone().enumerate() {
            for (column, &value) in
                columns.chunks_exact_mut(width).zip(&input[row * cols + start..])
            {
                column[lane] = value;
            }
        }
    }
}

struct Panel<'a, V> {
    arch: Arch,
    input: &'a [f32],
    bands: &'a [Band<V>],
    weight: &'a Packed<&'a [u32]>,
    rows: Range<usize>,
    output: &'a Disjoint<'a, f32>,
}

impl<V: bytemuck::Pod> WithSimd for Panel<'_, V> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (layout, cols) = (&self.weight.layout, self.weight.layout.cols());
        let mut tile = SteppedTile::new(
            self.arch,
            Tiling::for_uses(layout, Uses::DECODING),
            self.weight.steps(),
            Uses::DECODING,
        );
        // Rows that only fill the last strip hold older weights, and their sums are not used.
        let (mut held, size) = (DECODED.take(), self.rows.len().next_multiple_of(STRIPS) * cols);
        held.resize(held.len().max(size), 0.0);
        let panel = &mut held[..size];
        for (row, decoded) in self.rows.clone().zip(panel.chunks_mut(cols)) {
            tile.decode_row(self.weight.codes, row, decoded);
        }
        if self.bands.is_empty() {
            for (index, input) in self.input.chunks(cols).enumerate() {
                for (output, weights) in self.outputs(index).iter_mut().zip(panel.chunks(cols)) {
                    *output = dot(simd, input, weights);
                }
            }
        }
        for band in self.bands {
            match band.columns.len() / cols {
                1 => self.multiply::<S, 1, STRIP>(simd, band, panel),
                2 => self.multiply::<S, 2, STRIP>(simd, band, panel),
                3 if S::REGISTER_COUNT < 32 => {
                    self.multiply::<S, 3, SHORT_STRIP>(simd, band, panel)
                }
                3 => self.multiply::<S, 3, STRIP>(simd, band, panel),
                _ => self.multiply::<S, 4, STRIP>(simd, band, panel),
            }
        }
        if held.len() <= 2 * PANEL {
            DECODED.set(held);
        }
    }
}

impl<V: bytemuck::Pod> Panel<'_, V> {
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the outputs are this task's own")]
    fn outputs(&self, input_row: usize) -> &mut [f32] {
        let start = input_row * self.weight.layout.rows() + self.rows.start;
        // SAFETY: each task has its own rows of the weight, and holds one part at a time.
        unsafe { self.output.part(start, self.rows.len()) }
    }

    #[inline(always)]
    fn multiply<S: Simd, const VECTORS: usize, const ROWS: usize>(
        &self,
        simd: S,
        band: &Band<V>,
        panel: &[f32],
    ) {
        let columns = cast_slice::<V, S::f32s>(&band.columns).as_chunks::<VECTORS>().0;
        let cols = columns.len();
        let strips = panel.chunks_exact(ROWS * cols).take(self.rows.len().div_ceil(ROWS));
        for (strip, weights) in strips.enumerate() {
            let sums = strip_sums::<S, VECTORS, ROWS>(simd, columns, weights);
            let (sums, width) = (cast_slice::<_, f32>(sums.as_flattened()), VECTORS * S::F32_LANES);
            for (lane, input_row) in band.rows.clone().enumerate() {
                let outputs = &mut self.outputs(input_row)[strip * ROWS..];
                for (row, output) in outputs.iter_mut().take(ROWS).enumerate() {
                    *output = sums[row * width + lane];
                }
            }
        }
    }
}

#[inline(always)]
fn strip_sums<S: Simd, const VECTORS: usize, const ROWS: usize>(
    simd: S,
    columns: &[[S::f32s; VECTORS]],
    weights: &[f32],
) -> [[S::f32s; VECTORS]; ROWS] {
    let cols = columns.len();
    assert_eq!(weights.len(), ROWS * cols);
    let mut sums = [[simd.splat_f32s(0.0); VECTORS]; ROWS];
    for (col, inputs) in columns.iter().enumerate() {
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: in bounds by the assertion. A check here would spill the sums.
            let weight = simd.splat_f32s(unsafe { *weights.get_unchecked(row * cols + col) });
            for (sum, &input) in sums.iter_mut().zip(inputs) {
                *sum = simd.mul_add_e_f32s(weight, input, *sum);
            }
        }
    }
    sums
}

#[inline(always)]
pub(super) fn dot<S: Simd>(simd: S, input: &[f32], weights: &[f32]) -> f32 {
    let ((input, input_rest), (weights, weight_rest)) =
        (S::as_simd_f32s(input), S::as_simd_f32s(weights));
    let mut sums = [simd.splat_f32s(0.0); 4];
    for (&x, &w) in input.iter().zip(weights) {
        // Rotating through four sums hides the latency of the addition.
        sums = [sums[1], sums[2], sums[3], simd.mul_add_e_f32s(x, w, sums[0])];
    }
    let sum = simd.add_f32s(simd.add_f32s(sums[0], sums[1]), simd.add_f32s(sums[2], sums[3]));
    simd.reduce_sum_f32s(sum) + input_rest.iter().zip(weight_rest).map(|(x, w)| x * w).sum::<f32>()
}
