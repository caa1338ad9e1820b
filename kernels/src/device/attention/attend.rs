//! Attention itself: scores, softmax and the weighted sum, with keys and values decoded in
//! registers.

use cubecl::{
    calculate_cube_count_elemwise, ir::FloatKind, prelude::*, server::Handle,
    std::tensor::TensorHandle,
};

use super::{
    append::Appended,
    cache::{Loaded, Source, Storage, bind_source_of},
    flags::{Flags, bind_flags},
    head::{Head, Levels},
    plan::{Plan, Tile},
    softmax::{Mix, UNSEEN, merge_teams},
};
use crate::{
    AttentionLayer, Packed,
    device::{
        io::{codec::Codec, registers::Vec4},
        launch::{
            geometry::{Divisor, divisor},
            operand::{bind_tensor, new_tensor},
            teams::team_max,
        },
    },
};

/// The work is cut by sequence, key head, tile of queries and split, in that order.
#[derive(CubeLaunch, CubeType)]
struct Work {
    flags: Flags,
    count: usize,
    key_heads: Divisor,
    tiles: Divisor,
    splits: Divisor,
    group: Divisor,
    tokens: usize,
    capacity: usize,
    slots: usize,
    window: usize,
}

#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Query {
    /// Its index among the query heads of all tokens.
    index: usize,
    /// It sees the positions from `start` up to `end`, which for padding are both 0.
    start: usize,
    end: usize,
    /// Spare queries repeat the last, and store nothing.
    exists: bool,
}

crate::macros::copied_on_deref!(QueryExpand);

#[cube]
impl Work {
    /// Query `index` of those that share a key head. They are ordered by token, then by query head.
    fn query(&self, shared: usize, index: usize, exists: bool) -> Query {
        let (sequence, key_head) = self.key_heads.div_mod(shared);
        let count = self.tokens * self.group.value;
        let (in_sequence, member) = self.group.div_mod(index.min(count - 1));
        let token = sequence * self.tokens + in_sequence;
        let position = self.flags.position(token);
        let end = select(position < self.capacity, position + 1, 0usize);
        Query {
            index: (token * self.key_heads.value + key_head) * self.group.value + member,
            start: end.max(self.window) - self.window,
            end,
            exists: exists && index < count,
        }
    }
}

/// The query's dot product with key `lane % keys`. Each shuffle halves the number of sums that a
/// lane holds, which takes far fewer shuffles than giving every lane every product.
#[cube]
fn lane_score(keys: &Sequence<Levels>, query: &Head, #[comptime] tile: Tile) -> f32 {
    let mut sums = Array::<f32>::new(tile.keys);
    #[unroll]
    for i in 0..tile.keys {
        sums[i] = keys.index(i).partial_dot(query);
    }
    #[unroll]
    for level in 0..comptime![tile.head.lanes.ilog2()] {
        let (other, held) = (comptime![1u32 << level], comptime![tile.keys >> level]);
        if comptime![held > 1] {
            let is_odd = UNIT_POS_X & other != 0;
            #[unroll]
            for i in 0..comptime![held / 2] {
                let (even, odd) = (sums[comptime![2 * i]], sums[comptime![2 * i + 1]]);
                let given = plane_shuffle_xor(select(is_odd, even, odd), other);
                sums[i] = select(is_odd, odd, even) + given;
            }
        } else {
            sums[0usize] += plane_shuffle_xor(sums[0usize], other);
        }
    }
    sums[0usize]
}

/// If the keys are split among cubes, `output` takes each cube's partial sums.
#[cube(launch_unchecked)]
fn attend_queries<O: Float, K: Size, V: Size>(
    work: &Work,
    rotated: &[Vec4],
    keys: &Source<K>,
    values: &Source<V>,
    output: &mut [Vector<O, Const<4>>],
    #[comptime] tile: Tile,
    #[comptime] is_split: bool,
    #[define(O)] _dtype: ElemType,
) {
    let key_codec = Codec::new(comptime![keys.storage.format]);
    let value_codec = Codec::new(comptime![values.storage.format]);
    let (lanes, vec4s) = (comptime![tile.head.lanes], comptime![tile.head.vec4s()]);
    let team = CUBE_POS * comptime![tile.units / lanes] + UNIT_POS_X as usize / lanes;
    let (item, sharer) = (team / tile.sharers, team % tile.sharers);
    let (rest, split) = work.splits.div_mod(item.min(work.count - 1));
    let (shared, first_query) = work.tiles.div_mod(rest);

    let mut queries = Sequence::<Query>::new();
    let (mut heads, mut mixes) = (Sequence::<Head>::new(), Sequence::<Mix>::new());
    let (mut start, mut end) = (work.capacity, 0usize.runtime());
    #[unroll]
    for i in 0..tile.queries {
        let query = work.query(shared, first_query * tile.queries + i, item < work.count);
        start = select(query.end > 0, start.min(query.start), start);
        end = end.max(query.end);
        heads.push(Head::load(rotated, query.index * vec4s, comptime![tile.head]));
        mixes.push(Mix::new(comptime![tile.head]));
        queries.push(query);
    }
    start = start.min(end);
    if is_split {
        let share = work.splits.div(end - start + work.splits.value - 1);
        start = end.min(start + split * share);
        end = end.min(start + share);
    }
    let round_keys = comptime![tile.keys * tile.sharers];
    let mut rounds = (end - start).div_ceil(round_keys) as u32;
    if comptime![tile.sharers == 1] {
        // All teams of a plane shuffle together, so they must loop equally often.
        rounds = team_max::<u32>(rounds, tile.plane);
    }

    for round in 0..rounds as usize {
        let first = start + round * round_keys + sharer;
        let (mut new_keys, mut new_values) = (Sequence::<Loaded>::new(), Sequence::<Loaded>::new());
        #[unroll]
        for i in 0..tile.keys {
            let position = (first + comptime![i * tile.sharers]).min(end.max(1usize) - 1);
            new_keys.push(keys.load(shared * work.slots + position));
            new_values.push(values.load(shared * work.slots + position));
        }
        let mut levels = Sequence::<Levels>::new();
        #[unroll]
        for i in 0..tile.keys {
            levels.push(keys.decode(&key_codec, new_keys.index(i)));
        }
        // Each lane computes the softmax weight of one key, and the team then shares the weights.
        let position = first + UNIT_POS_X as usize % tile.keys * tile.sharers;
        let mut weights = Sequence::<f32>::new();
        #[unroll]
        for q in 0..tile.queries {
            let score = lane_score(&levels, heads.index(q), tile);
            let is_seen = position >= queries[q].start && position < queries[q].end.min(end);
            let (mix, score) = (mixes.index_mut(q), select(is_seen, score, UNSEEN));
            mix.raise(team_max::<f32>(score, tile.keys));
            weights.push(mix.weight(score));
        }
        #[unroll]
        for i in 0..tile.keys {
            let value = values.decode(&value_codec, new_values.index(i));
            #[unroll]
            for q in 0..tile.queries {
                let mut weight = weights[q];
                if comptime![tile.keys > 1] {
                    let count = comptime![tile.keys as u32];
                    weight = plane_shuffle(weight, UNIT_POS_PLANE / count * count + i as u32);
                }
                mixes.index_mut(q).add(&value, weight);
            }
        }
    }

    if comptime![tile.sharers == 1] {
        #[unroll]
        for q in 0..tile.queries {
            emit::<O>(mixes.index_mut(q), queries[q], work, split, output, tile, is_split);
        }
    } else {
        let mut mix = merge_teams(&mut mixes, tile);
        let exists = item < work.count && sharer < tile.queries;
        if (UNIT_POS_X as usize) < comptime![(tile.queries * lanes).next_multiple_of(tile.plane)] {
            let query = work.query(shared, first_query * tile.queries + sharer, exists);
            emit::<O>(&mut mix, query, work, split, output, tile, is_split);
        }
    }
}

#[cube]
fn emit<O: Float>(
    mix: &mut Mix,
    query: Query,
    work: &Work,
    split: usize,
    output: &mut [Vector<O, Const<4>>],
    #[comptime] tile: Tile,
    #[comptime] is_split: bool,
) {
    if is_split {
        if query.exists {
            mix.store_partial::<O>(output, query.index * work.splits.value + split);
        }
    } else {
        let flag = work.flags.of_query(query.index);
        mix.finish(tile.value_hadamard_size);
        mix.values.set_bits(flag);
        if query.exists {
            mix.values.store::<O>(output, query.index * comptime![tile.head.vec4s()]);
        }
    }
}

/// Merges the partial sums of one query in each cube.
#[cube(launch_unchecked)]
fn merge_splits<F: Float>(
    partials: &[Vec4],
    flags: &Flags,
    output: &mut [Vector<F, Const<4>>],
    splits: usize,
    #[comptime] tile: Tile,
    #[define(F)] _dtype: ElemType,
) {
    let team = UNIT_POS_X as usize / comptime![tile.head.lanes];
    let flag = flags.of_query(CUBE_POS);
    let mut mixes = Sequence::<Mix>::new();
    mixes.push(Mix::new(comptime![tile.head]));
    for round in 0..splits.div_ceil(tile.sharers) {
        let split = round * tile.sharers + team;
        let index = CUBE_POS * splits + split.min(splits - 1);
        mixes.index_mut(0usize).add_partial(partials, index, split < splits);
    }
    let mut mix = merge_teams(&mut mixes, tile);
    if (UNIT_POS_X as usize) < tile.plane {
        mix.finish(tile.value_hadamard_size);
        mix.values.set_bits(flag);
        if team == 0 {
            mix.values.store::<F>(output, CUBE_POS * comptime![tile.head.vec4s()]);
        }
    }
}

/// `output` is dense.
pub(super) fn launch(
    client: &Client,
    layer: &AttentionLayer,
    Appended { queries, flags }: &Appended,
    [keys, values]: &[Packed<Handle>; 2],
    output: &TensorHandle,
) {
    let (Plan { tile, splits }, cache) = (Plan::new(client, layer), &layer.cache);
    let all_queries = layer.all_tokens() * layer.query_heads;
    let partials = (splits > 1).then(|| {
        new_tensor(client, &[all_queries * splits, cache.head_size() + 4], FloatKind::F32.into())
    });
    let target = partials.as_ref().unwrap_or(output);
    let tiles = (layer.tokens * layer.group()).div_ceil(tile.queries);
    let count = cache.sequences() * cache.heads() * tiles * splits;
    let work = WorkLaunch::new(
        bind_flags(layer, flags),
        count,
        divisor(cache.heads()),
        divisor(tiles),
        divisor(splits),
        divisor(layer.group()),
        layer.tokens,
        cache.capacity(),
        cache.slots(),
        layer.window.min(cache.capacity()),
    );
    let [key_storage, value_storage] = [keys, values].map(|packed| Storage::new(packed, tile.head));
    let dim = CubeDim::new_1d(tile.units as u32);
    // SAFETY: the operands were checked against the layer, and the kernel clamps queries and keys.
    unsafe {
        attend_queries::launch_unchecked(
            client,
            calculate_cube_count_elemwise(client, count * tile.sharers * tile.head.lanes, dim),
            dim,
            key_storage.word_width(),
            value_storage.word_width(),
            work,
            bind_tensor(queries),
            bind_source_of(keys, key_storage),
            bind_source_of(values, value_storage),
            bind_tensor(target),
            tile,
            splits > 1,
            target.dtype,
        );
    }
    if let Some(partials) = &partials {
        let planes = (splits * tile.head.lanes).div_ceil(tile.plane).next_power_of_two();
        let tile = Tile { queries: 1, ..tile }.shared_by(client, planes.clamp(2, 16));
        // SAFETY: there is a cube for each query, and splits are only for a few.
        unsafe {
            merge_splits::launch_unchecked(
                client,
                CubeCount::new_1d(all_queries as u32),
                CubeDim::new_1d(tile.units as u32),
                bind_tensor(partials),
                bind_flags(layer, flags),
                bind_tensor(output),
                splits,
                tile,
                output.dtype,
            );
        }
    }
}
