//! Attention for a few queries, as in generating: vectors run along a head.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::task::{KEYS, Query, Task, VALUES, seen_by};
use crate::{
    host::simd::lanes::{dot, exp, load, store},
    layers::attention::TILE_POSITIONS,
};

pub(super) struct Attend<'a, 'b, 'c> {
    pub task: &'a mut Task<'b>,
    pub queries: &'a mut [Query<'c>],
}

impl WithSimd for Attend<'_, '_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { task, queries } = self;
        let ((Range { start, end }, tiles), size) = (seen_by(queries), queries[0].head.len());
        let mut scores = vec![0.0; queries.len() * (end - start)];
        for tile in tiles.clone() {
            let keys = task.decode(KEYS, tile);
            for (query, scores) in queries.iter().zip(scores.chunks_mut(end - start)) {
                for position in seen_in(query, tile) {
                    let key = &keys[position % TILE_POSITIONS * size..][..size];
                    scores[position - start] = dot(simd, query.head, key);
                }
            }
        }
        for (query, scores) in queries.iter_mut().zip(scores.chunks_mut(end - start)) {
            softmax(simd, &mut scores[query.seen.start - start..query.seen.end - start]);
            query.head.fill(0.0);
        }
        for tile in tiles {
            let values = task.decode(VALUES, tile);
            for (query, weights) in queries.iter_mut().zip(scores.chunks(end - start)) {
                let seen = seen_in(query, tile);
                if !seen.is_empty() {
                    let values = &values[seen.start % TILE_POSITIONS * size..];
                    add_mix(
                        simd,
                        query.head,
                        &weights[seen.start - start..seen.end - start],
                        values,
                    );
                }
            }
        }
    }
}

/// The positions of a tile that a query sees.
#[inline(always)]
fn seen_in(query: &Query<'_>, tile: usize) -> Range<usize> {
    query.seen.start.max(tile * TILE_POSITIONS)..query.seen.end.min((tile + 1) * TILE_POSITIONS)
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
