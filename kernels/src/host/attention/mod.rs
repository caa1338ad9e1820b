//! Attention over a packed cache. A task takes some queries that share a key head, and decodes each
//! tile of its keys and values once for all of them.

mod few;
mod many;
mod task;

use std::sync::Mutex;

use pulp::Arch;

use self::task::{Query, Task};
use super::{elementwise::tiling::GivenTile, runtime::pool};
use crate::{
    AttentionLayer, Packed,
    layers::attention::{TILE_POSITIONS, append::restore},
};

/// Enough to repay decoding, and whole vectors on every instruction set.
const TASK_QUERIES: usize = 48;
/// From this many, a query in each lane is faster than a dot product for each.
const FEWEST_IN_LANES: usize = 12;

/// Replaces each of the queries in `heads` with its mix of the values.
pub(super) fn attend(
    arch: Arch,
    layer: &AttentionLayer,
    positions: &[i32],
    cache: &[Packed<&[u32]>; 2],
    heads: &mut [f32],
) {
    let mut shared: Vec<Vec<Query<'_>>> = Vec::new();
    shared.resize_with(layer.cache.sequences() * layer.cache.heads(), Vec::new);
    for (index, head) in heads.chunks_mut(layer.cache.head_size()).enumerate() {
        let (token, key_head) =
            (index / layer.query_heads, index % layer.query_heads / layer.group());
        if let Some(position) = layer.position(positions[token]) {
            let seen = layer.first_seen(position)..position + 1;
            shared[token / layer.tokens * layer.cache.heads() + key_head]
                .push(Query { head, seen });
        }
    }
    let mut tasks = Vec::new();
    for (index, queries) in shared.iter_mut().enumerate() {
        let first_tile = index * layer.cache.slots() / TILE_POSITIONS;
        // The latest queries see the most, so they go first and the threads end together.
        tasks.extend(
            queries.rchunks_mut(TASK_QUERIES).map(|queries| (first_tile, Mutex::new(queries))),
        );
    }
    pool::run(tasks.len(), &|index| {
        let (first_tile, queries) = &tasks[index];
        let queries = &mut queries.lock().expect("no other task takes this lock");
        let decoders = cache.each_ref().map(|packed| GivenTile::decoder(arch, packed.qparams()));
        let task = &mut Task::new(cache, decoders, *first_tile);
        if queries.len() < FEWEST_IN_LANES {
            arch.dispatch(few::Attend { task, queries });
        } else {
            arch.dispatch(many::Attend { task, queries });
        }
        queries.iter_mut().for_each(|query| restore(layer, query.head));
    });
}
