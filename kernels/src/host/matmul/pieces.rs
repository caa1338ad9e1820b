//! What the matmuls for a few input rows share: they stream the weight a piece at a time.

use std::{
    cell::Cell,
    ops::{Range, RangeInclusive},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytemuck::cast;
use pulp::Simd;

use super::Operands;
use crate::host::{
    runtime::pool,
    simd::lanes::{load, permute},
};

/// How far ahead of its use memory is asked for the weight.
pub(super) const AHEAD_BYTES: usize = 6144;
/// The words of a piece: enough to repay starting it, and few enough to stay in cache for the next input row.
const PIECE_WORDS: RangeInclusive<usize> = 1 << 11..=1 << 14;

thread_local! {
    /// A piece's scales and zero points. A piece is too short to pay for allocating them.
    static QPARAMS: Cell<[Vec<f32>; 2]> = Cell::default();
}

/// Calls `multiply` on all threads with each piece of rows, and with room for its qparams. All but the
/// last have a multiple of `unit` rows.
pub(super) fn for_pieces(
    Operands { weight, rows, .. }: &Operands<'_>,
    unit: usize,
    multiply: impl Fn(Range<usize>, &mut [Vec<f32>; 2]) + Sync,
) {
    let row_words = weight.layout.row_words();
    let words = (rows.len() * row_words / (16 * pool::threads()))
        .clamp(*PIECE_WORDS.start(), *PIECE_WORDS.end());
    let piece = (words / row_words).max(1).next_multiple_of(unit);
    // Each thread goes through its own share, so that what it prefetches is its own next piece. It
    // then helps with the others' shares.
    let shares = pool::threads().min(rows.len().div_ceil(piece));
    let share_rows = rows.len().div_ceil(shares).next_multiple_of(unit);
    let start_of = |share: usize| rows.start + share * share_rows;
    let cursors: Vec<_> = (0..shares).map(|share| Cursor(start_of(share).into())).collect();
    pool::run(shares, &|first| {
        let mut held = QPARAMS.take();
        for share in (first..shares).chain(0..first) {
            let end = rows.end.min(start_of(share + 1));
            let starts = std::iter::repeat_with(|| cursors[share].0.fetch_add(piece, Relaxed));
            for start in starts.take_while(|&start| start < end) {
                multiply(start..end.min(start + piece), &mut held);
            }
        }
        QPARAMS.set(held);
    });
}

/// The next row of a share, on a cache line of its own.
#[repr(align(64))]
struct Cursor(AtomicUsize);

/// The scale or zero point of each lane's block, or without `blocks` the first.
#[inline(always)]
pub(super) fn of_lanes<S: Simd>(simd: S, qparams: &[f32], blocks: Option<S::u32s>) -> S::f32s {
    match blocks {
        Some(blocks) => cast(permute(simd, load(qparams), blocks)),
        None => simd.splat_f32s(qparams[0]),
    }
}
