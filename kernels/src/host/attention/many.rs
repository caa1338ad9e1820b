//! Attention for many queries, as in a prompt. Each lane has a query, so both products are matmuls,
//! and the running softmax needs no sum across lanes.

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::{Simd, WithSimd};

use super::task::{KEYS, Query, Task, VALUES, seen_by};
use crate::{
    host::{
        runtime::memory::Aligned,
        simd::lanes::{exp, from_fn},
    },
    layers::attention::TILE_POSITIONS,
};

/// The vectors of queries that go together. With [`ROWS`] sums for each, they fill 16 registers.
const VECTORS: usize = 3;
const ROWS: usize = 4;

/// A number for each of the queries that go together.
type PerQuery<S> = [<S as Simd>::f32s; VECTORS];

pub(super) struct Attend<'a, 'b, 'c> {
    pub task: &'a mut Task<'b>,
    pub queries: &'a mut [Query<'c>],
}

impl WithSimd for Attend<'_, '_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        for queries in self.queries.chunks_mut(VECTORS * S::F32_LANES) {
            attend(simd, self.task, queries);
        }
    }
}

#[inline(always)]
fn attend<S: Simd>(simd: S, task: &mut Task<'_>, queries: &mut [Query<'_>]) {
    let (size, width) = (queries[0].head.len(), VECTORS * S::F32_LANES);
    let [mut transposed, mut mixed] = [size * width; 2].map(Aligned::new);
    for (lane, query) in queries.iter().enumerate() {
        transposed[lane..]
            .iter_mut()
            .step_by(width)
            .zip(&*query.head)
            .for_each(|(slot, &value)| *slot = value);
    }
    let [zero, lowest] = [[simd.splat_f32s(0.0); VECTORS], [simd.splat_f32s(f32::MIN); VECTORS]];
    let [mut starts, mut ends] = [[simd.splat_u32s(0); VECTORS]; 2];
    for vector in 0..VECTORS {
        // Spare lanes see nothing.
        let seen = |lane| {
            queries
                .get(vector * S::F32_LANES + lane)
                .map_or(0..0, |query: &Query<'_>| query.seen.clone())
        };
        starts[vector] = from_fn(|lane| seen(lane).start as u32);
        ends[vector] = from_fn(|lane| seen(lane).end as u32);
    }
    let (mut highest, mut totals) = (lowest, zero);
    for tile in seen_by(queries).1 {
        let mut scores = [zero; TILE_POSITIONS];
        let keys = Strided { values: task.decode(KEYS, tile), per_row: size, per_term: 1 };
        add_products(simd, &mut scores, zero, keys, &transposed.vectors()[..size]);

        let mut factors = highest;
        for vector in 0..VECTORS {
            let is_seen = {
                #[inline(always)]
                |index: usize| {
                    let position = simd.splat_u32s((tile * TILE_POSITIONS + index) as u32);
                    let after_start = simd.greater_than_or_equal_u32s(position, starts[vector]);
                    simd.and_m32s(after_start, simd.less_than_u32s(position, ends[vector]))
                }
            };
            for (index, scores) in scores.iter().enumerate() {
                let score = simd.select_f32s(is_seen(index), scores[vector], lowest[0]);
                highest[vector] = simd.max_f32s(highest[vector], score);
            }
            factors[vector] = exps(simd, factors[vector], highest[vector]);
            totals[vector] = simd.mul_f32s(totals[vector], factors[vector]);
            for (index, scores) in scores.iter_mut().enumerate() {
                let weight = exps(simd, scores[vector], highest[vector]);
                scores[vector] = simd.select_f32s(is_seen(index), weight, zero[0]);
                totals[vector] = simd.add_f32s(totals[vector], scores[vector]);
            }
        }
        let values = Strided { values: task.decode(VALUES, tile), per_row: 1, per_term: size };
        add_products(simd, &mut mixed.vectors_mut()[..size], factors, values, &scores);
    }
    for (lane, (query, total)) in queries.iter_mut().zip(cast_slice::<_, f32>(&totals)).enumerate()
    {
        let factor = total.recip();
        query
            .head
            .iter_mut()
            .zip(mixed[lane..].iter().step_by(width))
            .for_each(|(value, sum)| *value = sum * factor);
    }
}

/// `exp(scores - highest)`.
#[inline(always)]
fn exps<S: Simd>(simd: S, scores: S::f32s, highest: S::f32s) -> S::f32s {
    let mut values = [simd.sub_f32s(scores, highest)];
    for value in cast_slice_mut::<_, f32>(&mut values) {
        *value = exp(*value);
    }
    values[0]
}

/// A matrix, with the distances between its rows and between the terms of a row.
struct Strided<'a> {
    values: &'a [f32],
    per_row: usize,
    per_term: usize,
}

/// `sums = sums * factors + left · right`. `sums` has a multiple of [`ROWS`] rows.
#[inline(always)]
fn add_products<S: Simd>(
    simd: S,
    sums: &mut [PerQuery<S>],
    factors: PerQuery<S>,
    left: Strided<'_>,
    right: &[PerQuery<S>],
) {
    assert!(
        (sums.len() - 1) * left.per_row + (right.len() - 1) * left.per_term < left.values.len()
    );
    for (index, stored) in sums.as_chunks_mut::<ROWS>().0.iter_mut().enumerate() {
        let mut sums = *stored;
        for sums in &mut sums {
            for (sum, factor) in sums.iter_mut().zip(factors) {
                *sum = simd.mul_f32s(*sum, factor);
            }
        }
        for (term, right) in right.iter().enumerate() {
            for (row, sums) in sums.iter_mut().enumerate() {
                let at = (index * ROWS + row) * left.per_row + term * left.per_term;
                // SAFETY: in bounds by the assertion. A check here would spill the sums.
                let value = simd.splat_f32s(unsafe { *left.values.get_unchecked(at) });
                for (sum, &right) in sums.iter_mut().zip(right) {
                    *sum = simd.mul_add_e_f32s(value, right, *sum);
                }
            }
        }
        *stored = sums;
    }
}
