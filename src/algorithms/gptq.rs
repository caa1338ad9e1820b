//! GPTQ (Frantar et al., 2022): each column's rounding error is corrected in the columns after it.
//!
//! With the Hessian `H = L · Lᵀ`, the output's squared error is `‖(W - Q) · L‖²`. Column `k` of
//! that product depends only on the columns from `k` on, so they are rounded from the last to the
//! first, each to what brings its own term nearest to zero. That is GPTQ's result, with no inverse
//! of `H`.

use burn::tensor::{DType, Int, Tensor, TensorData};
use rayon::prelude::*;

use super::{
    cholesky::{self, Panel},
    download,
    statistics::Statistics,
    upload,
};
use crate::{Error, Gptq, QuantizeTensor, Result, Scales};

/// Below this, `f32` cannot tell a singular matrix from one that is not.
const LEAST_DAMPING: f32 = 1e-4;
const MOST_DAMPING: f32 = 1e4;

/// The values that `scales` are to round to nearest in place of `weight`.
pub(crate) fn targets(
    weight: &Tensor<2>,
    scales: &Scales,
    inputs: &Statistics,
    options: &Gptq,
) -> Result<Tensor<2>> {
    let round = weight.clone().quantize_with(scales)?.to_host()?.rounder();
    if inputs.experts.is_empty() {
        return corrected(weight, round, inputs, options);
    }
    let height = weight.dims()[0] / inputs.experts.len();
    let experts = inputs.experts.iter().zip((0..).step_by(height)).map(|(inputs, first)| {
        let weight = weight.clone().slice_dim(0, first..first + height);
        let Some(inputs) = inputs else { return Ok(weight) };
        corrected(&weight, |row, col, value| round(first + row, col, value), inputs, options)
    });
    Ok(Tensor::cat(experts.collect::<Result<_>>()?, 0))
}

/// For rows that all have the same inputs. `round` takes a row, a column and a value.
fn corrected(
    weight: &Tensor<2>,
    round: impl Fn(usize, usize, f32) -> f32 + Sync,
    inputs: &Statistics,
    options: &Gptq,
) -> Result<Tensor<2>> {
    let ([rows, cols], device) = (weight.dims(), weight.device());
    let squares = download(inputs.squares.clone())?;
    let mean = (squares.iter().map(|&square| f64::from(square)).sum::<f64>() / cols as f64) as f32;
    let Some(hessian) = inputs.hessian.clone().filter(|_| mean.is_normal()) else {
        return Ok(weight.clone());
    };
    let mut order = Vec::from_iter((0..cols).rev());
    if options.act_order {
        order.sort_by(|&a, &b| squares[a].total_cmp(&squares[b]));
    }
    let indices = |order: &[usize]| {
        let data = TensorData::new(order.iter().map(|&col| col as i32).collect(), [cols]);
        Tensor::<1, Int>::from_data(data, (&device, DType::I32))
    };
    let sorted = indices(&order);
    let panels = damped(
        hessian.select(0, sorted.clone()).select(1, sorted.clone()) / mean,
        options.damping,
    )?;
    // With a correction, each term also gets the output error that the earlier layers caused.
    let mut lacking = inputs.drift.clone().map_or(Vec::new(), |drift| {
        let product = weight.clone().matmul(drift) * (options.correction / mean);
        cholesky::divide(product.select(1, sorted.clone()), &panels)
    });

    let weight = weight.clone().select(1, sorted);
    let (mut errors, mut targets) = (Vec::<Tensor<2>>::new(), Vec::new());
    for Panel { columns, top, below, .. } in panels.into_iter().rev() {
        let (width, order) = (columns.len(), &order[columns.clone()]);
        let later = below.map(|below| Tensor::cat(errors.clone(), 1).matmul(below));
        let terms = later.into_iter().chain(lacking.pop()).reduce(|a, b| a + b);
        let mut terms = terms.map_or_else(|| Ok(vec![0.0; rows * width]), download)?;
        let mut values = download(weight.clone().slice_dim(1, columns))?;
        let by_row = values.par_chunks_mut(width).zip(terms.par_chunks_mut(width));
        // Leaves the targets in `values`, and the errors in `terms`.
        by_row.enumerate().for_each(|(row, (values, terms))| {
            for (at, factors) in top.chunks(width).enumerate().rev() {
                let target = values[at] + terms[at] / factors[at];
                let error = values[at] - round(row, order[at], target);
                (values[at], terms[at]) = (target, error);
                terms[..at]
                    .iter_mut()
                    .zip(factors)
                    .for_each(|(term, factor)| *term += error * factor);
            }
        });
        errors.insert(0, upload(terms, [rows, width], &device));
        targets.insert(0, upload(values, [rows, width], &device));
    }
    let mut places = Vec::from_iter(0..cols);
    places.sort_by_key(|&place| order[place]);
    Ok(Tensor::cat(targets, 1).select(1, indices(&places)))
}

fn damped(hessian: Tensor<2>, damping: f32) -> Result<Vec<Panel>> {
    let mut damping = damping.max(LEAST_DAMPING);
    loop {
        match cholesky::factor(hessian.clone(), damping)? {
            Some(panels) => return Ok(panels),
            None if damping > MOST_DAMPING => return Err(Error::NonFiniteActivations),
            None => damping *= 10.0,
        }
    }
}
