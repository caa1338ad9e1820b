//! Linear layers and convolutions on two operands of 8-bit integers.
//!
//! Both are widened to 16 bits, less their zero points, and multiplied a pair of terms at a time.

mod patches;

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use pulp::{Arch, Simd, WithSimd};

use self::patches::{Patches, widen};
use super::{
    runtime::pool::{self, Disjoint},
    simd::lanes::pair_products,
};
use crate::{Packed, W8A8Layer, format::qparams};

/// Weight rows multiplied at once. With two vectors of positions they fill 16 registers.
const WEIGHT_ROWS: usize = 6;
/// The patches of one task: a part of the second-level cache.
const PANEL_BYTES: usize = 1 << 17;
/// Positions enough to repay widening the weights, and a whole number of any tiles.
const FEWEST_ROWS: usize = 64;
/// With fewer positions than this, vectors run along a patch instead of across the patches.
const FEWEST_BATCHED: usize = 6;

/// The output is not empty, and `bias` is empty or has a value for each output.
pub(super) fn multiply(
    arch: Arch,
    layer: &W8A8Layer,
    [input, weight]: [&Packed<&[u32]>; 2],
    bias: &[f32],
    output: &mut [f32],
) {
    let (patches, output) = (&Patches::new(arch, layer, input), &Disjoint::new(output));
    let (rows, each) = (layer.input.rows() * layer.positions(), layer.group_outputs());
    let height =
        (PANEL_BYTES / 2 / layer.weight.cols()).clamp(1, 1024).next_multiple_of(FEWEST_ROWS);
    let panels = rows.div_ceil(height) * layer.groups;
    // Tasks that share a panel each gather it, so they do only where panels are few.
    let shares = if panels < 4 * pool::threads() { pool::threads() } else { 1 };
    let width = each.div_ceil(shares).next_multiple_of(WEIGHT_ROWS);
    let shares = each.div_ceil(width);
    pool::for_ranges(panels * shares, 1, |task| {
        let (panel, share) = (task.start / shares, task.start % shares);
        let (first, group) = (panel / layer.groups * height, panel % layer.groups);
        let outputs = group * each + share * width..group * each + each.min((share + 1) * width);
        let rows = first..rows.min(first + height);
        arch.dispatch(Task { layer, patches, weight, bias, group, rows, outputs, output });
    });
}

/// A *row* is a position in a sample.
struct Task<'a> {
    layer: &'a W8A8Layer,
    patches: &'a Patches,
    weight: &'a Packed<&'a [u32]>,
    bias: &'a [f32],
    group: usize,
    rows: Range<usize>,
    outputs: Range<usize>,
    output: &'a Disjoint<'a, f32>,
}

impl WithSimd for Task<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (terms, lanes) = (self.layer.weight.cols(), 2 * S::U32_LANES);
        let (pairs, positions) = (terms.div_ceil(2), self.layer.positions());
        // Each row's place in the output, and its scale.
        let place =
            |row: usize| row / positions * positions * self.layer.weight.rows() + row % positions;
        let places: Vec<_> = self
            .rows
            .clone()
            .map(|row| (place(row), self.patches.scales[row / positions]))
            .collect();
        let mut widened = vec![0u32; WEIGHT_ROWS * pairs];
        if self.rows.len() < FEWEST_BATCHED {
            let rows: Vec<_> =
                self.rows.clone().map(|row| self.patches.row(row, self.group)).collect();
            for output in self.outputs.clone() {
                let (weights, scale) = (cast_slice_mut(&mut widened), self.scale(output));
                widen(self.weight, output, 0..terms, weights);
                for (row, place) in rows.iter().zip(places.chunks(1)) {
                    let products =
                        row.iter().zip(&*weights).map(|(&a, &w)| i32::from(a) * i32::from(w));
                    self.store(output, scale, &[products.fold(0, i32::wrapping_add)], place);
                }
            }
            return;
        }

        let mut panel = vec![[S::u32s::zeroed(); 2]; self.rows.len().div_ceil(lanes) * pairs];
        for (first, tile) in self.rows.clone().step_by(lanes).zip(panel.chunks_mut(pairs)) {
            let rows = first..self.rows.end.min(first + lanes);
            self.patches.gather(rows, self.group, lanes, cast_slice_mut(tile.as_flattened_mut()));
        }
        for first in self.outputs.clone().step_by(WEIGHT_ROWS) {
            let (outputs, mut scales) =
                (first..self.outputs.end.min(first + WEIGHT_ROWS), [0.0; WEIGHT_ROWS]);
            for (output, weights) in outputs.clone().zip(widened.chunks_mut(pairs)) {
                widen(self.weight, output, 0..terms, cast_slice_mut(weights));
                scales[output - first] = self.scale(output);
            }
            for (tile, places) in panel.chunks(pairs).zip(places.chunks(lanes)) {
                for (output, sums) in outputs.clone().zip(&tile_sums(simd, tile, &widened)) {
                    self.store(output, scales[output - first], cast_slice(&sums[..]), places);
                }
            }
        }
    }
}

impl Task<'_> {
    #[inline(always)]
    fn scale(&self, output: usize) -> f32 {
        let layout = &self.weight.layout;
        qparams::decode(self.weight.qparams().stored(layout.first_block(output)), layout.format())
            .scale
    }

    #[inline(always)]
    fn store(&self, output: usize, scale: f32, sums: &[i32], places: &[(usize, f32)]) {
        let (start, bias) =
            (output * self.layer.positions(), self.bias.get(output).copied().unwrap_or(0.0));
        let ((first, input_scale), count) = (places[0], places.len());
        if places[count - 1].0 == first + count - 1 && self.layer.weight.rows() > 1 {
            // SAFETY: each task has its own rows or its own outputs, and these rows are one sample's.
            let values = unsafe { self.output.part(start + first, count) };
            values
                .iter_mut()
                .zip(sums)
                .for_each(|(value, &sum)| *value = sum as f32 * (input_scale * scale) + bias);
        } else {
            for (&sum, &(place, input_scale)) in sums.iter().zip(places) {
                // SAFETY: each task has its own rows or its own outputs.
                unsafe {
                    self.output.part(start + place, 1)[0] =
                        sum as f32 * (input_scale * scale) + bias
                };
            }
        }
    }
}

#[inline(always)]
fn tile_sums<S: Simd>(
    simd: S,
    tile: &[[S::u32s; 2]],
    widened: &[u32],
) -> [[S::u32s; 2]; WEIGHT_ROWS] {
    let pairs = tile.len();
    assert_eq!(widened.len(), WEIGHT_ROWS * pairs);
    let mut sums = [[simd.splat_u32s(0); 2]; WEIGHT_ROWS];
    for (pair, inputs) in tile.iter().enumerate() {
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: in bounds by the assertion. A check here would spill the sums.
            let weights = simd.splat_u32s(unsafe { *widened.get_unchecked(row * pairs + pair) });
            for (sum, &inputs) in sums.iter_mut().zip(inputs) {
                *sum = simd.add_u32s(*sum, pair_products(simd, inputs, weights));
            }
        }
    }
    sums
}
