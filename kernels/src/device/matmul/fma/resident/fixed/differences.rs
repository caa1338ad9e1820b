//! Counts that meet a word's codes with a shift and a multiply-add each, and no mask.
//!
//! A shifted word is a code, plus 2^bits times the word as it is shifted for the next code. So
//! each count is held less 2^bits times the count before it, and the higher codes cancel:
//!
//! ```text
//! sum of code[i] * count[i] = sum of (word >> i * bits) * (count[i] - (count[i - 1] << bits))
//! ```
//!
//! The terms wrap around, and their sum is still exact.

use cubecl::prelude::*;

use super::{Counts, RUN, Summary};
use crate::device::io::words::Codes;

#[cube]
pub(super) fn quad(counts: &Counts, #[comptime] index: usize) -> Codes {
    let bits = comptime![counts.fixed.bits];
    let mut quad = Codes::new(0u32);
    #[unroll]
    for side in 0..4usize {
        let at = comptime![4 * index + side];
        let mut difference = counts.own[at];
        if comptime![!(at * bits).is_multiple_of(32)] {
            difference -= counts.own[comptime![at - 1]] << comptime![bits as u32];
        }
        quad.insert(side, difference);
    }
    quad
}

#[cube]
pub(super) fn summary_quad(summary: &Summary) -> Codes {
    let mut quad = Codes::new(summary.grain);
    quad.insert(1usize, summary.total);
    quad
}

#[cube]
pub(super) fn summary(quads: &Sequence<Codes>) -> Summary {
    let quad = quads[comptime![RUN.cols / 4]];
    Summary { grain: quad.extract(0usize), total: quad.extract(1usize) }
}

/// Each row's sum of codes times counts.
#[cube]
pub(super) fn products(
    quads: &Sequence<Codes>,
    codes: &Array<u32>,
    #[comptime] rows: usize,
    #[comptime] bits: usize,
) -> Sequence<i32> {
    let mut sums = Array::<u32>::new(rows);
    // A count at a time, so that few are in registers.
    #[unroll]
    for i in 0..comptime![RUN.cols * rows] {
        let (col, row) = (comptime![i / rows], comptime![i % rows]);
        let word = codes[comptime![row * bits + col * bits / 32]];
        let difference = quads[comptime![col / 4]].extract(comptime![col % 4]);
        let term = (word >> comptime![(col * bits % 32) as u32]) * difference;
        sums[row] = if comptime![col == 0] { term } else { sums[row] + term };
    }
    let mut products = Sequence::<i32>::new();
    #[unroll]
    for row in 0..rows {
        products.push(i32::reinterpret(sums[row]));
    }
    products
}
