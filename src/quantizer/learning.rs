//! Learned qparams: where they start, and how the optimizer's parameters give them.

use burn::tensor::Tensor;
use cubequant::{Layout, Scheme};

use super::{ActivationQuant, Learned, histogram::counting, observer::ranges};
use crate::{QuantizeTensor, Result};

/// About the size of a freshly initialized weight.
const USUAL_PEAK: f32 = 0.05;

/// The scales and any zero points or offsets that fit the values. A block of zeros says nothing of what it will
/// hold, so it gets those of the tensor's largest magnitude, or of a usual one.
pub(super) fn start<const D: usize>(values: Tensor<D>, layout: &Layout) -> Result<Tensor<1>> {
    let (scheme, shape) = (layout.scheme(), values.dims());
    let same_blocks = Layout::new(&Scheme::signed(8).block(layout.block()).build()?, &shape)?;
    let [low, high] = ranges(values.clone(), same_blocks);
    let peaks = low.abs().max_pair(high.abs());
    let peak = peaks.clone().max();
    let peak = peak.clone().mask_fill(peak.equal_elem(0.0), USUAL_PEAK);
    let filler = (counting(values.shape().num_elements(), &values.device()) * 2.0).sin() * peak;
    let [chosen, usual] =
        [values.fit_scales(scheme)?.floats()?, filler.reshape(shape).fit_scales(scheme)?.floats()?];
    let is_empty = peaks.clone().repeat_dim(0, chosen.dims()[0] / peaks.dims()[0]).equal_elem(0.0);
    Ok(chosen.mask_where(is_empty, usual))
}

/// An end of the range grows by a factor of e for each quarter that its parameter moves, which
/// Adam's usual rates cover in a few hundred steps. It cannot cross zero. Stored parameters are
/// in this unit, so it cannot change.
const CLIPPING_RATE: f32 = 4.0;

/// `start` has the scales and then any zero points or offsets, and so does the result.
pub(super) fn floats(
    settings: &ActivationQuant,
    start: Tensor<1>,
    learned: Tensor<1>,
) -> Tensor<1> {
    let (scheme, count) = (&settings.scheme, start.dims()[0]);
    let halves = |both: Tensor<1>| (both.clone().slice(..count / 2), both.slice(count / 2..));
    if settings.learn != Some(Learned::Clipping) {
        if learned.dims()[0] == count {
            return learned + start;
        }
        let (scales, zero_points) = halves(start);
        return Tensor::cat(vec![learned + scales, zero_points], 0);
    }
    let factors = (learned * CLIPPING_RATE).exp();
    if !scheme.has_zero_points() && !scheme.has_offsets() {
        return factors * start;
    }
    let ((scales, zero_points), (above, below)) = (halves(start), halves(factors));
    let (bottom, top) = scheme.levels().into_inner();
    let both = if scheme.has_offsets() {
        let growth = (above.clone() - below.clone()) * zero_points.clone() / (top - bottom);
        [above * scales + growth, below * zero_points]
    } else {
        // Both ends, in the steps that learning started from.
        let (high, depth) = (above * (top - zero_points.clone()), below * (zero_points - bottom));
        let stretch = (high + depth.clone()) / (top - bottom);
        [stretch.clone() * scales, depth / stretch + bottom]
    };
    Tensor::cat(both.into(), 0)
}
