//! The backward pass of fake-quant with learned parameters.

use std::sync::Mutex;

use pulp::Arch;

use super::{
    tile::{GradientTerms, Uses, Values},
    tiling::{GivenTile, Span, Tiling},
};
use crate::{
    host::{
        runtime::{
            memory::Aligned,
            pool::{self, Disjoint},
        },
        simd::lanes::Vectorize,
    },
    tensor::params::QParamReader,
};

/// Writes the input's gradient, and returns that of the parameters' floats. Each task sums its own
/// tiles, and their sums are added in order, so that a run can be repeated bit for bit.
pub(crate) fn backward(
    arch: Arch,
    input: &[f32],
    upstream: &[f32],
    reader: QParamReader<'_>,
    output: &Disjoint<'_, f32>,
) -> Vec<f32> {
    let (layout, tiling) = (reader.layout, Tiling::new(reader.layout));
    let (kinds, parts) = (layout.format().floats(), Mutex::new(Vec::new()));
    pool::for_ranges(tiling.count(), tiling.per_task(), |tiles| {
        let spans = tiles.clone().map(|index| tiling.nth(index));
        let last = |span: Span| tiling.first_block(Span { col: span.col + span.len - 1, ..span });
        let first = spans.clone().map(|span| tiling.first_block(span)).min().unwrap_or(0);
        let mut sums =
            vec![vec![0.0; spans.clone().map(last).max().unwrap_or(0) + 1 - first]; kinds];
        let mut tile = GivenTile::new(arch, reader, Uses { decodes: true, encodes: true });
        let mut buffers = [tiling.cols; 2].map(Aligned::new);
        for span in spans {
            let at = tiling.values(span);
            let values = Values { values: &input[at.clone()], first: at.start };
            let [scales, zero_points] = buffers.each_mut().map(|buffer| &mut buffer[..span.len]);
            // SAFETY: each task has its own tiles.
            let input = unsafe { output.part(at.start, span.len) };
            tile.at(span).learned_gradients(
                values,
                &upstream[at],
                GradientTerms { input, scales, zero_points },
            );
            arch.vectorize(
                #[inline(always)]
                || {
                    for (sums, terms) in sums.iter_mut().zip([scales, zero_points]) {
                        if layout.block_cols() == 1 {
                            add(&mut sums[tiling.first_block(span) - first..], terms);
                        } else {
                            tiling.blocks(span).for_each(|(block, part)| {
                                sums[block - first] += total(&terms[part])
                            });
                        }
                    }
                },
            );
        }
        parts.lock().expect("no task panics while it holds this").push((tiles.start, first, sums));
    });
    let mut parts = parts.into_inner().expect("no task panics while it holds this");
    parts.sort_unstable_by_key(|part| part.0);
    let mut totals = vec![0.0; kinds * layout.blocks()];
    for (_, first, sums) in parts {
        for (totals, sums) in totals.chunks_mut(layout.blocks()).zip(sums) {
            add(&mut totals[first..], &sums);
        }
    }
    totals
}

#[inline(always)]
fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

#[inline(always)]
fn total(terms: &[f32]) -> f32 {
    let ((whole, rest), mut sums) = (terms.as_chunks::<8>(), [0.0; 8]);
    whole.iter().for_each(|terms| add(&mut sums, terms));
    sums.iter().chain(rest).sum()
}
