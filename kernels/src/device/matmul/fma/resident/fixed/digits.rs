//! Counts as three signed bytes, their digits, for devices that multiply four bytes at once.
//!
//! One mask takes four fields from a word, and the four counts that meet those fill a quad:
//!
//! ```text
//! | low digits | middle digits | high digits | the run's grain, or in odd quads its total |
//! ```

use cubecl::prelude::*;

use super::{Counts, RUN, Summary};
use crate::{device::io::words::Fields, format::bits::mask};

const DIGITS: usize = 3;
/// Added to a count, this leaves its digits in its bytes, the lower two raised by 128.
const RAISE: u32 = 0x8080;

/// A word's quads are for the fields at each place in its bytes in turn.
#[cube]
pub(super) fn quad(counts: &Counts, #[comptime] index: usize) -> Fields {
    let (places, summary) = (comptime![8 / counts.fixed.bits], &counts.summary);
    let first = comptime![index / places * 4 * places + index % places];
    let mut quad =
        Fields::new(if comptime![index.is_multiple_of(2)] { summary.grain } else { summary.total });
    #[unroll]
    for digit in 0..DIGITS {
        let mut word = comptime![(RAISE >> (8 * digit) & 0xff) * 0x0101_0101].runtime();
        #[unroll]
        for byte in 0..4usize {
            let raised = counts.own[comptime![first + byte * places]] + RAISE;
            word ^= ((raised >> comptime![8 * digit as u32]) & 0xff) << comptime![8 * byte as u32];
        }
        quad.insert(digit, word);
    }
    quad
}

#[cube]
pub(super) fn summary(quads: &Sequence<Fields>) -> Summary {
    Summary { grain: quads[0].extract(DIGITS), total: quads[1].extract(DIGITS) }
}

/// Each row's sum of fields times counts.
#[cube]
pub(super) fn products(
    quads: &Sequence<Fields>,
    codes: &Array<u32>,
    #[comptime] rows: usize,
    #[comptime] bits: usize,
) -> Sequence<i32> {
    let places = comptime![8 / bits];
    let mut dots = Array::<i32>::new(comptime![rows * DIGITS]);
    // A quad at a time, so that few are in registers.
    #[unroll]
    for i in 0..comptime![RUN.cols / 4 * rows * DIGITS] {
        let (quad, at) = (comptime![i / (rows * DIGITS)], comptime![i % (rows * DIGITS)]);
        let word = codes[comptime![at / DIGITS * bits + quad / places]];
        let lowered = word >> comptime![(quad % places * bits) as u32];
        let fields = i32::reinterpret(lowered & comptime![mask(bits) * 0x0101_0101]);
        let digits = i32::reinterpret(quads[quad].extract(comptime![at % DIGITS]));
        dots[at] =
            dp4a(fields, digits, if comptime![quad == 0] { 0i32.runtime() } else { dots[at] });
    }
    let mut products = Sequence::<i32>::new();
    #[unroll]
    for row in 0..rows {
        let mut sum = 0i32;
        #[unroll]
        for digit in 0..DIGITS {
            sum += dots[comptime![row * DIGITS + digit]] * comptime![1i32 << (8 * digit)];
        }
        products.push(sum);
    }
    products
}
