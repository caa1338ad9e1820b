//! Staging a step's input: from global memory, through registers, into shared memory.
//!
//! There it is double-buffered, and in the order in which lanes read it:
//!
//! ```text
//! [buffer][tile of 8 rows][K-tile][part][vector of the chunk][lane] -> 4 pairs
//! ```
//!
//! An input that is not of the product's type is split into two *parts*: bf16 values whose sum is
//! within 2^-16 of it.

use cubecl::prelude::*;

use super::{
    kernel::Kernel,
    pairs::{Pair, first_of},
};
use crate::device::{
    io::{input::Input, registers::UVec4},
    matmul::routes::Routes,
};

#[derive(CubeType)]
pub(super) struct Stage<F: Float, N: Size> {
    loaded: Array<Vector<F, N>>,
    /// The input's row for each turn.
    rows: Sequence<usize>,
    shared: Shared<[UVec4]>,
    #[cube(comptime)]
    kernel: Kernel,
}

/// Where a K-tile is in shared memory.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct KTile {
    buffer: usize,
    index: usize,
}

/// The row and the piece of it that this unit moves in a turn. Spare units repeat others' work.
#[cube]
fn staged_piece(#[comptime] turn: usize, #[comptime] kernel: Kernel) -> (usize, usize) {
    let index = UNIT_POS as usize + comptime![turn * 32 * kernel.tile.planes()];
    let pieces = comptime![kernel.row_pieces()];
    (index / pieces % comptime![kernel.staged_rows()], index % pieces)
}

#[cube]
impl<F: Float, N: Size> Stage<F, N> {
    pub fn new(routes: &Routes, input_tile: usize, #[comptime] kernel: Kernel) -> Stage<F, N> {
        let width = N::value().comptime();
        let mut shared = Shared::<[UVec4]>::new_slice(comptime![2 * kernel.buffer_size()]);
        if comptime![kernel.scaling.is_diagonal()] {
            // Lanes off the diagonal read zeros, from the first vector of the gap after each row.
            let gaps = comptime![2 * kernel.buffer_size() / kernel.pitch()];
            let units = comptime![32 * kernel.tile.planes()];
            #[unroll]
            for turn in 0..comptime![gaps.div_ceil(units)] {
                let gap = (UNIT_POS as usize + comptime![turn * units]) % gaps;
                shared[gap * comptime![kernel.pitch()] + comptime![4 * kernel.staged_rows()]] =
                    UVec4::new(0u32);
            }
        }
        let loaded = Array::new(comptime![kernel.turns() * kernel.piece_cols() / width]);
        let mut rows = Sequence::<usize>::new();
        #[unroll]
        for turn in 0..comptime![kernel.turns()] {
            let (row, _) = staged_piece(turn, kernel);
            rows.push(routes.input_row(input_tile, row));
        }
        Stage::<F, N> { loaded, rows, shared, kernel }
    }

    pub fn load(&mut self, input: &Input<F, N>, step: usize) {
        let kernel = comptime![self.kernel];
        let width = N::value().comptime();
        let vectors = comptime![kernel.piece_cols() / width];
        #[unroll]
        for turn in 0..comptime![kernel.turns()] {
            let (_, piece) = staged_piece(turn, kernel);
            let first = (step * comptime![kernel.row_pieces()] + piece) * vectors;
            #[unroll]
            for i in 0..vectors {
                self.loaded[comptime![turn * vectors + i]] =
                    input.vector(self.rows[turn], first + i);
            }
        }
    }

    /// Pair `index` of the piece that was loaded in a turn.
    fn pair<A: Float>(
        &self,
        #[comptime] turn: usize,
        #[comptime] index: usize,
        #[comptime] part: usize,
    ) -> u32 {
        let (kernel, width) = (comptime![self.kernel], N::value().comptime());
        let gap = comptime![kernel.pairing.gap()];
        let mut pair = Pair::<A>::empty();
        #[unroll]
        for component in 0..2usize {
            let at = comptime![turn * kernel.piece_cols() + first_of(index, gap) + component * gap];
            let value = self.loaded[comptime![at / width]].extract(comptime![at % width]);
            pair.insert(component, part_of::<F, A>(value, part, kernel.parts));
        }
        u32::reinterpret(pair)
    }

    /// Stores what was loaded, in pairs. A barrier must follow.
    pub fn share<A: Float>(&mut self, step: usize) {
        let buffer = step % 2 * comptime![self.kernel.buffer_size()];
        let kernel = comptime![self.kernel];
        let (count, vectors) = (comptime![kernel.piece_cols() / 8], comptime![kernel.vectors()]);
        #[unroll]
        for turn in 0..comptime![kernel.turns()] {
            let (row, piece) = staged_piece(turn, kernel);
            let (chunk, vector) = (piece * count / vectors, piece * count % vectors);
            let first = buffer
                + row / 8 * comptime![kernel.tile_size()]
                + chunk / 4 * comptime![kernel.k_tile_size()]
                + vector * comptime![kernel.pitch()]
                + (row % 8 * 4 + chunk % 4);
            #[unroll]
            for i in 0..comptime![kernel.parts * count] {
                let (part, in_piece) = (comptime![i / count], comptime![i % count]);
                let mut words = UVec4::empty();
                #[unroll]
                for word in 0..4usize {
                    words.insert(word, self.pair::<A>(turn, comptime![4 * in_piece + word], part));
                }
                self.shared[first + comptime![(part * vectors + in_piece) * kernel.pitch()]] =
                    words;
            }
        }
    }

    /// One of this plane's K-tiles.
    pub fn k_tile(&self, step: usize, #[comptime] slot: usize) -> KTile {
        let tile = comptime![self.kernel.tile];
        KTile {
            buffer: step % 2 * comptime![self.kernel.buffer_size()],
            index: UNIT_POS_Y as usize / tile.across + comptime![slot * tile.along],
        }
    }

    /// Four pairs of one of this plane's tiles.
    pub fn read(
        &self,
        k_tile: KTile,
        #[comptime] tile: usize,
        #[comptime] part: usize,
        #[comptime] vector: usize,
    ) -> UVec4 {
        let kernel = comptime![self.kernel];
        let lane = UNIT_POS_X as usize;
        let lane_offset = if comptime![kernel.scaling.is_diagonal()] {
            let (chunk, row) = (lane % 4, lane / 4 % 2);
            let rows = comptime![kernel.staged_rows()];
            select(lane / 8 == chunk, row * 4 + chunk, comptime![4 * rows]).min(comptime![4 * rows])
        } else {
            lane
        };
        self.shared[lane_offset
            + k_tile.index * comptime![kernel.k_tile_size()]
            + k_tile.buffer
            + comptime![
                tile * kernel.tile_size() + (part * kernel.vectors() + vector) * kernel.pitch()
            ]]
    }
}

#[cube]
fn part_of<F: Float, A: Float>(value: F, #[comptime] part: usize, #[comptime] parts: usize) -> A {
    if comptime![parts == 1] {
        A::cast_from(value)
    } else {
        let wide = f32::cast_from(value);
        // Truncated, not rounded, so that the largest floats stay finite.
        let high = f32::reinterpret(u32::reinterpret(wide) & 0xffff_0000u32);
        A::cast_from(if comptime![part == 0] {
            high
        } else {
            select(wide == high, 0.0f32, wide - high)
        })
    }
}
