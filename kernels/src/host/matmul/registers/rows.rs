//! A piece of the weight's rows, times each input row.

use std::ops::Range;

use bytemuck::cast_slice;
use pulp::{Simd, WithSimd};

use crate::host::{
    elementwise::read_qparams,
    matmul::{
        Operands,
        pieces::{AHEAD_BYTES, of_lanes},
    },
    runtime::memory::{prefetch, prefetch_all},
    simd::{
        lanes::{self, MAX_LANES, dot},
        levels::{self, Levels, Plan, WithLevels, lane_codes},
    },
};

pub(super) struct Rows<'a> {
    pub plan: Plan,
    pub dealt: &'a [f32],
    /// The input summed over each block's columns, if there are offsets to multiply it by.
    pub block_sums: &'a [f32],
    pub operands: &'a Operands<'a>,
    pub rows: Range<usize>,
    pub held: &'a mut [Vec<f32>; 2],
}

impl WithSimd for Rows<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        levels::dispatch(simd, self.operands.weight.layout.format(), self);
    }
}

impl WithLevels for Rows<'_> {
    #[inline(always)]
    fn with_levels<S: Simd, L: Levels>(self, simd: S, levels: L) {
        let layout = &self.operands.weight.layout;
        let (lanes, row_words, grid_cols) = (S::F32_LANES, layout.row_words(), layout.grid_cols());
        let (per_lane, shared) = (lane_codes(L::BITS), self.plan.block_lanes_log2);
        let (vectors, vector_bytes) =
            (layout.cols().div_ceil(lanes * per_lane), lanes * per_lane * L::BITS / 8);
        read_qparams::following(self.operands.weight, &self.rows)
            .into_iter()
            .for_each(prefetch_all);
        let [scales, zero_points] = read_qparams::of_rows(
            self.plan.arch,
            self.operands.weight,
            self.rows.clone(),
            MAX_LANES,
            self.held,
        );
        let middle = simd.splat_f32s(layout.format().implied_zero());
        let lane_blocks =
            ((lanes - 1) >> shared > 0).then_some(lanes::from_fn(|lane| (lane >> shared) as u32));
        // The last vector of a row reads on into the next, whose weights meet an input of zero.
        let codes = &self.operands.weight.codes[self.rows.start * row_words..];
        let padded;
        let codes = match codes.len() < self.rows.len() * row_words + lanes {
            true => {
                padded = [codes, &[0; MAX_LANES]].concat();
                &padded[..]
            }
            false => codes,
        };

        for (index, input) in
            cast_slice::<_, S::f32s>(self.dealt).chunks(vectors * per_lane).enumerate()
        {
            // SAFETY: each task has its own rows of the weight, and so its own outputs.
            let output = unsafe { self.operands.outputs(index, &self.rows) };
            for (row, output) in output.iter_mut().enumerate() {
                let bytes: &[u8] = cast_slice(&codes[row * row_words..]);
                let (scales, zero_points) =
                    (&scales[row * grid_cols..], &zero_points[row * grid_cols..]);
                let mut total = simd.splat_f32s(0.0);
                for (at, input) in input.chunks_exact(per_lane).enumerate() {
                    let block = (at * lanes) >> shared;
                    // SAFETY: all three were padded by a vector. Checks would take a fifth of the time.
                    let (bytes, scales, zero_points) = unsafe {
                        (
                            bytes.get_unchecked(at * vector_bytes..at * vector_bytes + 4 * lanes),
                            scales.get_unchecked(block..block + lanes),
                            zero_points.get_unchecked(block..block + lanes),
                        )
                    };
                    prefetch(bytes.as_ptr().wrapping_add(AHEAD_BYTES));
                    let zero = if L::HAS_ZEROS {
                        of_lanes(simd, zero_points, lane_blocks)
                    } else {
                        middle
                    };
                    let sum = lane_sums(simd, levels, in_lanes(simd, bytes, L::BITS), zero, input);
                    total = simd.mul_add_e_f32s(sum, of_lanes(simd, scales, lane_blocks), total);
                }
                *output = simd.reduce_sum_f32s(total);
                if let Some(sums) = self.block_sums.chunks(grid_cols).nth(index) {
                    *output += dot(simd, sums, &zero_points[..grid_cols]);
                }
            }
        }
    }
}

/// Moves each lane's codes to the start of its word.
#[inline(always)]
fn in_lanes<S: Simd>(simd: S, bytes: &[u8], bits: usize) -> S::u32s {
    let (words, lane_bits) = (lanes::load(bytes), (lane_codes(bits) * bits) as u32);
    if lane_bits == 32 {
        return words;
    }
    let by_start = |of: fn(u32) -> u32| lanes::from_fn(|lane| of(lane as u32 * lane_bits));
    let low = lanes::permute(simd, words, by_start(|start| start / 32));
    let high = lanes::permute(simd, words, by_start(|start| start / 32 + 1));
    levels::joined(simd, [low, high], by_start(|start| start % 32))
}

/// For each lane, the sum of `level * input` over its codes.
#[inline(always)]
fn lane_sums<S: Simd, L: Levels>(
    simd: S,
    levels: L,
    words: S::u32s,
    zero: S::f32s,
    input: &[S::f32s],
) -> S::f32s {
    let mut sums = [simd.splat_f32s(-0.0); 2];
    for (code, &input) in input[..lane_codes(L::BITS)].iter().enumerate() {
        let level = levels.levels(simd, words, (code * L::BITS) as u32, zero);
        sums = [sums[1], simd.mul_add_e_f32s(level, input, sums[0])];
    }
    simd.add_f32s(sums[0], sums[1])
}
