//! How a cube divides its work.

use crate::{
    Layout,
    device::matmul::{routes::Batch, weight::ChunkShape},
};

/// The work of a plane, and how the planes of a cube are arranged.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Tile {
    /// A plane's tiles of 16 weight rows.
    pub weights: usize,
    /// A plane's tiles of 8 input rows.
    pub inputs: usize,
    /// A plane's K-tiles in a step.
    pub depth: usize,
    /// How many planes divide the weight rows.
    pub across: usize,
    /// How many planes divide the K-tiles.
    pub along: usize,
    /// The steps of the input that the ring of Hopper's warpgroups holds. Planes that multiply alone
    /// have none.
    pub buffers: usize,
}

impl Tile {
    pub fn uses_warpgroups(self) -> bool {
        self.buffers > 0
    }

    pub fn steps(self, chunk: ChunkShape, layout: &Layout) -> usize {
        layout.cols().div_ceil(4 * chunk.cols * self.k_tiles())
    }

    /// Those that have work.
    pub fn cubes(self, batch: Batch<'_>) -> usize {
        batch.busy_tiles(self.input_rows()) * batch.outputs.div_ceil(self.weight_rows())
    }

    pub fn planes(self) -> usize {
        self.across * self.along
    }

    pub fn weight_rows(self) -> usize {
        16 * self.weights * self.across
    }

    pub fn input_rows(self) -> usize {
        8 * self.inputs
    }

    pub fn k_tiles(self) -> usize {
        self.depth * self.along
    }

    /// Four more than a row, so that the lanes of a store fall into different banks.
    pub fn sums_pitch(self) -> usize {
        self.weight_rows() + 4
    }

    /// The floats of shared memory that `store_sums` takes.
    pub fn sums_size(self) -> usize {
        self.along * 8 * self.sums_pitch()
    }
}
