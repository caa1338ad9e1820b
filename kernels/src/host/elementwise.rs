//! Encoding and decoding whole tensors.

use pulp::Arch;

use super::{
    memory::{Aligned, Sink, prefetch_all, publish},
    pool,
    tile::{Tile, Uses, Values},
    tiling::{SteppedTile, Tiling},
};
use crate::{Layout, params::StepReader};

/// What is done with each tile once its steps are known.
pub(super) enum Work<'a> {
    Encode(Sink<'a, u32>),
    RoundTrip(Sink<'a, f32>),
    Gradient(&'a [f32], Sink<'a, f32>),
    Decode(&'a [u32], Sink<'a, f32>),
    Nothing,
}

/// How many values ahead memory is asked for, in whole tiles.
const AHEAD: usize = 2048;

impl Work<'_> {
    pub fn uses(&self) -> Uses {
        Uses {
            steps: matches!(self, Self::RoundTrip(_) | Self::Decode(..)),
            aims: matches!(self, Self::Encode(_) | Self::RoundTrip(_) | Self::Gradient(..)),
            only_rounds: matches!(self, Self::Encode(_) | Self::RoundTrip(_)),
        }
    }

    /// Does the tile at `index`, whose steps `tile` has. `floats` has room for a tile.
    pub fn run(
        &self,
        tiling: &Tiling<'_>,
        index: usize,
        tile: &mut Tile,
        input: &[f32],
        floats: &mut [f32],
    ) {
        let coming = (index + AHEAD.div_ceil(tiling.cols)).min(tiling.count() - 1);
        let (span, coming) = (tiling.nth(index), tiling.nth(coming));
        let (at, words, floats) =
            (tiling.values(span), tiling.words(span), &mut floats[..span.len]);
        // Decoding has no input.
        let [own, ahead] =
            [at.clone(), tiling.values(coming)].map(|at| input.get(at).unwrap_or_default());
        let values = Values { own, ahead, first: at.start };
        let sink = match self {
            Self::Encode(codes) => {
                let packed = bytemuck::cast_slice_mut(&mut floats[..words.len()]);
                tile.encode(values, packed);
                // SAFETY: each span is given to one task, which publishes, and spans share no words.
                return unsafe { codes.write(words.start, packed) };
            }
            Self::Nothing => return,
            Self::RoundTrip(sink) | Self::Gradient(_, sink) | Self::Decode(_, sink) => sink,
        };
        // SAFETY: each span is given to one task, which publishes.
        let output = unsafe { sink.output(at.start, floats) };
        match self {
            Self::Gradient(upstream, _) => {
                output.at_once(|floats| tile.gradient(values, &upstream[at], floats));
            }
            Self::Decode(codes, _) => {
                prefetch_all(&codes[tiling.words(coming)]);
                tile.decode(&codes[words], output);
            }
            _ => tile.round_trip(values, output),
        }
    }
}

/// Does `work` with the given parameters, and each block's threshold if any are given.
pub(super) fn with_given(
    arch: Arch,
    input: &[f32],
    layout: &Layout,
    (params, thresholds): (&[u32], &[f32]),
    work: &Work<'_>,
) {
    let (tiling, steps) = (Tiling::for_uses(layout, work.uses()), StepReader::new(layout, params));
    pool::for_ranges(tiling.count(), tiling.per_task(), |tiles| {
        let mut tile =
            SteppedTile::new(arch, tiling, steps, work.uses()).with_thresholds(thresholds);
        let mut floats = Aligned::new(tiling.cols);
        for index in tiles {
            work.run(&tiling, index, tile.at(tiling.nth(index)), input, &mut floats);
        }
        publish();
    });
}
