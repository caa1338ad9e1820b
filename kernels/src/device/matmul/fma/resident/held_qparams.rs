//! Each weight row's qparams for a whole window, spread over a team's lanes.
//!
//! Loading a row's scales all at once is faster than loading a few in each pass.

use cubecl::prelude::*;

use crate::{
    device::matmul::weight::{Chunks, ReadyChunks, Row, Weight},
    format::{ZeroKind, qparams::QParams},
};

/// The columns of a group, which must all be in one block. A K-tile here is a group for each lane.
pub(super) const GROUP_COLS: usize = 128;

#[derive(CubeType)]
pub(super) struct HeldQParams {
    /// Those of this lane's group, by row and then by K-tile.
    qparams: Sequence<QParams>,
    #[cube(comptime)]
    k_tiles: usize,
    #[cube(comptime)]
    lanes: usize,
}

#[cube]
impl HeldQParams {
    /// Loads `k_tiles` K-tiles' qparams, from column `first` on.
    pub fn load<W: Size, S: Int>(
        weight: &Weight<W, S>,
        rows: &Sequence<Row>,
        first: usize,
        #[comptime] k_tiles: usize,
        #[comptime] lanes: usize,
    ) -> HeldQParams {
        let mut qparams = Sequence::<QParams>::new();
        #[unroll]
        for i in 0..comptime![rows.len() * k_tiles] {
            let group = UNIT_POS_X as usize % lanes + comptime![i % k_tiles * lanes];
            qparams.push(weight.qparams(rows[comptime![i / k_tiles]], first + group * GROUP_COLS));
        }
        HeldQParams { qparams, k_tiles, lanes }
    }

    /// The chunks that were loaded at `index`, with these qparams if any are held.
    pub fn arrived<W: Size, S: Int>(
        &self,
        weight: &Weight<W, S>,
        rows: &Sequence<Row>,
        loaded: &Chunks,
        index: usize,
    ) -> ReadyChunks {
        let chunks = loaded.arrived_times(weight, rows, index, 1u32);
        if comptime![self.k_tiles > 0] {
            ReadyChunks { codes: chunks.codes, qparams: self.at(weight, index) }
        } else {
            chunks
        }
    }

    /// Each row's qparams for chunk `index`. All lanes must ask within the same K-tile.
    fn at<W: Size, S: Int>(&self, weight: &Weight<W, S>, index: usize) -> Sequence<QParams> {
        let group = index / comptime![GROUP_COLS / weight.chunk.cols];
        let k_tile = group / self.lanes % self.k_tiles;
        let owner = (UNIT_POS_PLANE as usize / self.lanes * self.lanes + group % self.lanes) as u32;
        let mut qparams = Sequence::<QParams>::new();
        #[unroll]
        for row in 0..comptime![self.qparams.len() / self.k_tiles] {
            let first = self.qparams[comptime![row * self.k_tiles]];
            let mut scale = first.scale;
            let mut zero_point = first.zero_point;
            #[unroll]
            for other in 1..self.k_tiles {
                let held = self.qparams[comptime![row * self.k_tiles + other]];
                scale = select(k_tile == other, held.scale, scale);
                zero_point = select(k_tile == other, held.zero_point, zero_point);
            }
            if comptime![weight.format.zero_point == ZeroKind::Implied] {
                zero_point = first.zero_point;
            } else {
                zero_point = plane_shuffle(zero_point, owner);
            }
            qparams.push(QParams { scale: plane_shuffle(scale, owner), zero_point });
        }
        qparams
    }
}
