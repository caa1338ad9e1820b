//! For a few input rows: vectors run along the weight's rows, which are read once and never stored.

use std::{borrow::Cow, ops::Range};

use bytemuck::{cast, cast_slice};
use pulp::{Arch, Simd};

use super::{
    codes::{Plan, Unpacker, WithUnpacker},
    input::{BLOCK, Block, remainders},
    isa::{Floats, Isa, Words},
};
use crate::host::{
    elementwise::read_qparams,
    matmul::{
        Operands,
        pieces::{AHEAD_BYTES, for_pieces, of_lanes},
    },
    runtime::memory::{Aligned, prefetch, prefetch_all},
    simd::lanes::{MAX_LANES, from_fn, load, to_floats},
};

/// The weight rows that share each load of the input.
const ROWS: usize = 4;

pub(super) struct Rows<'a> {
    pub arch: Arch,
    pub plan: &'a Plan,
    pub operands: &'a Operands<'a>,
}

struct InputRow {
    /// The vectors of a weight row to multiply: all of them, and again those that meet a remainder.
    positions: Vec<usize>,
    /// For each position: the prepared codes of each group, the lanes' corrections, and their scales.
    vectors: Aligned,
    /// The sum over each of the weight's blocks.
    sums: Aligned,
}

impl<I: Isa> WithUnpacker<I> for Rows<'_> {
    fn with<const BITS: usize, const FULL: bool>(self, unpacker: Unpacker<I, BITS, FULL>) {
        let inputs = self.operands.input.chunks(self.operands.weight.layout.cols()).map(|row| {
            unpacker.isa.vectorize(
                #[inline(always)]
                || self.rounded(unpacker, row),
            )
        });
        let inputs: Vec<_> = inputs.collect();
        let vector_cols = Unpacker::<I, BITS, FULL>::COLS;
        for_pieces(self.operands, ROWS, |rows, held| {
            unpacker.isa.vectorize(
                #[inline(always)]
                || {
                    // Wider vectors have a permutation that costs no more than a broadcast.
                    if const { I::LANES == 4 } && vector_cols <= 1 << self.plan.block_shift {
                        self.multiply::<I, BITS, FULL, true>(unpacker, &inputs, rows, held);
                    } else {
                        self.multiply::<I, BITS, FULL, false>(unpacker, &inputs, rows, held);
                    }
                },
            );
        });
    }
}

impl Rows<'_> {
    #[inline(always)]
    fn rounded<I: Isa, const BITS: usize, const FULL: bool>(
        &self,
        unpacker: Unpacker<I, BITS, FULL>,
        row: &[f32],
    ) -> InputRow {
        let (isa, simd, plan) = (unpacker.isa, unpacker.isa.simd(), self.plan);
        let groups = Unpacker::<I, BITS, FULL>::GROUPS;
        let vector_cols = Unpacker::<I, BITS, FULL>::COLS;
        let count = row.len().div_ceil(vector_cols);
        let mut sums = Aligned::new(self.operands.weight.layout.grid_cols() + 1);
        // The remainders follow the rounded values, at this many words from them.
        let padded = (count * groups * I::LANES).next_multiple_of(BLOCK / 4);
        let (mut words, mut scales) = (vec![0; 2 * padded], vec![0.0; 2 * padded / (BLOCK / 4)]);
        let mut put = |start: usize, index: usize, block: Block| {
            words[start + index * BLOCK / 4..][..BLOCK / 4].copy_from_slice(&block.words);
            for (part, sum) in block.sums[..plan.parts].iter().enumerate() {
                sums[(index * BLOCK + part * BLOCK / 2) >> plan.block_shift] += sum;
            }
            block.scale
        };
        let (first_scales, second_scales) = scales.split_at_mut(padded / (BLOCK / 4));
        for (index, values) in row.chunks(BLOCK).enumerate() {
            first_scales[index] = put(0, index, Block::new::<_, BITS, FULL>(isa, values, plan));
        }
        let mut again = Vec::new();
        remainders::<_, BITS, FULL>(isa, row, first_scales, plan, |index, block| {
            second_scales[index] = put(padded, index, block);
            let end = ((index + 1) * BLOCK).div_ceil(vector_cols);
            again.extend(index * BLOCK / vector_cols..end.min(count));
        });
        again.dedup();
        let positions: Vec<_> = (0..count).chain(again).collect();
        let prepared = groups * I::PREPARED;
        let mut vectors = Aligned::new(positions.len() * (prepared + 2) * I::LANES);
        let places =
            vectors.vectors_mut::<Words<I>, 1>().as_flattened_mut().chunks_exact_mut(prepared + 2);
        for (index, (place, at)) in places.zip(&positions).enumerate() {
            let first = at * groups * I::LANES + if index < count { 0 } else { padded };
            let (words, mut sum) = (&words[first..][..groups * I::LANES], simd.splat_u32s(0));
            for (group, place) in place[..prepared].chunks_exact_mut(I::PREPARED).enumerate() {
                isa.prepare::<FULL>(from_fn(|lane| words[lane * groups + group]), place);
                sum = isa.add_prepared::<FULL>(sum, simd.splat_u32s(0x0101_0101), place);
            }
            place[prepared] = isa.correction::<FULL>(sum, plan.middle);
            place[prepared + 1] =
                from_fn(|lane| scales[first / (BLOCK / 4) + lane * groups / (BLOCK / 4)]);
        }
        InputRow { positions, vectors, sums }
    }

    /// `ONE_BLOCK` says that all lanes of a vector share their scale.
    #[inline(always)]
    fn multiply<I: Isa, const BITS: usize, const FULL: bool, const ONE_BLOCK: bool>(
        &self,
        unpacker: Unpacker<I, BITS, FULL>,
        inputs: &[InputRow],
        rows: Range<usize>,
        held: &mut [Vec<f32>; 2],
    ) {
        let (isa, simd, layout) = (unpacker.isa, unpacker.isa.simd(), &self.operands.weight.layout);
        let (groups, vector_bytes) =
            (Unpacker::<I, BITS, FULL>::GROUPS, Unpacker::<I, BITS, FULL>::BYTES);
        let prepared = groups * I::PREPARED;
        let (row_bytes, grid_cols) = (4 * layout.row_words(), layout.grid_cols());
        let (vector_cols, shift) = (Unpacker::<I, BITS, FULL>::COLS, self.plan.block_shift);
        let (count, padded_rows) = (inputs[0].positions.len(), rows.len().next_multiple_of(ROWS));
        let spare = (padded_rows - rows.len()) * grid_cols + 2 * MAX_LANES;
        let bytes = &cast_slice::<_, u8>(self.operands.weight.codes)[rows.start * row_bytes..];
        // Memory has these to fetch while the qparams are decoded.
        prefetch_all(&bytes[..bytes.len().min(AHEAD_BYTES / 2)]);
        let [scales, offsets] =
            read_qparams::of_rows(self.arch, self.operands.weight, rows.clone(), spare, held);
        let has_offsets = self.plan.to_offsets(layout.format(), scales, offsets);
        let lane_blocks =
            (!ONE_BLOCK).then_some(from_fn(|lane| ((lane * 4 * groups) >> shift) as u32));
        // The next piece's qparams are asked for a little at a time, as a burst would stall the core.
        let [next_scales, next_zero_points, next_outers] =
            read_qparams::following(self.operands.weight, &rows);
        prefetch_all(next_outers);
        let mut upcoming = [next_scales, next_zero_points].map(|words| {
            (words.as_ptr().cast::<u8>(), size_of_val(words).div_ceil(count * padded_rows / ROWS))
        });
        for (index, input) in inputs.iter().enumerate() {
            // SAFETY: each task has its own rows of the weight, and so its own outputs.
            let output = unsafe { self.operands.outputs(index, &rows) };
            let vectors = input.vectors.vectors::<Words<I>, 1>().as_flattened();
            for (first, output) in (0..).step_by(ROWS).zip(output.chunks_mut(ROWS)) {
                let (mut codes, scales) =
                    (Cow::from(&bytes[first * row_bytes..]), &scales[first * grid_cols..]);
                // The last vector of a row reads on into the next, whose weights meet an input of zero.
                if codes.len() < ROWS * row_bytes + 4 * I::LANES {
                    codes.to_mut().resize(ROWS * row_bytes + 4 * I::LANES, 0);
                }
                let mut totals = [simd.splat_f32s(0.0); ROWS];
                for (at, input) in input.positions.iter().zip(vectors.chunks_exact(prepared + 2)) {
                    for line in (0..ROWS * vector_bytes).step_by(64) {
                        let ahead = AHEAD_BYTES.max(ROWS * row_bytes) + at * ROWS * vector_bytes;
                        prefetch(codes.as_ptr().wrapping_add(ahead + line));
                    }
                    for (next, step) in &mut upcoming {
                        prefetch(*next);
                        *next = next.wrapping_add(*step);
                    }
                    for (row, total) in totals.iter_mut().enumerate() {
                        let (byte, block) = (
                            row * row_bytes + at * vector_bytes,
                            row * grid_cols + ((at * vector_cols) >> shift),
                        );
                        // SAFETY: both were padded by a vector. Checks would take a fifth of the time.
                        let (bytes, scales) = unsafe {
                            (
                                codes.get_unchecked(byte..byte + 4 * I::LANES),
                                scales.get_unchecked(block..block + I::LANES),
                            )
                        };
                        let (words, mut sums) = (unpacker.load(bytes), input[prepared]);
                        for group in 0..groups {
                            let input = &input[group * I::PREPARED..][..I::PREPARED];
                            sums =
                                isa.add_prepared::<FULL>(sums, unpacker.group(words, group), input);
                        }
                        let sums = to_floats(simd, isa.end::<FULL>(sums));
                        let scales = simd.mul_f32s(
                            of_lanes(simd, scales, lane_blocks),
                            cast(input[prepared + 1]),
                        );
                        *total = simd.mul_add_e_f32s(sums, scales, *total);
                    }
                }
                for at in (0..if has_offsets { grid_cols } else { 0 }).step_by(I::LANES) {
                    let sums: Floats<I> = load(&input.sums[at..]);
                    for (row, total) in totals.iter_mut().enumerate() {
                        *total = simd.mul_add_e_f32s(
                            sums,
                            load(&offsets[(first + row) * grid_cols + at..]),
                            *total,
                        );
                    }
                }
                for (output, total) in output.iter_mut().zip(totals) {
                    *output = simd.reduce_sum_f32s(total);
                }
            }
        }
    }
}
