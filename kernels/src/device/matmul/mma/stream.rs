//! A lane's weights, which are loaded a step ahead of their use.

use cubecl::prelude::*;

use super::tile::Tile;
use crate::device::matmul::weight::{Chunks, ReadyChunks, Row, Weight};

#[derive(CubeType)]
pub(super) struct WeightStream {
    rows: Sequence<Row>,
    /// For each of a step's K-tiles.
    next: Sequence<Chunks>,
    /// The lane's first chunk within a step.
    lane_chunk: usize,
    #[cube(comptime)]
    tile: Tile,
}

#[cube]
impl WeightStream {
    /// Starts to load the first step.
    pub fn new<W: Size, S: Int>(
        weight: &Weight<W, S>,
        rows: Sequence<Row>,
        lane_chunk: usize,
        first_step: usize,
        #[comptime] tile: Tile,
    ) -> WeightStream {
        let mut next = Sequence::<Chunks>::new();
        #[unroll]
        for _slot in 0..tile.depth {
            next.push(Chunks::new(weight, comptime![2 * tile.weights]));
        }
        let mut stream = WeightStream { rows, next, lane_chunk, tile };
        stream.load(weight, first_step);
        stream
    }

    fn chunk(&self, step: usize, #[comptime] slot: usize) -> usize {
        step * comptime![4 * self.tile.k_tiles()]
            + self.lane_chunk
            + comptime![4 * self.tile.along * slot]
    }

    pub fn load<W: Size, S: Int>(&mut self, weight: &Weight<W, S>, step: usize) {
        #[unroll]
        for slot in 0..comptime![self.tile.depth] {
            let index = self.chunk(step, slot);
            self.next.index_mut(slot).load(weight, &self.rows, index);
        }
    }

    /// The chunks that were last loaded, which must be those of `step`.
    pub fn arrived<W: Size, S: Int>(
        &self,
        weight: &Weight<W, S>,
        step: usize,
    ) -> Sequence<ReadyChunks> {
        let mut ready = Sequence::<ReadyChunks>::new();
        #[unroll]
        for slot in 0..comptime![self.tile.depth] {
            ready.push(self.next.index(slot).arrived(weight, &self.rows, self.chunk(step, slot)));
        }
        ready
    }
}
