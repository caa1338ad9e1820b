//! Decoding a tensor that is too large for a Hopper GPU's cache.
//!
//! Memory is slow to turn from writing to reading, so a trickle of reads among the writes costs
//! twice what its bytes do. Here the codes come into the cache in bursts, ahead of their cubes, and
//! the output is written so that it does not push them out.

use cubecl::{prelude::*, std::tensor::TensorHandle};

use super::{
    hopper,
    io::{floats::narrowed, words::Quad},
    launch::geometry::Place,
};

/// A burst serves this many cubes. The first quarter of them start one, which begins `LEAD` cubes on.
const PERIOD: usize = 1024;
const SHARE: usize = 4;
const LEAD: usize = 384;

/// `width` is that of the output's vectors.
pub(super) fn is_suited(client: &Client, output: &TensorHandle, width: usize) -> bool {
    let size = output.dtype.size();
    hopper::is_present(client)
        && width == 4
        && size <= 4
        && output.shape().num_elements() * size >= 64 << 20
}

/// Starts this cube's share of a burst. The cubes read the first `count` words evenly, in order.
#[cube]
pub(super) fn read_ahead(words: &[u32], count: usize) {
    let own = CUBE_POS % PERIOD;
    if UNIT_POS == 0 && own < PERIOD / SHARE {
        let first = CUBE_POS - own + LEAD + SHARE * own;
        let each = count as f32 / CUBE_COUNT as f32;
        let (start, end) = (first as f32 * each, (first + SHARE) as f32 * each);
        hopper::prefetch(words, (start as usize).min(count), (end as usize).min(count));
    }
}

#[cube]
pub(super) fn store_quad<F: Float, N: Size>(
    output: &mut [Vector<F, N>],
    place: Place,
    values: Quad,
) {
    if place.col < place.end {
        let vector = narrowed::<F, N>(Vector::cast_from(values));
        hopper::store_once::<F, N>(output, (place.offset + place.col) / 4, vector);
    }
}
