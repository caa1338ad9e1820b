//! Encoding and decoding whole tensors.

use pulp::Arch;

use super::{tile::{Tile, Uses, Values}, tiling::{Span, SteppedTile, Tiling}};
use crate::{host::runtime::{memory::{Ahead, Aligned, Sink, prefetch_all, publish}, pool}, Layout, tensor::params::QParamReader};

/// What is done with each tile once its steps are known.
pub(crate) enum Work<'a> {
    Encode(Sink<'a, u32>),
    FakeQuant(Sink<'a, f32>),
    Gradient(&'a [f32], Sink<'a, f32>),
    Decode(&'a [u32], Sink<'a, f32>),
    Nothing,
}

impl Work<'_> {
    pub fn uses(&self) -> Uses {
        let none = Uses { steps: false, inverses: false, only_rounds: false };
        match self {
            Self::Encode(_) => Uses { steps: false, ..Uses::ROUND_TRIP },
            Self::FakeQuant(_) => Uses::ROUND_TRIP,
            Self::Gradient(..) => Uses { inverses: true, ..none },
            Self::Decode(..) => Uses::DECODING,
            Self::Nothing => none,
        }
    }

    /// Does a span, whose steps `tile` has. `floats` has room for a tile.
    pub fn run(
        &self,
        tiling: &Tiling<'_>,
        span: Span,
        tile: &mut Tile,
        values: Values<'_>,
        floats: &mut [f32],
    ) {
        let (at, words, floats) =
            (tiling.values(span), tiling.words(span), &mut floats[..span.len]);
        let sink = match self {
            Self::Encode(codes) => {
                let packed = bytemuck::cast_slice_mut(&mut floats[..words.len()]);
                // SAFETY: each span is given to one task, which publishes, and spans share no words.
                return tile.encode(values, unsafe { codes.output(words.start, packed) });
            }
            Self::Nothing => return,
            Self::FakeQuant(sink) | Self::Gradient(_, sink) | Self::Decode(_, sink) => sink,
        };
        // SAFETY: each span is given to one task, which publishes.
        let output = unsafe { sink.output(at.start, floats) };
        match self {
            Self::Gradient(upstream, _) => {
                output.at_once(|floats| tile.gradient(values, &upstream[at], floats));
            }
            Self::Decode(codes, _) => tile.decode(&codes[words], output),
            _ => tile.fake_quant(values, output),
        }
    }
}

/// Does `work` with the given parameters, and each block's threshold if any are given.
pub(crate) fn with_given(
    arch: Arch,
    input: &[f32],
    layout: &Layout,
    (params, thresholds): (&[u32], &[f32]),
    work: &Work<'_>,
) {
    let (tiling, steps) = (Tiling::for_uses(layout, work.uses()), QParamReader::new(layout, params));
    pool::for_ranges(tiling.count(), tiling.per_long_task(), |tiles| {
        let mut tile =
            SteppedTile::new(arch, tiling, steps, work.uses()).with_thresholds(thresholds);
        let mut floats = Aligned::new(tiling.cols);
        let lead = Ahead::DISTANCE.div_ceil(tiling.cols);
        for index in tiles {
            let (span, coming) =
                (tiling.nth(index), tiling.nth((index + lead).min(tiling.count() - 1)));
            let tile = tile.at(span);
            if let Work::Decode(codes, _) = work
                && !tile.streams()
            {
                prefetch_all(&codes[tiling.words(coming)]);
            }
            // The whole of a long tile's successor would not stay in the cache.
            let ahead = match tiling.cols > Ahead::DISTANCE {
                true => Ahead::new(input, tiling.values(span).start + Ahead::DISTANCE),
                false => Ahead::new(input, tiling.values(coming).start),
            };
            let values = Values { ahead, ..Values::new(input, tiling.values(span)) };
            work.run(&tiling, span, tile, values, &mut floats);
        }
        publish();
    });
}
