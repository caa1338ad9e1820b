//! Choosing qparams by the error that they leave.

use burn::tensor::Tensor;
use cubequant::Scheme;

use super::{grid::Grid, total};
use crate::{ClipSearch, Error, Hqq, QuantizeTensor, Result, Scales};

/// Factors for wider ranges. The last is for scales that are powers of two.
const WIDER: [f32; 4] = [1.03, 1.07, 1.15, 2.0];

struct Search<E> {
    errors: E,
    best: Grid,
    least: Tensor<1>,
}

impl<E: Fn(&Scales) -> Result<Tensor<2>>> Search<E> {
    fn consider(&mut self, grid: Grid) -> Result<()> {
        let errors = grid.sums((self.errors)(&grid.rounded()?)?);
        let is_better = errors.clone().lower(self.least.clone());
        self.least = self.least.clone().mask_where(is_better.clone(), errors);
        self.best = self.best.clone().mixed(is_better, grid);
        Ok(())
    }
}

/// Searches for the qparams with the least squared error. `importance` weights each value's.
pub(crate) fn least_error(
    weight: &Tensor<2>,
    start: Scales,
    importance: Option<Tensor<2>>,
    &ClipSearch { candidates, max_shrink }: &ClipSearch,
) -> Result<Scales> {
    let errors = |scales: &Scales| -> Result<Tensor<2>> {
        let squares = (weight.clone().fake_quantize_with(scales)? - weight.clone()).square();
        Ok(importance.iter().fold(squares, |squares, weights| squares * weights.clone()))
    };
    let (first, first_errors) = (Grid::of(&start)?, errors(&start)?);
    let mut search =
        Search { errors, least: first.sums(first_errors.clone()), best: first.clone() };
    // They are closest near 1, as 8 bits clip far less than 2.
    let narrower =
        (1..=candidates).map(|at| 1.0 - max_shrink * (at as f32 / candidates as f32).powi(2));
    narrower.chain(WIDER).try_for_each(|factor| search.consider(first.stretched(factor)))?;

    let scheme = first.layout.scheme();
    let slides: &[f32] = match () {
        () if scheme.has_offsets() => &[-0.4, -0.15, 0.15, 0.4],
        () if scheme.has_zero_points() => &[-1.0, 1.0],
        () => &[],
    };
    let centre = search.best.clone();
    for &steps in slides {
        [0.94, 1.0, 1.06]
            .into_iter()
            .try_for_each(|factor| search.consider(centre.slid(steps).stretched(factor)))?;
    }
    let centre = search.best.clone();
    [0.98, 1.02].into_iter().try_for_each(|factor| search.consider(centre.stretched(factor)))?;

    // Blocks that share an outer scale cannot all have what they chose.
    let found = search.best.rounded()?;
    Ok(if total((search.errors)(&found)?)? < total(first_errors)? { found } else { start })
}

/// Whether it has the zero points or the offsets that [`half_quadratic`] moves.
pub(crate) fn is_asymmetric(scheme: &Scheme) -> bool {
    scheme.has_offsets() || scheme.has_zero_points()
}

/// Refuses half-quadratic quantization where it would do nothing.
pub(crate) fn check_any_is_asymmetric<'a>(
    mut schemes: impl Iterator<Item = &'a Scheme>,
) -> Result<()> {
    let expected = "a scheme with offsets or zero points, such as `uint4-g64-offset`";
    let error = || Error::setting("hqq", expected, "none".into());
    schemes.any(is_asymmetric).then_some(()).ok_or_else(error)
}

/// Half-quadratic quantization (Badri and Shaji, 2023): moves the zero points or offsets to lower a
/// norm of the error in which outliers count little.
pub(crate) fn half_quadratic(weight: &Tensor<2>, start: Scales, options: &Hqq) -> Result<Scales> {
    let mut grid = Grid::of(&start)?;
    let counts = grid.sums(weight.ones_like());
    let (mut best, mut least) = (start, f64::INFINITY);
    for round in 0..options.iterations as i32 {
        let scales = grid.rounded()?;
        let errors = weight.clone() - weight.clone().fake_quantize_with(&scales)?;
        let sizes = errors.clone().abs();
        match total(sizes.clone())? {
            sum if sum < least => (best, least) = (scales, sum),
            _ => break,
        }
        let threshold = sizes.clone().clamp_min(1e-30).powf_scalar(options.norm - 1.0)
            / (10.0 * 1.01f32.powi(round));
        let outliers = (sizes - threshold).clamp_min(0.0) * errors.clone().sign();
        let shift = grid.sums(errors - outliers) / counts.clone();
        let is_offset = grid.layout.scheme().has_offsets();
        let shift = if is_offset { shift } else { -shift / grid.scales.clone() };
        grid.zero_points = Grid::of(&best)?.zero_points.map(|zero_points| zero_points + shift);
    }
    Ok(best)
}
