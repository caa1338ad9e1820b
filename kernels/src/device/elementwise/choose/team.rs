//! Choosing the qparams of a block that one team scans whole.

use cubecl::prelude::*;

use super::scan::{Extremes, Tally};
use crate::{
    device::{
        io::floats::{Chunk, load_chunk},
        launch::geometry::Geometry,
    },
    format::{Format, Rule},
    rules::{Choice, mean, min_max},
};

/// How the units that share a block divide it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Team {
    pub lanes: usize,
    /// The chunks that a lane holds at once.
    pub batch: usize,
    /// Whether one batch covers the block, which is then read only once.
    pub resident: bool,
}

#[cube]
pub(crate) fn load_batch<F: Float, N: Size>(
    input: &[Vector<F, N>],
    geometry: &Geometry,
    block: usize,
    pass: usize,
    #[comptime] team: Team,
) -> Sequence<Chunk> {
    let mut chunks = Sequence::new();
    #[unroll]
    for i in 0..team.batch {
        let index = (pass * team.batch + i) * team.lanes + UNIT_POS_X as usize % team.lanes;
        chunks.push(load_chunk(input, geometry, geometry.place_in_block(block, index)));
    }
    chunks
}

/// `first` is this lane's first batch, and `outer` the tensor's scale if the format has one.
#[cube]
#[allow(clippy::too_many_arguments, reason = "a kernel's struct cannot hold references")]
pub(crate) fn choose<F: Float, N: Size>(
    input: &[Vector<F, N>],
    geometry: &Geometry,
    first: &Sequence<Chunk>,
    block: usize,
    passes: usize,
    outer: u32,
    #[comptime] team: Team,
    #[comptime] format: Format,
) -> Choice {
    let mut extremes = Extremes::new(format);
    extremes.include(first, format);
    if comptime![!team.resident] {
        for pass in 1..passes {
            extremes.include(&load_batch(input, geometry, block, pass, team), format);
        }
    }
    if comptime![format.uses_min_max()] {
        min_max::choose(extremes.of_team(team.lanes, format), outer, format)
    } else {
        let peak = extremes.peak(team.lanes);
        let mut scale = 0.0f32;
        if comptime![format.needs_whole_mean()] {
            let sizes = Sizes { peak, least: 0u32 };
            scale = tally(input, geometry, first, block, passes, sizes, team).mean(peak);
        }
        let threshold = mean::threshold(scale, format);
        if comptime![format.rule != Rule::Mean] {
            let sizes = Sizes { peak, least: threshold.to_bits() + 1 };
            scale = tally(input, geometry, first, block, passes, sizes, team).mean(peak);
        }
        mean::choose(scale, threshold, format)
    }
}

/// The bits of a block's largest magnitude, and of the smallest that a mean includes.
#[derive(CubeType)]
struct Sizes {
    peak: u32,
    least: u32,
}

#[cube]
fn tally<F: Float, N: Size>(
    input: &[Vector<F, N>],
    geometry: &Geometry,
    first: &Sequence<Chunk>,
    block: usize,
    passes: usize,
    sizes: Sizes,
    #[comptime] team: Team,
) -> Tally {
    let (peak, least) = (sizes.peak, sizes.least);
    let mut tally = Tally::new();
    tally.include(first, peak, least);
    if comptime![!team.resident] {
        for pass in 1..passes {
            tally.include(&load_batch(input, geometry, block, pass, team), peak, least);
        }
    }
    tally.join_team(team.lanes);
    tally
}
