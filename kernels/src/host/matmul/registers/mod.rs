//! The float matmul for a few input rows or outputs, which decodes weights in registers.
//!
//! Each lane takes a few neighbouring codes, so a vector of them gives one vector of weights for
//! each code position. Lane `l` of position `p` is column `l * codes + p`: the input is dealt
//! into that order once, and no weight is moved. Scales are applied to each lane's sum.

mod decoded;
mod rows;

use pulp::{Arch, Simd, WithSimd};

use self::rows::Rows;
use super::{Operands, pieces::for_pieces};
use crate::host::{
    runtime::memory::Aligned,
    simd::{
        lanes::MAX_LANES,
        levels::{Plan, lane_codes},
    },
};

pub(crate) fn matmul(arch: Arch, operands: &Operands<'_>) {
    match Plan::new(arch, &operands.weight.layout) {
        Some(plan) => arch.dispatch(Whole { plan, operands }),
        None => decoded::matmul(arch, operands),
    }
}

struct Whole<'a> {
    plan: Plan,
    operands: &'a Operands<'a>,
}

impl WithSimd for Whole<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { plan, operands: operands @ &Operands { input, weight, .. } } = self;
        let (layout, cols) = (&weight.layout, weight.layout.cols());
        let (batch, codes) = (input.len() / cols, lane_codes(layout.format().bits()));
        let per_row = cols.next_multiple_of(S::F32_LANES * codes);
        let dealt = &mut Aligned::new(batch * per_row)[..batch * per_row];
        for (row, dealt) in input.chunks(cols).zip(dealt.chunks_mut(per_row)) {
            match codes {
                32 => deal::<S, 32>(row, dealt),
                16 => deal::<S, 16>(row, dealt),
                8 => deal::<S, 8>(row, dealt),
                _ => deal::<S, 4>(row, dealt),
            }
        }
        let summed = if layout.format().has_offset() { input } else { &[] };
        let blocks = summed.chunks(cols).flat_map(|row| row.chunks(layout.block_cols()));
        let block_sums = &blocks.map(|block| block.iter().sum()).collect::<Vec<f32>>();
        let dealt = &*dealt;
        for_pieces(operands, 1, |rows, held| {
            simd.vectorize(Rows { plan, dealt, block_sums, operands, rows, held });
        });
    }
}

#[inline(always)]
fn deal<S: Simd, const CODES: usize>(row: &[f32], dealt: &mut [f32]) {
    let lanes = S::F32_LANES;
    for (values, dealt) in row.chunks(lanes * CODES).zip(dealt.chunks_exact_mut(lanes * CODES)) {
        let mut padded = [[0.0; CODES]; MAX_LANES];
        padded.as_flattened_mut()[..values.len()].copy_from_slice(values);
        for lane in 0..lanes {
            for code in 0..CODES {
                dealt[code * lanes + lane] = padded[lane][code];
            }
        }
    }
}
