//! The matmul for a few input rows, which decodes weights in registers.
//!
//! Each lane takes a few neighbouring fields, so a vector of them gives one vector of weights for
//! each field position. Lane `l` of position `p` is column `l * fields + p`: the input is dealt
//! into that order once, and no weight is moved. Scales are applied to each lane's sum.

mod levels;
mod rows;

use bytemuck::{Zeroable, cast_slice_mut};
use pulp::{Arch, Simd, WithSimd};

use self::{levels::lane_fields, rows::Rows};
use super::{
    lanes::MAX_LANES,
    pool::{self, Disjoint},
};
use crate::{
    Layout, Packed,
    element::{Element, Minifloat},
};

/// The words multiplied in one go: few enough to stay in cache for the next input row.
const PIECE_WORDS: usize = 1 << 12;

#[derive(Clone, Copy)]
pub(super) struct Plan {
    arch: Arch,
    /// How many lanes of a row share a step, as a power of two.
    block_lanes_log2: u32,
}

impl Plan {
    /// `None` if this kernel cannot take the layout.
    pub fn new(arch: Arch, layout: &Layout) -> Option<Self> {
        let (bits, side) = (layout.format().bits(), layout.block_cols());
        let decodes = match layout.format().element {
            Element::Integer(_) | Element::Sign => bits <= 8,
            // What lies past a row's end meets an input of zero, so it must be finite.
            Element::Float(float) if bits <= 4 => !float.overflows,
            // The loop is compiled for each of these.
            Element::Float(float) => matches!(
                float,
                Minifloat::E4M3 | Minifloat::E5M2 | Minifloat::E2M3 | Minifloat::E3M2
            ),
            Element::Table(_) => bits <= 4,
        };
        // A vector's fields must end on a byte.
        let loads = bits.is_power_of_two() || !matches!(arch, Arch::Scalar);
        let block_lanes_log2 = match layout.grid_cols() {
            1 => Some(usize::BITS - 1),
            _ => side
                .ilog2()
                .checked_sub(lane_fields(bits).ilog2())
                .filter(|_| side.is_power_of_two()),
        };
        block_lanes_log2
            .filter(|_| decodes && loads)
            .map(|block_lanes_log2| Self { arch, block_lanes_log2 })
    }
}

pub(super) fn matmul(plan: Plan, input: &[f32], weight: &Packed<&[u32]>, output: &mut [f32]) {
    plan.arch.dispatch(Whole { plan, input, weight, output });
}

struct Whole<'a> {
    plan: Plan,
    input: &'a [f32],
    weight: &'a Packed<&'a [u32]>,
    output: &'a mut [f32],
}

impl WithSimd for Whole<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { plan, input, weight, .. } = self;
        let (layout, cols) = (&weight.layout, weight.layout.cols());
        let dealt = &match lane_fields(layout.format().bits()) {
            32 => deal::<S, 32>(input, cols),
            16 => deal::<S, 16>(input, cols),
            8 => deal::<S, 8>(input, cols),
            _ => deal::<S, 4>(input, cols),
        };
        let summed = if layout.format().has_offset() { input } else { &[] };
        let blocks = summed.chunks(cols).flat_map(|row| row.chunks(layout.block_cols()));
        let block_sums = &blocks.map(|block| block.iter().sum()).collect::<Vec<f32>>();
        let output = &Disjoint::new(self.output);
        let piece = (PIECE_WORDS / layout.row_words()).max(1);
        // A task is many pieces, so that what one of them prefetches is the same thread's next.
        let task = layout.rows().div_ceil(4 * pool::threads()).clamp(piece, 64 * piece);
        pool::for_ranges(layout.rows(), task, |own| {
            for start in own.clone().step_by(piece) {
                let rows = start..own.end.min(start + piece);
                simd.vectorize(Rows { plan, dealt, block_sums, weight, rows, output });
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
