//! The part of the input row that a cube holds in shared memory.

use cubecl::prelude::*;

use super::fixed::{self, Fixed};
use crate::device::{
    io::{
        codec::Codec,
        input::Input,
        registers::{UVec4, Vec4},
    },
    matmul::{
        fma::sums::{ChunkSums, Tile},
        weight::{ChunkShape, ReadyChunks, Row, Weight},
    },
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct WindowShape {
    pub cols: usize,
    pub chunk: ChunkShape,
    /// The units of the cube.
    pub units: usize,
    /// `None` if it holds floats.
    pub fixed: Option<Fixed>,
}

impl WindowShape {
    pub fn chunks(self) -> usize {
        self.cols / self.chunk.cols
    }

    /// The vec4s that a unit converts together: its *share*.
    fn share_vec4s(self) -> usize {
        self.fixed.map_or(1, Fixed::share_vec4s)
    }

    /// The vec4s stored for each chunk. Fixed point takes one more, for the exponent and the total.
    fn chunk_vec4s(self) -> usize {
        self.chunk.cols / 4 + usize::from(self.fixed.is_some())
    }

    fn shares(self) -> usize {
        self.cols / (4 * self.share_vec4s())
    }

    fn turns(self) -> usize {
        self.shares().div_ceil(self.units)
    }

    /// Odd, so that neighbouring units store to different banks.
    fn pitch(self) -> usize {
        self.chunks() | 1
    }

    pub fn bytes(self) -> usize {
        16 * self.chunk_vec4s() * self.pitch()
    }
}

#[derive(CubeType)]
pub(super) struct Window {
    /// As `[vec4 of a chunk][chunk]`.
    vec4s: Shared<[UVec4]>,
    #[cube(comptime)]
    shape: WindowShape,
}

#[cube]
impl Window {
    pub fn new(#[comptime] shape: WindowShape) -> Window {
        Window { vec4s: Shared::new_slice(comptime![shape.bytes() / 16]), shape }
    }

    /// The first vec4 of this unit's share in a turn. Spare units repeat others.
    fn share(&self, #[comptime] turn: usize) -> usize {
        let shape = comptime![self.shape];
        (UNIT_POS_X as usize + comptime![turn * shape.units]) % comptime![shape.shares()]
            * comptime![shape.share_vec4s()]
    }

    /// Starts to load this unit's shares of the input from column `first` on.
    pub fn load<F: Float, N: Size>(
        &self,
        input: &Input<F, N>,
        row: usize,
        first: usize,
    ) -> Sequence<Vector<F, Const<4>>> {
        let vec4s = comptime![self.shape.share_vec4s()];
        let mut loaded = Sequence::new();
        #[unroll]
        for i in 0..comptime![self.shape.turns() * vec4s] {
            let index = self.share(comptime![i / vec4s]) + comptime![i % vec4s];
            loaded.push(input.vec4(row, first / 4 + index));
        }
        loaded
    }

    pub fn fill<F: Float>(&mut self, loaded: &Sequence<Vector<F, Const<4>>>) {
        let (shape, count) = (comptime![self.shape], comptime![self.shape.share_vec4s()]);
        let input_vec4s = comptime![shape.chunk.cols / 4];
        #[unroll]
        for turn in 0..comptime![shape.turns()] {
            let start = self.share(turn);
            let mut vec4s = Sequence::<Vec4>::new();
            #[unroll]
            for vec4 in 0..count {
                vec4s.push(Vec4::cast_from(loaded[comptime![turn * count + vec4]]));
            }
            let (chunk, first) = (start / input_vec4s, start % input_vec4s);
            if comptime![shape.fixed.is_some()] {
                let fixed_point = fixed::to_fixed_point(&vec4s, comptime![shape.fixed.unwrap()]);
                #[unroll]
                for vec4 in 0..count {
                    self.put(chunk, first + vec4, fixed_point.vec4(vec4));
                }
                // Each unit that has a share of the chunk writes the same.
                self.put(chunk, input_vec4s, fixed_point.summary_vec4());
            } else {
                self.put(chunk, first, UVec4::reinterpret(vec4s[0]));
            }
        }
    }

    fn put(&mut self, chunk: usize, index: usize, vec4: UVec4) {
        self.vec4s[index * comptime![self.shape.pitch()] + chunk] = vec4;
    }

    /// Adds the window's products with `chunks`, which are chunk `index` of each weight row.
    #[expect(clippy::too_many_arguments, reason = "a kernel's struct cannot hold references")]
    pub fn multiply<W: Size, S: Int>(
        &self,
        weight: &Weight<W, S>,
        codec: &Codec,
        rows: &Sequence<Row>,
        chunks: &ReadyChunks,
        index: usize,
        sums: &mut Array<f32>,
        #[comptime] tile: Tile,
    ) {
        let at = index % comptime![self.shape.chunks()];
        let mut held = Sequence::<UVec4>::new();
        #[unroll]
        for vec4 in 0..comptime![self.shape.chunk_vec4s()] {
            held.push(self.vec4s[comptime![vec4 * self.shape.pitch()] + at]);
        }
        if comptime![self.shape.fixed.is_some()] {
            let fixed = comptime![self.shape.fixed.unwrap()];
            fixed::multiply(&held, chunks, sums, tile.weight_rows, weight.format, fixed);
        } else {
            let mut chunk_sums = ChunkSums::new(weight, index, tile);
            #[unroll]
            for vec4 in 0..comptime![self.shape.chunk.cols / 4] {
                let mut inputs = Sequence::<Vec4>::new();
                inputs.push(Vec4::reinterpret(held[vec4]));
                chunk_sums.add(weight, codec, rows, chunks, &inputs, sums, vec4);
            }
            chunk_sums.add_to(weight, chunks, sums);
        }
    }
}
