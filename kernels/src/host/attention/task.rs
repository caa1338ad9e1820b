//! What both ways of attending work with.

use std::ops::Range;

use crate::{
    Packed,
    host::{elementwise::tiling::GivenTile, runtime::memory::Aligned},
    layers::attention::TILE_POSITIONS,
};

pub(super) const KEYS: usize = 0;
pub(super) const VALUES: usize = 1;

pub(super) struct Query<'a> {
    /// The query, and in the end its result.
    pub head: &'a mut [f32],
    pub seen: Range<usize>,
}

/// The positions that any of these queries sees, and the tiles that have them.
pub(super) fn seen_by(queries: &[Query<'_>]) -> (Range<usize>, Range<usize>) {
    let start = queries.iter().map(|query| query.seen.start).min().unwrap_or(0);
    let end = queries.iter().map(|query| query.seen.end).max().unwrap_or(0);
    (start..end, start / TILE_POSITIONS..end.div_ceil(TILE_POSITIONS))
}

/// The cached keys and values of one head of one sequence.
pub(super) struct Task<'a> {
    cache: &'a [Packed<&'a [u32]>; 2],
    decoders: [GivenTile<'a>; 2],
    first_tile: usize,
    decoded: Aligned,
}

impl<'a> Task<'a> {
    pub fn new(
        cache: &'a [Packed<&'a [u32]>; 2],
        decoders: [GivenTile<'a>; 2],
        first_tile: usize,
    ) -> Self {
        Self { cache, decoders, first_tile, decoded: Aligned::new(cache[KEYS].layout.cols()) }
    }

    /// A tile of the [`KEYS`] or the [`VALUES`], as a head for each of its positions.
    pub fn decode(&mut self, which: usize, tile: usize) -> &[f32] {
        self.decoders[which].decode_row(
            self.cache[which].codes,
            self.first_tile + tile,
            &mut self.decoded,
        );
        &self.decoded
    }
}
