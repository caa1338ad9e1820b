//! What is done with each tile once its qparams are known.

use pulp::Arch;

use super::{
    tile::{Tile, Uses, Values},
    tiling::{GivenTile, Span, Tiling},
};
use crate::{
    host::runtime::pool::{self, Disjoint},
    tensor::params::QParamReader,
};

pub(crate) enum Work<'a> {
    Quantize {
        codes: Disjoint<'a, u32>,
    },
    FakeQuant {
        output: Disjoint<'a, f32>,
    },
    Gradient {
        upstream: &'a [f32],
        output: Disjoint<'a, f32>,
    },
    Dequantize {
        codes: &'a [u32],
        output: Disjoint<'a, f32>,
    },
    /// Only the qparams are wanted.
    Nothing,
}

impl Work<'_> {
    pub(super) fn uses(&self) -> Uses {
        Uses {
            decodes: matches!(self, Self::FakeQuant { .. } | Self::Dequantize { .. }),
            encodes: !matches!(self, Self::Dequantize { .. } | Self::Nothing),
        }
    }

    /// Does it for a whole tensor. `thresholds` is empty, or has each block's ternary threshold.
    pub fn with_given(
        &self,
        arch: Arch,
        input: &[f32],
        reader: QParamReader<'_>,
        thresholds: &[f32],
    ) {
        let tiling = Tiling::new(reader.layout);
        pool::for_ranges(tiling.count(), tiling.per_task(), |tiles| {
            let mut tile = GivenTile::new(arch, reader, self.uses()).with_thresholds(thresholds);
            for span in tiles.map(|index| tiling.nth(index)) {
                // SAFETY: each task has its own tiles.
                unsafe { self.run(&tiling, span, tile.at(span), input) };
            }
        });
    }

    /// Does it for one tile, whose qparams are set.
    ///
    /// # Safety
    ///
    /// No other task may be given the same span.
    pub(super) unsafe fn run(
        &self,
        tiling: &Tiling<'_>,
        span: Span,
        tile: &mut Tile,
        input: &[f32],
    ) {
        let (at, words) = (tiling.values(span), tiling.words(span));
        let values = || Values { values: &input[at.clone()], first: at.start };
        // SAFETY: the caller's promise, and spans share no values and no words.
        unsafe {
            match self {
                Self::Quantize { codes } => {
                    tile.encode(values(), codes.part(words.start, words.len()))
                }
                Self::FakeQuant { output } => {
                    tile.fake_quant(values(), output.part(at.start, span.len))
                }
                Self::Gradient { upstream, output } => {
                    tile.gradient(values(), &upstream[at.clone()], output.part(at.start, span.len));
                }
                Self::Dequantize { codes, output } => {
                    tile.decode(&codes[words], output.part(at.start, span.len));
                }
                Self::Nothing => {}
            }
        }
    }
}
