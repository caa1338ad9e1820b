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

use super::{
    cholesky::{self, Panel},
    factor::{Factor, indices},
    panel_rounding::PanelRounding,
    statistics::Statistics,
};
use crate::{Gptq, QuantizeTensor, Result, Scales, burn_shims::untuned_matmul::untuned_matmul};

/// The values that `scales` are to round to nearest in place of `weight`.
pub(crate) fn targets(
    weight: &Tensor<2>,
    scales: &Scales,
    inputs: &Statistics,
    options: &Gptq,
) -> Result<Tensor<2>> {
    let rounding = PanelRounding::new(weight.clone().quantize_with(scales)?, &[])?;
    let part = |weight: Tensor<2>, first: usize, inputs: &Statistics| {
        let Some(factor) = Factor::new(inputs, options)? else { return Ok(weight) };
        let lacking = inputs
            .drift
            .clone()
            .map(|drift| untuned_matmul(weight.clone(), drift) * options.correction);
        corrected(weight, &rounding, first, &factor, lacking)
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
    let rounding = PanelRounding::new(weight.clone().quantize_with(scales)?, outputs)?;
    corrected(weight.clone(), &rounding, 0, inputs, None)
}

/// For the rows from `first_row` on, which all have the same inputs. `lacking` is the output error
/// that the earlier layers caused, times the inputs.
fn corrected(
    weight: Tensor<2>,
    rounding: &PanelRounding<'_>,
    first_row: usize,
    Factor { order, panels, mean, .. }: &Factor,
    lacking: Option<Tensor<2>>,
) -> Result<Tensor<2>> {
    let (cols, device) = (weight.dims()[1], weight.device());
    let sorted = indices(order, &device);
    let mut lacking = lacking.map_or(Vec::new(), |product| {
        cholesky::divide(product.select(1, sorted.clone()) / *mean, panels)
    });
    let weight = weight.select(1, sorted);
    let (mut errors, mut targets) = (None::<Tensor<2>>, Vec::new());
    for Panel { columns, top, below, .. } in panels.iter().rev() {
        let values = weight.clone().slice_dim(1, columns.clone());
        let later =
            errors.clone().zip(below.clone()).map(|(errors, below)| untuned_matmul(errors, below));
        let terms = later.into_iter().chain(lacking.pop()).reduce(|a, b| a + b);
        let terms = terms.unwrap_or_else(|| values.zeros_like());
        let [rounded, left] =
            rounding.round(first_row, &order[columns.clone()], top.clone(), values, terms)?;
        errors = Some(Tensor::cat([left].into_iter().chain(errors).collect(), 1));
        targets.insert(0, rounded);
    }
    let mut places = Vec::from_iter(0..cols);
    places.sort_by_key(|&place| order[place]);
    Ok(Tensor::cat(targets, 1).select(1, indices(&places, &device)))
}
