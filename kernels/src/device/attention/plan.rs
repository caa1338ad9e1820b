//! How queries and keys are divided among teams.

use cubecl::prelude::*;

use super::head::HeadShape;
use crate::{
    AttentionLayer,
    device::launch::teams::{processors, widest_team},
    layers::attention::SHORT_CONTEXT,
};

/// How many query values a lane has registers for.
const HELD_VALUES: usize = 32;
/// With up to this many queries for each multiprocessor, the teams of a cube share their queries
/// and divide the keys. With more, each team takes different queries.
const FEW_QUERIES: usize = 8;
const MOST_SPLITS: usize = 32;

/// What the kernels are compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tile {
    pub head: HeadShape,
    /// The queries of a team. They share a key head.
    pub queries: usize,
    /// The keys that a team loads at once: a power of two, and no more than its lanes.
    pub keys: usize,
    /// How many teams work on the same queries: one, or all of a cube.
    pub sharers: usize,
    /// The units that can exchange values without a barrier.
    pub plane: usize,
    pub units: usize,
    /// The size of the Hadamard rotation that the values are stored under.
    pub value_hadamard_size: usize,
}

impl Tile {
    pub fn planes(self) -> usize {
        self.units / self.plane
    }

    fn shared_bytes(self) -> usize {
        4 * self.planes() * self.queries * (self.head.size() + 2)
    }

    /// The same tile in a cube of up to `planes` planes, whose teams all share their queries.
    pub fn shared_by(self, client: &Client, planes: usize) -> Self {
        let hardware = &client.properties().hardware;
        // A codebook's table takes up to 2 KB, for the keys and for the values.
        let fits = |tile: &Self| {
            tile.units <= hardware.max_units_per_cube as usize
                && tile.shared_bytes() + 4096 <= hardware.max_shared_memory_size
        };
        let sizes = (1..=planes.ilog2()).rev().map(|level| self.plane << level);
        let mut tiles = sizes.map(|units| Self { units, sharers: units / self.head.lanes, ..self });
        tiles.find(|tile| fits(tile) && tile.sharers >= tile.queries).unwrap_or(self)
    }
}

/// The units of a cube whose teams do not work together.
pub(super) fn loose_units(client: &Client) -> usize {
    client.properties().hardware.num_cpu_cores.map_or(128, |cores| cores as usize)
}

pub(super) struct Plan {
    pub tile: Tile,
    /// How many cubes divide the keys of the same queries. If several do, a further launch merges
    /// them.
    pub splits: usize,
}

impl Plan {
    /// The sizes are those that were fastest on Hopper cards.
    pub fn new(client: &Client, layer: &AttentionLayer) -> Self {
        let head = HeadShape::new(client, layer.cache.head_size());
        let held_heads = (HELD_VALUES / head.held()).max(1);
        let keys = |heads: usize| (1 << heads.ilog2()).min(head.lanes);
        let sharing = layer.tokens * layer.group();
        let loose = Tile {
            head,
            queries: sharing.div_ceil(sharing.div_ceil(held_heads)),
            keys: keys(held_heads),
            sharers: 1,
            plane: widest_team(client),
            units: loose_units(client),
            value_hadamard_size: layer.cache.hadamard_sizes()[1],
        };
        let (queries, processors) = (layer.all_tokens() * layer.query_heads, processors(client));
        let on_cpu = client.properties().hardware.num_cpu_cores.is_some();
        if on_cpu || queries > FEW_QUERIES * processors {
            return Self { tile: loose, splits: 1 };
        }
        if layer.longest.min(layer.window) <= SHORT_CONTEXT {
            // This few keys stay in the GPU's cache, so each query can read them in a separate
            // cube.
            return Self { tile: Tile { queries: 1, ..loose }.shared_by(client, 16), splits: 1 };
        }
        let tile = Tile { keys: keys(2 * held_heads), ..loose }.shared_by(client, 8);
        let cubes = layer.cache.sequences() * layer.cache.heads() * sharing.div_ceil(tile.queries);
        Self { tile, splits: (processors / cubes).clamp(1, MOST_SPLITS) }
    }
}
