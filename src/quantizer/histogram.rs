//! Choosing a range from a histogram. Every candidate is scored at once, as a row of a matrix, so
//! nothing is read back.

use burn::tensor::{Bool, DType, Device, FloatDType, Int, Tensor, s};
use cubequant::{Granularity, HISTOGRAM_BINS, Scheme};

use crate::{QuantizeTensor, Result, Scales};

const BINS: f32 = HISTOGRAM_BINS as f32;
const CANDIDATES: usize = 64;
/// The share of the values that each step of [`Histogram::walked`] clips.
const STEP: f32 = 1e-5;

/// Places are measured in bins from `low`. A bin's values count as spread evenly over it.
pub(super) struct Histogram {
    counts: Tensor<1>,
    low: Tensor<1>,
    width: Tensor<1>,
}

/// `0, 1, 2, ...` in `f32`.
pub(super) fn counting(count: usize, device: &Device) -> Tensor<1> {
    Tensor::<1, Int>::arange(0..count as i64, (device, DType::I32)).cast(FloatDType::F32)
}

fn ones<const D: usize>(flags: Tensor<D, Bool>) -> Tensor<D> {
    flags.float().cast(DType::F32)
}

fn column(values: Tensor<1>) -> Tensor<2> {
    values.unsqueeze_dim(1)
}

fn row(values: Tensor<1>) -> Tensor<2> {
    values.unsqueeze_dim(0)
}

fn sums(matrix: Tensor<2>) -> Tensor<1> {
    matrix.sum_dim(1).squeeze_dim(1)
}

/// Each value's successor less the value, along the last axis.
fn differences<const D: usize>(values: Tensor<D>) -> Tensor<D> {
    values.clone().slice_dim(D - 1, 1..) - values.slice_dim(D - 1, ..-1)
}

/// `table` at whole places that are in it.
fn look_up<const D: usize>(table: Tensor<1>, places: Tensor<D>) -> Tensor<D> {
    let shape = places.dims();
    table.select(0, places.reshape([-1]).int()).reshape(shape)
}

/// The count below each edge.
fn below(counts: Tensor<1>) -> Tensor<1> {
    Tensor::cat(vec![counts.clone().slice(..1).zeros_like(), counts.cumsum(0)], 0)
}

fn width_of(low: Tensor<1>, high: Tensor<1>) -> Tensor<1> {
    (high / BINS - low / BINS).clamp_min(1e-36)
}

impl Histogram {
    pub fn new(counts: Tensor<1>, low: Tensor<1>, high: Tensor<1>) -> Self {
        Self { counts, width: width_of(low.clone(), high), low }
    }

    /// The counts over a range that includes this one.
    pub fn rebinned(self, low: Tensor<1>, high: Tensor<1>) -> Tensor<1> {
        let width = width_of(low.clone(), high);
        let is_same =
            low.clone().equal(self.low.clone()).bool_and(width.clone().equal(self.width.clone()));
        let edges = (low / BINS - self.low.clone() / BINS
            + self.counting(HISTOGRAM_BINS + 1) * width / BINS)
            / self.width.clone();
        let edges = (edges.clamp(0.0, 1.0) * BINS).slice_fill(s![-1..], BINS);
        let bins = edges.clone().floor().clamp_max(BINS - 1.0);
        let totals = look_up(below(self.counts.clone()), bins.clone())
            + look_up(self.counts.clone(), bins.clone()) * (edges - bins);
        differences(totals).clamp_min(0.0).mask_where(is_same.expand([HISTOGRAM_BINS]), self.counts)
    }

    pub fn percentile(&self, kept: f32) -> [Tensor<1>; 2] {
        let clipped = self.counts.clone().sum() * (1.0 - f64::from(kept) / 100.0);
        let depth = |counts: Tensor<1>| ones(counts.cumsum(0).lower_equal(clipped.clone())).sum();
        [depth(self.counts.clone()), BINS - depth(self.counts.clone().flip([0]))]
            .map(|place| self.value(place))
    }

    pub fn least_error(&self, scheme: &Scheme) -> Result<[Tensor<1>; 2]> {
        if scheme.bits() == 8 && scheme.is_integer() {
            return Ok(self.walked());
        }
        let (ends, scheme) = (self.shrunk(), scheme.with_granularity(Granularity::Axis(0))?);
        let shape = [CANDIDATES, HISTOGRAM_BINS];
        let [lows, highs] = ends.clone().map(|places| self.value(places));
        let scales = Scales::from_range(&scheme, shape, lows, highs)?;
        let centres = row(self.value(self.counting(HISTOGRAM_BINS) + 0.5)).expand(shape);
        let errors =
            (centres.clone().fake_quantize_with(&scales)? - centres) / row(self.width.clone());
        Ok(self.pick(ends, sums(errors.square() * row(self.counts.clone()))))
    }

    /// Compares the clipped counts with the same spread evenly within each level's cell.
    pub fn least_divergence(&self, scheme: &Scheme) -> [Tensor<1>; 2] {
        let (levels, ends) = ((1u32 << scheme.bits().min(8)) as f32, self.shrunk());
        let (first, end) = (column(ends[0].clone().floor()), column(ends[1].clone().ceil()));
        let (bins, cell) = (
            self.counting(HISTOGRAM_BINS),
            ((end.clone() - first.clone()) / levels).clamp_min(1.0),
        );
        // Zero is exact at any scale, so a ReLU's many zeros must not count.
        let counts = self
            .counts
            .clone()
            .mask_fill((bins.clone() + 0.5 - self.zero()).abs().lower_equal_elem(0.5), 0.0);
        let (bins, totals) = (row(bins), below(counts.clone()));
        let within =
            |edge: Tensor<2>| edge.max_pair(first.clone()).min_pair(end.clone()).clamp(0.0, BINS);
        let index = ((bins.clone() + 0.5 - first.clone()) / cell.clone()).floor();
        let bounds = [index.clone(), index + 1.0]
            .map(|index| within((first.clone() + index * cell.clone() - 0.5).ceil()));
        let between = |table: Tensor<1>, [from, to]: [Tensor<2>; 2]| {
            look_up(table.clone(), to) - look_up(table, from)
        };
        let filled = below(ones(counts.clone().greater_elem(0.0)));
        let spread =
            between(totals.clone(), bounds.clone()) / between(filled, bounds).clamp_min(1.0);

        // What is clipped piles up in the bins at the ends.
        let edges = row(self.counting(HISTOGRAM_BINS + 1)).expand([CANDIDATES, HISTOGRAM_BINS + 1]);
        let piled = edges.clone().mask_fill(edges.clone().lower_equal(first.clone()), 0.0);
        let clipped = differences(look_up(
            totals.clone(),
            piled.mask_fill(edges.greater_equal(end.clone()), BINS),
        ));
        let kept = between(totals, [within(first.clone()), within(end.clone())]);
        let [p, q] = [clipped / row(counts.sum()).clamp_min(1.0), spread / kept.clamp_min(1.0)];
        let divergences = sums(p.clone() * (p.clamp_min(1e-12) / q.clamp_min(1e-12)).log());
        // With no more bins than levels there is no rounding to see.
        let is_narrow = (end - first).squeeze_dim::<1>(1).lower_elem(levels);
        self.pick(ends, divergences.mask_fill(is_narrow, 1e30))
    }

    /// Clips a further [`STEP`] from whichever end that takes more bins off, until the error rises,
    /// as PyTorch's histogram observer does.
    fn walked(&self) -> [Tensor<1>; 2] {
        let steps = self.counting(CANDIDATES + 1);
        let clipped = column(steps.clone() * self.counts.clone().sum() * STEP);
        let depths = |counts: Tensor<1>| sums(ones(row(counts.cumsum(0)).lower(clipped.clone())));
        let lefts = depths(self.counts.clone());
        let rights = depths(self.counts.clone().flip([0])) + steps.clone().clamp_max(1.0);
        // Always taking the larger of two next steps orders them by their running minima.
        let [left, right] = [&lefts, &rights].map(|depths| differences(depths.clone()).cummin(0));
        let turns = self.counting(CANDIDATES) + sums(ones(row(right).greater_equal(column(left))));
        let taken = steps.slice(1..);
        let taken_left = sums(ones(row(turns).lower(column(taken.clone()))));
        let first = look_up(lefts, taken_left.clone()).clamp_max(BINS - 1.0);
        let end = (BINS - look_up(rights, taken - taken_left)).max_pair(first.clone() + 1.0);

        // Three times the integral of the squared error, in cells, up to each edge.
        let cell = column((end.clone() - first.clone()) / 256.0);
        let places =
            (row(self.counting(HISTOGRAM_BINS + 1)) - column(first.clone())) / cell.clone();
        let index = places.clone().floor().clamp(0.0, 255.0);
        let distance = places - index.clone() - 0.5;
        let integrals =
            differences(index) / 4.0 + differences(distance.clone().square() * distance);
        let errors = sums(integrals * cell.clone().square() * cell * row(self.counts.clone()));
        let has_moved = differences(end.clone() - first.clone()).lower_elem(0.0);
        let rises = ones(differences(errors).greater_elem(0.0).bool_and(has_moved));
        let last = ones(rises.cumsum(0).equal_elem(0.0)).sum();
        [first, end].map(|places| self.value(look_up(places, last.clone())))
    }

    /// The range within ever smaller distances of zero, down to about a fortieth.
    fn shrunk(&self) -> [Tensor<1>; 2] {
        let zero = self.zero();
        let peak = zero.clone().abs().max_pair((BINS - zero.clone()).abs());
        let reach = (self.counting(CANDIDATES) * -0.06).exp() * peak;
        [zero.clone() - reach.clone(), zero + reach].map(|places| places.clamp(0.0, BINS))
    }

    fn pick(&self, ends: [Tensor<1>; 2], scores: Tensor<1>) -> [Tensor<1>; 2] {
        let best =
            ones(ones(scores.clone().lower_equal(scores.min())).cumsum(0).equal_elem(0.0)).sum();
        ends.map(|places| {
            self.value(look_up(places, best.clone().clamp_max(CANDIDATES as f32 - 1.0)))
        })
    }

    fn zero(&self) -> Tensor<1> {
        (-self.low.clone() / self.width.clone()).clamp(-1e9, 1e9)
    }

    fn value(&self, places: Tensor<1>) -> Tensor<1> {
        self.low.clone() + places * self.width.clone()
    }

    fn counting(&self, count: usize) -> Tensor<1> {
        counting(count, &self.low.device())
    }
}
