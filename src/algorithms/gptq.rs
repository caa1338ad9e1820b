//! GPTQ (Frantar et al., 2022): each column's rounding error is corrected in the columns after it.
//!
//! With the Hessian `H = L · Lᵀ`, the output's squared error is `‖(W - Q) · L‖²`. Column `k` of
//! that product depends only on the columns from `k` on, so they are rounded from the last to the
//! first, each to what brings its own term nearest to zero. That is GPTQ's result, with no inverse
//! of `H`.
//!
//! YAQA (Tseng et al., 2025) adds a Hessian `M · Mᵀ` of the outputs, for an error of
//! `‖Mᵀ · (W - Q) · L‖²`. Rows then take turns too, and each makes up for the rows before it.

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::{
    cholesky::{self, Panel},
    download,
    factor::{Factor, indices},
    statistics::Statistics,
    upload,
};
use crate::{Gptq, QuantizeTensor, Result, Scales, burn_shims::untuned_matmul::untuned_matmul};

/// The values that `scales` are to round to nearest in place of `weight`.
pub(crate) fn targets(
    weight: &Tensor<2>,
    scales: &Scales,
    inputs: &Statistics,
    options: &Gptq,
) -> Result<Tensor<2>> {
    let round = weight.clone().quantize_with(scales)?.to_host()?.rounder();
    let part = |weight: Tensor<2>, first: usize, inputs: &Statistics| {
        let Some(factor) = Factor::new(inputs, options)? else { return Ok(weight) };
        let lacking = inputs
            .drift
            .clone()
            .map(|drift| untuned_matmul(weight.clone(), drift) * options.correction);
        corrected(weight, |row, col, value| round(first + row, col, value), &factor, &[], lacking)
    };
    if inputs.experts.is_empty() {
        return part(weight.clone(), 0, inputs);
    }
    let height = weight.dims()[0] / inputs.experts.len();
    let experts = inputs.experts.iter().zip((0..).step_by(height)).map(|(inputs, first)| {
        let weight = weight.clone().slice_dim(0, first..first + height);
        inputs.as_ref().map_or(Ok(weight.clone()), |inputs| part(weight, first, inputs))
    });
    Ok(Tensor::cat(experts.collect::<Result<_>>()?, 0))
}

/// The same with Hessians that are factored already. `outputs` has one for each group of rows, or
/// none. All groups but the last are of one size.
#[cfg(all(feature = "llm", feature = "autodiff"))]
pub(crate) fn two_sided_targets(
    weight: &Tensor<2>,
    scales: &Scales,
    inputs: &Factor,
    outputs: &[Factor],
) -> Result<Tensor<2>> {
    let round = weight.clone().quantize_with(scales)?.to_host()?.rounder();
    corrected(weight.clone(), round, inputs, outputs, None)
}

/// For rows that all have the same inputs. `round` takes a row, a column and a value. `lacking` is
/// the output error that the earlier layers caused, times the inputs.
fn corrected(
    weight: Tensor<2>,
    round: impl Fn(usize, usize, f32) -> f32 + Sync,
    Factor { order, panels, mean }: &Factor,
    outputs: &[Factor],
    lacking: Option<Tensor<2>>,
) -> Result<Tensor<2>> {
    let ([rows, cols], device) = (weight.dims(), weight.device());
    let sorted = indices(order, &device);
    let mut lacking = lacking.map_or(Vec::new(), |product| {
        cholesky::divide(product.select(1, sorted.clone()) / *mean, panels)
    });
    let groups = outputs.iter().map(|factor| Ok((&factor.order[..], factor.unit_columns()?)));
    let groups = groups.collect::<Result<Vec<_>>>()?;
    let (height, alone) =
        (outputs.first().map_or(1, |first| first.order.len()), (&[0][..], vec![Vec::new()]));

    let weight = weight.select(1, sorted);
    let (mut errors, mut targets) = (None::<Tensor<2>>, Vec::new());
    for Panel { columns, top, below, .. } in panels.iter().rev() {
        let (width, order) = (columns.len(), &order[columns.clone()]);
        let later =
            errors.clone().zip(below.clone()).map(|(errors, below)| untuned_matmul(errors, below));
        let terms = later.into_iter().chain(lacking.pop()).reduce(|a, b| a + b);
        let mut terms = terms.map_or_else(|| Ok(vec![0.0; rows * width]), download)?;
        let mut values = download(weight.clone().slice_dim(1, columns.clone()))?;
        let size = height * width;
        let by_group = values.par_chunks_mut(size).zip(terms.par_chunks_mut(size));
        by_group.enumerate().for_each(|(group, (values, terms))| {
            let (rows, couplings) = groups.get(group).unwrap_or(&alone);
            let mut left = vec![0.0; values.len()];
            for (place, &row) in rows.iter().enumerate().rev() {
                let (left, earlier) = left[place * width..].split_at_mut(width);
                add_combination(left, earlier, &couplings[place]);
                let [values, terms] =
                    [&mut *values, &mut *terms].map(|all| &mut all[row * width..][..width]);
                let round = |at: usize, value| round(group * height + row, order[at], value);
                round_row(values, terms, left, top, round);
            }
        });
        let so_far = [upload(terms, [rows, width], &device)].into_iter().chain(errors);
        errors = Some(Tensor::cat(so_far.collect(), 1));
        targets.insert(0, upload(values, [rows, width], &device));
    }
    let mut places = Vec::from_iter(0..cols);
    places.sort_by_key(|&place| order[place]);
    Ok(Tensor::cat(targets, 1).select(1, indices(&places, &device)))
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
