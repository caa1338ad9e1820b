//! The matmul by integer dot products. The input is rounded to int8 in blocks of 32, each block is
//! summed exactly in integers, and the blocks are scaled and added in `f32`. A block that has an outlier
//! is multiplied twice: as it was rounded, and for what the rounding left.

mod codes;
mod input;
mod isa;
mod panel;
mod rows;
mod tiles;

use pulp::Arch;

pub(crate) use self::isa::Dot;
use self::{
    codes::Plan,
    isa::{Isa, WithIsa},
    rows::Rows,
    tiles::{Tiles, tile_rows},
};
use super::Operands;

/// The input rows that are rounded at a time, which bounds the memory for them and for their sums.
const MOST_ROWS: usize = 264;
/// From this many input rows it pays to decode a weight and round it to int8.
const FEWEST_TO_ROUND_AGAIN: usize = 16;

/// Says whether it has multiplied. It leaves to floats what it would not make faster.
pub(super) fn matmul(arch: Arch, dot: Dot, operands: &Operands<'_>) -> bool {
    let mut is_done = false;
    if operands.weight.layout.format().bits() <= 8 {
        dot.dispatch(Whole { arch, operands, is_done: &mut is_done });
    }
    is_done
}

struct Whole<'a> {
    arch: Arch,
    operands: &'a Operands<'a>,
    is_done: &'a mut bool,
}

impl WithIsa for Whole<'_> {
    fn with_isa<I: Isa>(self, isa: I) {
        let Self { arch, operands, is_done } = self;
        let batch = operands.batch();
        let rounded_again =
            || (batch >= FEWEST_TO_ROUND_AGAIN).then(|| Plan::integers::<I>(8, 128));
        let Some(plan) = &Plan::new::<I>(&operands.weight.layout).or_else(rounded_again) else {
            return;
        };
        *is_done = true;
        if batch + 1 < tile_rows::<I>() {
            return plan.dispatch(isa, Rows { arch, plan, operands });
        }
        let size = batch.div_ceil(batch.div_ceil(MOST_ROWS)).next_multiple_of(tile_rows::<I>());
        operands.for_batches(size, |operands| plan.dispatch(isa, Tiles { arch, plan, operands }));
    }
}
