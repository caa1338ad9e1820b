//! The ends of many short blocks. Reducing a vector alone takes longer than reading such a block,
//! so a batch has a block for each lane.

use bytemuck::cast;
use pulp::Simd;

use super::{fold, lane_ranges};
use crate::{
    exact::{INFINITY, SIGN},
    format::Format,
    host::{
        lanes::{Every, MAX_LANES, alternate, store},
        memory::Ahead,
    },
};

/// Writes the lows and the highs of whole blocks of whole vectors, and returns how many those are.
/// It may stop before a NaN. The `ends` need room for whole vectors too.
#[inline(always)]
pub(in crate::host) fn by_batches<S: Simd>(
    simd: S,
    values: &[f32],
    side: usize,
    ahead: &mut Ahead,
    ends: [&mut [f32]; 2],
    format: Format,
) -> usize {
    let floor = format.extent_floor();
    if format.has_offset() {
        batches(simd, values, side, ahead, ends, Search::Anywhere { floor })
    } else if format.needs_both_ends() || format.needs_sign() {
        batches(simd, values, side, ahead, ends, Search::AroundZero)
    } else {
        batches(simd, values, side, ahead, ends, Search::Sizes)
    }
}

#[inline(always)]
fn batches<S: Simd>(
    simd: S,
    values: &[f32],
    side: usize,
    ahead: &mut Ahead,
    [lows, highs]: [&mut [f32]; 2],
    search: Search,
) -> usize {
    let count = values.len() / side;
    // A short batch stores stale lanes too, into the padding of the arrays.
    let [mut belows, mut aboves] = [[simd.splat_u32s(0); MAX_LANES]; 2];
    for first in (0..count).step_by(S::F32_LANES) {
        let blocks = values[first * side..].chunks_exact(side).take(S::F32_LANES);
        for ((below, above), block) in belows.iter_mut().zip(&mut aboves).zip(blocks) {
            [*below, *above] = search.in_lanes(simd, block, ahead);
        }
        let Some([low, high]) = search.across_lanes(simd, [belows, aboves]) else { return first };
        store(low, &mut lows[first..]);
        store(high, &mut highs[first..]);
    }
    count
}

/// How the ends of a block are found. Where they include zero, bits are compared as integers, which
/// more of a core's pipes can do. NaN then wins, where it should be skipped.
#[derive(Clone, Copy)]
enum Search {
    Sizes,
    /// As signed integers the most positive float is the largest, and as unsigned the most negative.
    AroundZero,
    Anywhere {
        floor: f32,
    },
}

impl Search {
    /// For each end, the largest in each lane.
    #[inline(always)]
    fn in_lanes<S: Simd>(self, simd: S, block: &[f32], ahead: &mut Ahead) -> [S::u32s; 2] {
        match self {
            Self::Sizes => {
                let sizes = fold::<S, _>(
                    block,
                    ahead,
                    simd.splat_u32s(0),
                    #[inline(always)]
                    |size, vector| Order::Unsigned.max(simd, size, cast(simd.abs_f32s(vector))),
                );
                [sizes; 2]
            }
            Self::AroundZero => fold::<S, _>(
                block,
                ahead,
                // The least of each order, which a compiler leaves out.
                [simd.splat_u32s(0), simd.splat_u32s(SIGN)],
                #[inline(always)]
                |[below, above], vector| {
                    [
                        Order::Unsigned.max(simd, below, cast(vector)),
                        Order::Signed.max(simd, above, cast(vector)),
                    ]
                },
            ),
            Self::Anywhere { floor } => {
                let (low, high) = lane_ranges(simd, block, floor, ahead);
                [cast(simd.neg_f32s(low)), cast(high)]
            }
        }
    }

    /// The low and the high of each block, in its lane, unless a NaN hides one.
    #[inline(always)]
    fn across_lanes<S: Simd>(
        self,
        simd: S,
        [belows, aboves]: [[S::u32s; MAX_LANES]; 2],
    ) -> Option<[S::u32s; 2]> {
        let sign = simd.splat_u32s(SIGN);
        let [below, above] = match self {
            Self::Sizes => [Order::Unsigned.maxima(simd, aboves); 2],
            Self::AroundZero => [
                simd.xor_u32s(simd.max_u32s(Order::Unsigned.maxima(simd, belows), sign), sign),
                Order::Signed.max(simd, Order::Signed.maxima(simd, aboves), simd.splat_u32s(0)),
            ],
            Self::Anywhere { .. } => {
                [Order::Floats.maxima(simd, belows), Order::Floats.maxima(simd, aboves)]
            }
        };
        let size = cast(Order::Signed.max(simd, below, above));
        let mut are_numbers = Every::new(simd);
        are_numbers.add(
            S::F32_LANES,
            simd.less_than_or_equal_i32s(size, simd.splat_i32s(INFINITY as i32)),
        );
        are_numbers.holds().then_some([simd.xor_u32s(below, sign), above])
    }
}

/// What the bits in a lane are compared as.
#[derive(Clone, Copy)]
enum Order {
    Signed,
    Unsigned,
    /// Of which none is NaN.
    Floats,
}

impl Order {
    #[inline(always)]
    fn max<S: Simd>(self, simd: S, left: S::u32s, right: S::u32s) -> S::u32s {
        match self {
            Self::Signed => cast(simd.max_i32s(cast(left), cast(right))),
            Self::Unsigned => simd.max_u32s(left, right),
            Self::Floats => cast(simd.max_f32s(cast(left), cast(right))),
        }
    }

    /// Each lane gets the largest of one of the first vectors.
    #[inline(always)]
    fn maxima<S: Simd>(self, simd: S, mut vectors: [S::u32s; MAX_LANES]) -> S::u32s {
        self.halve::<S, 1>(simd, &mut vectors);
        self.halve::<S, 2>(simd, &mut vectors);
        self.halve::<S, 3>(simd, &mut vectors);
        self.halve::<S, 4>(simd, &mut vectors);
        vectors[0]
    }

    /// Joins the vectors that are left in pairs. A loop over `ROUND` would not unroll.
    #[inline(always)]
    fn halve<S: Simd, const ROUND: usize>(self, simd: S, vectors: &mut [S::u32s; MAX_LANES]) {
        // Moving lanes is fastest within their quads, and then by whole quads.
        let (run, span) = if ROUND <= 2 { (1, S::F32_LANES.min(4)) } else { (4, S::F32_LANES) };
        for at in 0..S::F32_LANES >> ROUND {
            let pair = [cast(vectors[2 * at]), cast(vectors[2 * at + 1])];
            let [even, odd] = alternate(simd, pair, run, span);
            vectors[at] = self.max(simd, cast(even), cast(odd));
        }
    }
}
