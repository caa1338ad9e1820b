//! A step's input, on its way through registers into shared memory.
//!
//! There it lies in the order of the lanes, in two buffers that steps use in turn:
//!
//! ```text
//! [buffer][tile of 8 rows][span][part][vector of the run][lane] -> 4 pairs
//! ```
//!
//! An input that is not of the product's type has two parts, bf16 values whose sum is within 2^-16 of it.

use cubecl::prelude::*;

use super::{
    pairs::{Pair, first_of},
    plan::{Kernel, Scaling},
};
use crate::device::{matmul::Input, words::Fields};

impl Kernel {
    /// The columns that a unit pairs up at a time.
    fn chunk(self) -> usize {
        (2 * self.pairing.gap()).max(8)
    }

    fn row_chunks(self) -> usize {
        self.tile.spans() * 4 * self.run.cols / self.chunk()
    }

    fn staged_rows(self) -> usize {
        match self.scaling {
            Scaling::Runs { rows } => rows,
            _ => self.tile.input_rows(),
        }
    }

    /// The chunks that each unit moves in a step.
    fn turns(self) -> usize {
        (self.staged_rows() * self.row_chunks()).div_ceil(32 * self.tile.planes())
    }

    pub(super) fn vectors(self) -> usize {
        self.run.cols / 8
    }

    /// The lanes, and a gap that keeps neighbouring units' stores in different banks.
    fn pitch(self) -> usize {
        4 * self.staged_rows().min(8) + (8 / self.vectors()).clamp(1, 4)
    }

    fn span_size(self) -> usize {
        self.parts * self.vectors() * self.pitch()
    }

    fn tile_size(self) -> usize {
        self.tile.spans() * self.span_size()
    }

    /// In vectors of 16 bytes.
    pub(super) fn buffer_size(self) -> usize {
        self.staged_rows().div_ceil(8) * self.tile_size()
    }
}

#[derive(CubeType)]
pub(super) struct Stage<F: Float, N: Size> {
    loaded: Array<Vector<F, N>>,
    shared: Shared<[Fields]>,
    #[cube(comptime)]
    kernel: Kernel,
}

/// The row and the chunk of it that this unit moves in a turn. Spare units repeat others' work.
#[cube]
fn own_chunk(#[comptime] turn: usize, #[comptime] kernel: Kernel) -> (usize, usize) {
    let index = UNIT_POS as usize + comptime![turn * 32 * kernel.tile.planes()];
    let chunks = comptime![kernel.row_chunks()];
    (index / chunks % comptime![kernel.staged_rows()], index % chunks)
}

#[cube]
impl<F: Float, N: Size> Stage<F, N> {
    pub fn new(#[comptime] kernel: Kernel) -> Stage<F, N> {
        let width = N::value().comptime();
        let mut shared = Shared::<[Fields]>::new_slice(comptime![2 * kernel.buffer_size()]);
        if comptime![kernel.scaling.is_diagonal()] {
            // The lanes off the diagonal read each gap's first vector.
            let gaps = comptime![2 * kernel.buffer_size() / kernel.pitch()];
            let units = comptime![32 * kernel.tile.planes()];
            #[unroll]
            for turn in 0..comptime![gaps.div_ceil(units)] {
                let gap = (UNIT_POS as usize + comptime![turn * units]) % gaps;
                shared[gap * comptime![kernel.pitch()] + comptime![4 * kernel.staged_rows()]] =
                    Fields::new(0u32);
            }
        }
        let loaded = Array::new(comptime![kernel.turns() * kernel.chunk() / width]);
        Stage::<F, N> { loaded, shared, kernel }
    }

    pub fn load(&mut self, input: &Input<F, N>, first_row: usize, step: usize) {
        let kernel = comptime![self.kernel];
        let width = N::value().comptime();
        let vectors = comptime![kernel.chunk() / width];
        #[unroll]
        for turn in 0..comptime![kernel.turns()] {
            let (row, chunk) = own_chunk(turn, kernel);
            let first = (step * comptime![kernel.row_chunks()] + chunk) * vectors;
            #[unroll]
            for i in 0..vectors {
                self.loaded[comptime![turn * vectors + i]] =
                    input.vector(first_row + row, first + i);
            }
        }
    }

    /// Stores what was loaded, in pairs. A barrier must follow.
    pub fn share<A: Float>(&mut self, step: usize) {
        let kernel = comptime![self.kernel];
        let width = N::value().comptime();
        let (count, gap) = (comptime![kernel.chunk() / 8], comptime![kernel.pairing.gap()]);
        let vectors = comptime![kernel.vectors()];
        #[unroll]
        for turn in 0..comptime![kernel.turns()] {
            let (row, chunk) = own_chunk(turn, kernel);
            let (run, vector) = (chunk * count / vectors, chunk * count % vectors);
            let first = step % 2 * comptime![kernel.buffer_size()]
                + row / 8 * comptime![kernel.tile_size()]
                + run / 4 * comptime![kernel.span_size()]
                + vector * comptime![kernel.pitch()]
                + (row % 8 * 4 + run % 4);
            #[unroll]
            for i in 0..comptime![kernel.parts * count] {
                let (part, own) = (comptime![i / count], comptime![i % count]);
                let mut words = Fields::empty();
                #[unroll]
                for word in 0..4usize {
                    let mut pair = Pair::<A>::empty();
                    #[unroll]
                    for side in 0..2usize {
                        let at = comptime![
                            turn * kernel.chunk() + first_of(4 * own + word, gap) + side * gap
                        ];
                        let value =
                            self.loaded[comptime![at / width]].extract(comptime![at % width]);
                        pair.insert(side, part_of::<F, A>(value, part, kernel.parts));
                    }
                    words.insert(word, u32::reinterpret(pair));
                }
                self.shared[first + comptime![(part * vectors + own) * kernel.pitch()]] = words;
            }
        }
    }

    /// Where this lane's share of a span starts.
    pub fn span(&self, step: usize, #[comptime] slot: usize) -> usize {
        let kernel = comptime![self.kernel];
        let tile = comptime![kernel.tile];
        let (lane, plane) = (UNIT_POS_X as usize, UNIT_POS_Y as usize);
        let own = if comptime![kernel.scaling.is_diagonal()] {
            let (run, row) = (lane % 4, lane / 4 % 2);
            let rows = comptime![kernel.staged_rows()];
            select(lane / 8 == run, row * 4 + run, comptime![4 * rows]).min(comptime![4 * rows])
        } else {
            lane
        };
        let span = plane / tile.across + comptime![slot * tile.along];
        own + span * comptime![kernel.span_size()] + step % 2 * comptime![kernel.buffer_size()]
    }

    /// Four pairs of one of this plane's tiles.
    pub fn read(
        &self,
        span: usize,
        #[comptime] tile: usize,
        #[comptime] part: usize,
        #[comptime] vector: usize,
    ) -> Fields {
        let kernel = comptime![self.kernel];
        self.shared[span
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
        // Cut, not rounded, so that the largest floats stay finite.
        let high = f32::reinterpret(u32::reinterpret(wide) & 0xffff_0000u32);
        A::cast_from(if comptime![part == 0] {
            high
        } else {
            select(wide == high, 0.0f32, wide - high)
        })
    }
}
