//! Rounding one panel of [GPTQ](super::gptq), from its last column to its first.

#[cfg(feature = "cube")]
use burn::backend::Dispatch;
use burn::tensor::Tensor;
use rayon::prelude::*;

use super::{download, factor::Factor, upload};
#[cfg(feature = "cube")]
use crate::ops::{GptqOps, check::is_host};
use crate::{PackedTensor, Result};

/// Takes a row, a column and a value.
type Rounder = Box<dyn Fn(usize, usize, f32) -> f32 + Sync>;

/// Rows that make up for each other's errors.
struct Group<'a> {
    /// The row that each place holds. The last place is rounded first.
    order: &'a [usize],
    /// How much each place takes of the later places' errors.
    couplings: Vec<Vec<f32>>,
}

pub(super) struct PanelRounding<'a>(Method<'a>);

enum Method<'a> {
    Host(Rounder, Vec<Group<'a>>),
    /// A unit takes each row, so this is for rows that stand alone.
    #[cfg(feature = "cube")]
    Kernel(Box<PackedTensor<2>>),
}

impl<'a> PanelRounding<'a> {
    /// By the qparams of `grid`. `outputs` has a factor for each group of rows, or none.
    pub fn new(grid: PackedTensor<2>, outputs: &'a [Factor]) -> Result<Self> {
        #[cfg(feature = "cube")]
        if outputs.is_empty() && !is_host(&grid.device()) {
            return Ok(Self(Method::Kernel(Box::new(grid))));
        }
        let group = |factor: &'a Factor| {
            Ok(Group { order: &factor.order, couplings: factor.unit_columns()? })
        };
        let groups = outputs.iter().map(group).collect::<Result<_>>()?;
        Ok(Self(Method::Host(Box::new(grid.to_host()?.rounder()), groups)))
    }

    /// `values` are the weight's at `columns`, from `first_row` on. `top` is the panel's square of
    /// the factor, and `terms` are the later panels' errors times the factor. Gives the targets,
    /// and the errors.
    pub fn round(
        &self,
        first_row: usize,
        columns: &[usize],
        top: Tensor<2>,
        values: Tensor<2>,
        terms: Tensor<2>,
    ) -> Result<[Tensor<2>; 2]> {
        let (shape, device) = (values.dims(), values.device());
        match &self.0 {
            Method::Host(round, groups) => {
                let mut panel = [download(values)?, download(terms)?];
                let round = |row, at: usize, value| round(first_row + row, columns[at], value);
                round_groups(&mut panel, &download(top)?, columns.len(), groups, round);
                Ok(panel.map(|floats| upload(floats, shape, &device)))
            }
            #[cfg(feature = "cube")]
            Method::Kernel(grid) => {
                let both = Dispatch::round_panel(
                    values.into_dispatch(),
                    terms.into_dispatch(),
                    top.transpose().into_dispatch(),
                    super::factor::indices(columns, &device).into_dispatch(),
                    grid.buffers(),
                    grid.layout().clone(),
                    first_row,
                );
                let (both, rows) = (Tensor::<2>::from_dispatch(both), shape[0]);
                Ok([both.clone().slice(..rows), both.slice(rows..)])
            }
        }
    }
}

/// `values` leave with the targets, and `terms` with the errors.
fn round_groups(
    [values, terms]: &mut [Vec<f32>; 2],
    top: &[f32],
    width: usize,
    groups: &[Group<'_>],
    round: impl Fn(usize, usize, f32) -> f32 + Sync,
) {
    let alone = Group { order: &[0], couplings: vec![Vec::new()] };
    let height = groups.first().unwrap_or(&alone).order.len();
    let by_group = values.par_chunks_mut(height * width).zip(terms.par_chunks_mut(height * width));
    by_group.enumerate().for_each(|(group, (values, terms))| {
        let Group { order, couplings } = groups.get(group).unwrap_or(&alone);
        let mut left = vec![0.0; values.len()];
        for (place, &row) in order.iter().enumerate().rev() {
            let (left, earlier) = left[place * width..].split_at_mut(width);
            add_combination(left, earlier, &couplings[place]);
            let [values, terms] =
                [&mut *values, &mut *terms].map(|all| &mut all[row * width..][..width]);
            round_row(values, terms, left, top, |at, value| round(group * height + row, at, value));
        }
    });
}

fn add_combination(sums: &mut [f32], rows: &[f32], factors: &[f32]) {
    for (row, factor) in rows.chunks(sums.len()).zip(factors) {
        sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += factor * value);
    }
}

/// Rounds one row of a panel. `left` comes with what the row is to make up for in other rows, and
/// leaves with its own terms over their pivots. `values` leaves with the targets, and `terms` with
/// the errors.
fn round_row(
    values: &mut [f32],
    terms: &mut [f32],
    left: &mut [f32],
    top: &[f32],
    round: impl Fn(usize, f32) -> f32,
) {
    for (at, factors) in top.chunks(values.len()).enumerate().rev() {
        let carried = terms[at] / factors[at];
        let target = values[at] + carried + left[at];
        let error = values[at] - round(at, target);
        (values[at], terms[at], left[at]) = (target, error, error + carried);
        terms[..at].iter_mut().zip(factors).for_each(|(term, factor)| *term += error * factor);
    }
}
