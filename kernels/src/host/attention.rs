//! Attention over a packed cache. A task takes some queries that share a key head, and decodes each
//! tile of its keys and values once for all of them.

use std::{ops::Range, sync::Mutex};

use pulp::{Arch, Simd, WithSimd};

use super::{Host, borrowed, simd::lanes::{dot, load, store}, runtime::pool, elementwise::{tile::Uses, tiling::{SteppedTile, Tiling}}};
use crate::{AttentionInput, AttentionLayer, Packed, Result, layers::attention::TILE_POSITIONS, format::exact};

/// Enough to repay decoding, and few enough that their scores stay in cache.
const TASK_QUERIES: usize = 48;

impl Host {
    /// [`reference::attend`](crate::reference::attend).
    #[doc(hidden)]
    pub fn attend(
        self,
        layer: &AttentionLayer,
        input: &AttentionInput<&[f32], &[i32]>,
        cache: &mut [Packed<&mut [u32]>; 2],
    ) -> Result<Vec<f32>> {
        let quantize = |values: &[f32], layout: &_| self.quantize(values, layout, None);
        let mut heads = layer.append(input, cache, quantize)?;
        let cache = cache.each_ref().map(borrowed);
        let mut shared: Vec<Vec<Query<'_>>> = Vec::new();
        shared.resize_with(layer.cache.sequences() * layer.cache.heads(), Vec::new);
        for (index, head) in heads.chunks_mut(layer.cache.head_size()).enumerate() {
            let (token, key_head) =
                (index / layer.query_heads, index % layer.query_heads / layer.group());
            if let Some(position) = layer.position(input.positions[token]) {
                let seen = layer.first_seen(position)..position + 1;
                shared[token / layer.tokens * layer.cache.heads() + key_head]
                    .push(Query { head, seen });
            }
        }
        let mut tasks = Vec::new();
        for (index, queries) in shared.iter_mut().enumerate() {
            let first_tile = index * layer.cache.slots() / TILE_POSITIONS;
            let chunks = queries.chunks_mut(TASK_QUERIES);
            tasks.extend(chunks.map(|queries| (first_tile, Mutex::new(queries))));
        }
        pool::run(tasks.len(), &|index| {
            let (first_tile, queries) = &tasks[index];
            let queries = &mut queries.lock().expect("no other task takes this lock");
            let (arch, first_tile) = (self.arch, *first_tile);
            arch.dispatch(Task { arch, layer, cache: &cache, first_tile, queries });
        });
        Ok(heads)
    }
}

struct Query<'a> {
    /// The query, and in the end its result.
    head: &'a mut [f32],
    seen: Range<usize>,
}

impl Query<'_> {
    /// The positions of a tile that it sees.
    #[inline(always)]
    fn seen_in(&self, tile: usize) -> Range<usize> {
        self.seen.start.max(tile * TILE_POSITIONS)..self.seen.end.min((tile + 1) * TILE_POSITIONS)
    }
}

struct Task<'a, 'b> {
    arch: Arch,
    layer: &'a AttentionLayer,
    cache: &'a [Packed<&'a [u32]>; 2],
    first_tile: usize,
    queries: &'a mut [Query<'b>],
}

impl WithSimd for Task<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { arch, layer, cache: [keys, values], first_tile, queries } = self;
        let size = layer.cache.head_size();
        let start = queries.iter().map(|query| query.seen.start).min().unwrap_or(0);
        let end = queries.iter().map(|query| query.seen.end).max().unwrap_or(0);
        let tiles = start / TILE_POSITIONS..end.div_ceil(TILE_POSITIONS);
        let [mut key_tiles, mut value_tiles] = [keys, values].map(|packed| {
            let tiling = Tiling::for_uses(&packed.layout, Uses::DECODING);
            SteppedTile::new(arch, tiling, packed.qparams(), Uses::DECODING)
        });
        let mut decoded = vec![0.0; TILE_POSITIONS * size];
        let mut scores = vec![0.0; queries.len() * (end - start)];

        for tile in tiles.clone() {
            key_tiles.decode_row(keys.codes, first_tile + tile, &mut decoded);
            for (query, scores) in queries.iter().zip(scores.chunks_mut(end - start)) {
                for position in query.seen_in(tile) {
                    let key = &decoded[position % TILE_POSITIONS * size..][..size];
                    scores[position - start] = dot(simd, query.head, key);
                }
            }
        }
        for (query, scores) in queries.iter_mut().zip(scores.chunks_mut(end - start)) {
            softmax(simd, &mut scores[query.seen.start - start..query.seen.end - start]);
            query.head.fill(0.0);
        }
        for tile in tiles {
            value_tiles.decode_row(values.codes, first_tile + tile, &mut decoded);
            for (query, weights) in queries.iter_mut().zip(scores.chunks(end - start)) {
                let seen = query.seen_in(tile);
                if !seen.is_empty() {
                    let values = &decoded[seen.start % TILE_POSITIONS * size..];
                    add_mix(
                        simd,
                        query.head,
                        &weights[seen.start - start..seen.end - start],
                        values,
                    );
                }
            }
        }
        queries.iter_mut().for_each(|query| layer.restore(query.head));
    }
}

/// Adds each of the leading heads of `values` times its weight.
#[inline(always)]
fn add_mix<S: Simd>(simd: S, mixed: &mut [f32], weights: &[f32], values: &[f32]) {
    let size = mixed.len();
    let whole = size / S::F32_LANES * S::F32_LANES;
    for dim in (0..whole).step_by(S::F32_LANES) {
        let mut sum = simd.splat_f32s(0.0);
        for (&weight, head) in weights.iter().zip(values.chunks_exact(size)) {
            sum = simd.mul_add_e_f32s(simd.splat_f32s(weight), load(&head[dim..]), sum);
        }
        store(simd.add_f32s(sum, load(&mixed[dim..])), &mut mixed[dim..]);
    }
    for (dim, mixed) in mixed.iter_mut().enumerate().skip(whole) {
        let terms = weights.iter().zip(values.chunks_exact(size));
        *mixed += terms.map(|(weight, head)| weight * head[dim]).sum::<f32>();
    }
}

#[inline(always)]
fn softmax<S: Simd>(simd: S, scores: &mut [f32]) {
    let highest = scores.iter().copied().fold(f32::MIN, f32::max);
    scores.iter_mut().for_each(|score| *score = exp(*score - highest));
    let (vectors, rest) = S::as_simd_f32s(scores);
    let mut sums = simd.splat_f32s(0.0);
    for &vector in vectors {
        sums = simd.add_f32s(sums, vector);
    }
    let factor = (simd.reduce_sum_f32s(sums) + rest.iter().sum::<f32>()).recip();
    scores.iter_mut().for_each(|score| *score *= factor);
}

/// `e^x` for an `x` that is not positive, in arithmetic that vectorizes. It stops at 2^-80, which
/// keeps products with it clear of the slow subnormals.
#[inline(always)]
fn exp(x: f32) -> f32 {
    let power = x * std::f32::consts::LOG2_E;
    let power = if power < -80.0 { -80.0 } else { power };
    let shifted = power + exact::ROUNDER;
    let rest = (power - (shifted - exact::ROUNDER)) * std::f32::consts::LN_2;
    let taylor = [120.0, 24.0, 6.0, 2.0, 1.0, 1.0]
        .iter()
        .fold(1.0 / 720.0, |sum, factorial: &f32| sum * rest + factorial.recip());
    taylor * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}
