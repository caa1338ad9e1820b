//! The matmul for a few input rows, which decodes weights in registers.
//!
//! A vector of words gives one vector of weights for each field position. Lane `l` of position `p`
//! is column `l * fields + p`, so the input is dealt into that order once, and no weight is moved.

use std::{cell::Cell, ops::Range};

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use pulp::{Arch, Simd, WithSimd};

use super::{
    memory::prefetch,
    pool::{self, Disjoint},
};
use crate::{Layout, Packed, bits, element::integer::carrier};

/// The most lanes that any instruction set has.
const MAX_LANES: usize = 16;
/// The words multiplied in one go: few enough to stay in cache for the next input row.
const PIECE_WORDS: usize = 1 << 12;
const AHEAD_BYTES: usize = 3072;

thread_local! {
    /// A piece's scales and zero fields. A piece is too short to pay for allocating them.
    static STEPS: Cell<(Vec<f32>, Vec<f32>)> = Cell::default();
}

/// How many words of a row share a step, as a power of two, if this kernel can take the layout.
pub(super) fn block_words_log2(layout: &Layout) -> Option<u32> {
    let bits = layout.format().integer().map(|integer| integer.bits as usize)?;
    if !matches!(bits, 2 | 4 | 8) {
        return None;
    }
    if layout.grid_cols() == 1 {
        return Some(usize::BITS - 1);
    }
    let block_bits = layout.block_cols() * bits;
    (block_bits.is_power_of_two() && block_bits >= 64).then(|| block_bits.ilog2() - 5)
}

pub(super) fn matmul(
    arch: Arch,
    input: &[f32],
    weight: &Packed<&[u32]>,
    block_words_log2: u32,
    output: &mut [f32],
) {
    arch.dispatch(Whole { input, weight, block_words_log2, output });
}

struct Whole<'a> {
    input: &'a [f32],
    weight: &'a Packed<&'a [u32]>,
    block_words_log2: u32,
    output: &'a mut [f32],
}

impl WithSimd for Whole<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { weight, block_words_log2, .. } = self;
        let layout = &weight.layout;
        let dealt = &match layout.format().bits() {
            2 => deal::<S, 16>(self.input, layout.cols()),
            4 => deal::<S, 8>(self.input, layout.cols()),
            _ => deal::<S, 4>(self.input, layout.cols()),
        };
        let output = &Disjoint::new(self.output);
        let piece = (PIECE_WORDS / layout.row_words()).max(1);
        // A task is many pieces, so that what one of them prefetches is the same thread's next.
        let task = layout.rows().div_ceil(4 * pool::threads()).clamp(piece, 64 * piece);
        pool::for_ranges(layout.rows(), task, |own| {
            for start in own.clone().step_by(piece) {
                let rows = start..own.end.min(start + piece);
                simd.vectorize(Rows { dealt, weight, block_words_log2, rows, output });
            }
        });
    }
}

#[inline(always)]
fn deal<S: Simd, const FIELDS: usize>(input: &[f32], cols: usize) -> Vec<S::f32s> {
    let lanes = S::F32_LANES;
    let per_row = cols.div_ceil(lanes * FIELDS) * FIELDS;
    let mut dealt = vec![S::f32s::zeroed(); input.len() / cols * per_row];
    for (row, dealt) in input.chunks(cols).zip(dealt.chunks_mut(per_row)) {
        for (values, dealt) in row.chunks(lanes * FIELDS).zip(dealt.chunks_exact_mut(FIELDS)) {
            let dealt: &mut [f32] = cast_slice_mut(dealt);
            let mut padded = [[0.0; FIELDS]; MAX_LANES];
            padded.as_flattened_mut()[..values.len()].copy_from_slice(values);
            for lane in 0..lanes {
                for field in 0..FIELDS {
                    dealt[field * lanes + lane] = padded[lane][field];
                }
            }
        }
    }
    dealt
}

struct Rows<'a, V> {
    dealt: &'a [V],
    weight: &'a Packed<&'a [u32]>,
    block_words_log2: u32,
    rows: Range<usize>,
    output: &'a Disjoint<'a, f32>,
}

impl<V: bytemuck::Pod> WithSimd for Rows<'_, V> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let format = self.weight.layout.format();
        match (format.bits(), format.is_affine()) {
            (2, false) => self.for_block::<S, 2, false>(simd),
            (2, true) => self.for_block::<S, 2, true>(simd),
            (4, false) => self.for_block::<S, 4, false>(simd),
            (4, true) => self.for_block::<S, 4, true>(simd),
            (_, false) => self.for_block::<S, 8, false>(simd),
            (_, true) => self.for_block::<S, 8, true>(simd),
        }
    }
}

impl<V: bytemuck::Pod> Rows<'_, V> {
    #[inline(always)]
    fn for_block<S: Simd, const BITS: usize, const AFFINE: bool>(&self, simd: S) {
        match self.block_words_log2 {
            1 => self.run::<S, BITS, AFFINE, 2>(simd),
            2 => self.run::<S, BITS, AFFINE, 4>(simd),
            3 => self.run::<S, BITS, AFFINE, 8>(simd),
            _ => self.run::<S, BITS, AFFINE, MAX_LANES>(simd),
        }
    }

    /// `SHARED` neighbouring lanes are in one block.
    #[inline(always)]
    fn run<S: Simd, const BITS: usize, const AFFINE: bool, const SHARED: usize>(&self, simd: S) {
        let layout = &self.weight.layout;
        let (lanes, row_words, grid_cols) = (S::F32_LANES, layout.row_words(), layout.grid_cols());
        let (scales, zeros) = self.steps::<BITS>(AFFINE);
        let per_input = row_words.div_ceil(lanes) * (32 / BITS);
        let middle = simd.splat_f32s(layout.format().implied_zero());
        // The last vector of a row reads on into the next, whose weights meet an input of zero.
        let codes = &self.weight.codes[self.rows.start * row_words..];
        let padded;
        let codes = match codes.len() < self.rows.len() * row_words + lanes {
            true => {
                padded = [codes, &[0; MAX_LANES]].concat();
                &padded[..]
            }
            false => codes,
        };

        for (index, input) in cast_slice::<V, S::f32s>(self.dealt).chunks(per_input).enumerate() {
            // SAFETY: each task has its own rows of the weight, and so its own outputs.
            let output = unsafe {
                self.output.part(index * layout.rows() + self.rows.start, self.rows.len())
            };
            for (row, output) in output.iter_mut().enumerate() {
                let words = S::as_simd_u32s(&codes[row * row_words..]).0;
                let mut total = simd.splat_f32s(0.0);
                for (at, (words, input)) in
                    words.iter().zip(input.chunks_exact(32 / BITS)).enumerate()
                {
                    prefetch(std::ptr::from_ref(words).wrapping_byte_add(AHEAD_BYTES));
                    let block = row * grid_cols + ((at * lanes) >> self.block_words_log2);
                    let zero = if AFFINE { repeat::<S, SHARED>(&zeros, block) } else { middle };
                    let sum = dot::<S, BITS>(simd, *words, zero, input);
                    total = simd.mul_add_e_f32s(sum, repeat::<S, SHARED>(&scales, block), total);
                }
                *output = simd.reduce_sum_f32s(total);
            }
        }
        STEPS.set((scales, zeros));
    }

    /// The scales and zero fields of each row in turn, padded for the lanes past the last row.
    #[inline(always)]
    fn steps<const BITS: usize>(&self, affine: bool) -> (Vec<f32>, Vec<f32>) {
        let (layout, reader) = (&self.weight.layout, self.weight.steps());
        let (grid_cols, block_rows) = (layout.grid_cols(), layout.block_rows());
        let count = self.rows.len() * grid_cols;
        let (mut scales, mut zeros) = STEPS.take();
        for values in [&mut scales, &mut zeros] {
            values.resize(values.len().max(count + MAX_LANES), 0.0);
            values[count..count + MAX_LANES].fill(0.0);
        }
        // With one row to a block, the rows' blocks follow each other and are read in one go.
        let piece = if block_rows == 1 { count } else { grid_cols };
        for (index, row) in (0..count).step_by(piece).zip(self.rows.clone()) {
            let first = row / block_rows * grid_cols;
            reader.scales(first, &mut scales[index..][..piece]);
            if affine {
                reader.zeros::<BITS>(first, &mut zeros[index..][..piece]);
            }
        }
        (scales, zeros)
    }
}

/// Values from `first` on, each in `SHARED` neighbouring lanes.
#[inline(always)]
fn repeat<S: Simd, const SHARED: usize>(values: &[f32], first: usize) -> S::f32s {
    let values = &values[first..first + S::F32_LANES.div_ceil(SHARED)];
    let mut vector = S::f32s::zeroed();
    let lanes: &mut [f32] = cast_slice_mut(std::slice::from_mut(&mut vector));
    for (lane, value) in lanes.iter_mut().enumerate() {
        *value = values[lane / SHARED];
    }
    vector
}

/// For each word, the sum of `(field - zero) * input` over its fields.
#[inline(always)]
fn dot<S: Simd, const BITS: usize>(
    simd: S,
    words: S::u32s,
    zero: S::f32s,
    input: &[S::f32s],
) -> S::f32s {
    let high = simd.wrapping_dyn_shr_u32s(words, simd.splat_u32s(16));
    let low = half_dot::<S, BITS>(simd, words, zero, input);
    simd.add_f32s(low, half_dot::<S, BITS>(simd, high, zero, &input[16 / BITS..]))
}

/// A float's mantissa reaches bit 22, so the fields of a half word are masked where they are.
#[inline(always)]
fn half_dot<S: Simd, const BITS: usize>(
    simd: S,
    words: S::u32s,
    zero: S::f32s,
    input: &[S::f32s],
) -> S::f32s {
    let mut sum = simd.splat_f32s(-0.0);
    for (field, &input) in input[..16 / BITS].iter().enumerate() {
        let position = (field * BITS) as u32;
        let masked = simd.and_u32s(words, simd.splat_u32s(bits::mask(BITS) << position));
        let carrier = simd.splat_f32s(carrier(position));
        let float =
            simd.transmute_f32s_u32s(simd.or_u32s(masked, simd.transmute_u32s_f32s(carrier)));
        sum = simd.mul_add_e_f32s(simd.sub_f32s(float, simd.add_f32s(carrier, zero)), input, sum);
    }
    sum
}
