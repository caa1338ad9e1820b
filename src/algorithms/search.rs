//! Choosing scales and origins by the error that they leave.

use burn::tensor::Tensor;

use super::{grid::Grid, total};
use crate::{QuantizeTensor, Result, Scales};

/// Narrower grids are tried down to a fifth, ever further apart, as 8 bits clip far less than 2.
const NARROWER: u16 = 16;
/// The last is for scales that are powers of two.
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

/// The least squared error that a search finds. `importance` weighs each column's.
pub(crate) fn least_error(
    weight: &Tensor<2>,
    start: Scales,
    importance: Option<Tensor<1>>,
) -> Result<Scales> {
    let errors = |scales: &Scales| -> Result<Tensor<2>> {
        let squares = (weight.clone().fake_quantize_with(scales)? - weight.clone()).square();
        Ok(importance.iter().fold(squares, |squares, own| squares * own.clone().unsqueeze()))
    };
    let (first, first_errors) = (Grid::of(&start)?, errors(&start)?);
    let mut search =
        Search { errors, least: first.sums(first_errors.clone()), best: first.clone() };
    let narrower =
        (1..=NARROWER).map(|at| 1.0 - 0.8 * (f32::from(at) / f32::from(NARROWER)).powi(2));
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
            .try_for_each(|own| search.consider(centre.slid(steps).stretched(own)))?;
    }
    let centre = search.best.clone();
    [0.98, 1.02].into_iter().try_for_each(|factor| search.consider(centre.stretched(factor)))?;

    // Blocks that share an outer scale cannot all have what they chose.
    let found = search.best.rounded()?;
    Ok(if total((search.errors)(&found)?)? < total(first_errors)? { found } else { start })
}

/// Half-quadratic quantization (Badri and Shaji, 2023): moves the origins to lower the error's
/// norm of order 0.7, which heeds outliers little.
pub(crate) fn half_quadratic(weight: &Tensor<2>, start: Scales) -> Result<Scales> {
    const ORDER: f32 = 0.7;
    const ROUNDS: i32 = 20;
    let mut grid = Grid::of(&start)?;
    let counts = grid.sums(weight.ones_like());
    let (mut best, mut least) = (start, f64::INFINITY);
    for round in 0..ROUNDS {
        let scales = grid.rounded()?;
        let errors = weight.clone() - weight.clone().fake_quantize_with(&scales)?;
        let sizes = errors.clone().abs();
        match total(sizes.clone())? {
            sum if sum < least => (best, least) = (scales, sum),
            _ => break,
        }
        let threshold =
            sizes.clone().clamp_min(1e-30).powf_scalar(ORDER - 1.0) / (10.0 * 1.01f32.powi(round));
        let outliers = (sizes - threshold).clamp_min(0.0) * errors.clone().sign();
        let shift = grid.sums(errors - outliers) / counts.clone();
        let is_offset = grid.layout.scheme().has_offsets();
        let shift = if is_offset { shift } else { -shift / grid.scales.clone() };
        grid.origins = Grid::of(&best)?.origins.map(|own| own + shift);
    }
    Ok(best)
}
