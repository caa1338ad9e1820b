//! What an observer keeps, and how a batch changes it.

use burn::{
    backend::Dispatch,
    tensor::{DType, Device, FloatDType, Int, Tensor},
};
use cubequant::{HISTOGRAM_BINS, Layout, Scheme};

use super::{Observer, histogram::Histogram};
use crate::ops::PackedOps;

/// Until a block has seen a finite batch, its low end is above its high one.
#[derive(Debug, Clone)]
pub(super) struct Observed {
    pub low: Tensor<1>,
    pub high: Tensor<1>,
    /// In even bins from `low` to `high`.
    pub counts: Option<Tensor<1>>,
}

/// Each block's smallest and largest value. `layout` is that of `values`, with scales from a range.
pub(super) fn ranges<const D: usize>(values: Tensor<D>, layout: Layout) -> [Tensor<1>; 2] {
    let ends = Tensor::<1>::from_dispatch(Dispatch::packed_ranges(values.into_dispatch(), layout));
    let blocks = ends.dims()[0] / 2;
    [ends.clone().slice(..blocks), ends.slice(blocks..)]
}

impl Observed {
    pub fn empty(observer: Observer, blocks: usize, device: &Device) -> Self {
        let full = |count: usize, value: f32| Tensor::full([count], value, (device, DType::F32));
        let counts = observer.has_histogram().then(|| full(HISTOGRAM_BINS, 0.0));
        Self { low: full(blocks, f32::MAX), high: full(blocks, f32::MIN), counts }
    }

    /// A block's batch with an infinity, or with only NaN, leaves its range as it was, so that one
    /// step that overflows does not spoil a run. `layout` is the batch's.
    pub fn updated<const D: usize>(
        self,
        batch: Tensor<D>,
        observer: Observer,
        layout: Layout,
    ) -> Self {
        let [low, high] =
            ranges(batch.clone(), layout).map(|ends| ends.to_device(&self.low.device()));
        let is_sound = low
            .clone()
            .lower_equal(high.clone())
            .bool_and(low.clone().greater_equal_elem(f32::MIN));
        let is_sound = is_sound.bool_and(high.clone().lower_equal_elem(f32::MAX));
        let is_first = self.low.clone().greater(self.high.clone());
        let update = |old: &Tensor<1>,
                      new: Tensor<1>,
                      outer: fn(Tensor<1>, Tensor<1>) -> Tensor<1>| {
            let moved = match observer {
                Observer::MovingAverage(rate) => (old.clone() + (new.clone() - old.clone()) * rate)
                    .mask_where(is_first.clone(), new),
                _ => outer(old.clone(), new),
            };
            old.clone().mask_where(is_sound.clone(), moved)
        };
        let (low, high) =
            (update(&self.low, low, Tensor::min_pair), update(&self.high, high, Tensor::max_pair));
        let counts = self.histogram().map(|old| {
            let range = Tensor::cat(vec![low.clone(), high.clone()], 0).to_device(&batch.device());
            let added = Dispatch::packed_histogram(batch.into_dispatch(), range.into_dispatch());
            let added = Tensor::<1, Int>::from_dispatch(added)
                .cast(FloatDType::F32)
                .to_device(&low.device());
            old.rebinned(low.clone(), high.clone()) + added * is_sound.float().cast(DType::F32)
        });
        Self { low, high, counts }
    }

    /// The low and the high end of each block that the observer settles on.
    pub fn range(&self, observer: Observer, scheme: &Scheme) -> crate::Result<[Tensor<1>; 2]> {
        Ok(match (self.histogram(), observer) {
            (Some(histogram), Observer::Percentile(kept)) => histogram.percentile(kept),
            (Some(histogram), Observer::Kl) => histogram.least_divergence(scheme),
            (Some(histogram), _) => histogram.least_error(scheme)?,
            (None, _) => [self.low.clone(), self.high.clone()],
        })
    }

    fn histogram(&self) -> Option<Histogram> {
        let counts = self.counts.clone()?;
        Some(Histogram::new(counts, self.low.clone(), self.high.clone()))
    }
}
