//! The Cholesky factorization `L · Lᵀ`, in panels of columns. Only the square top of a panel is
//! factored on the host.

use std::ops::Range;

use burn::tensor::{Tensor, s};

use super::{download, upload};
use crate::{Result, burn_shims::untuned_matmul::untuned_matmul};

const WIDTH: usize = 128;

pub(super) struct Panel {
    pub columns: Range<usize>,
    /// Its part on the diagonal, row-major.
    pub top: Vec<f32>,
    /// The transposed inverse of that.
    inverse: Tensor<2>,
    /// The rest, unless it is the last.
    pub below: Option<Tensor<2>>,
}

/// Factors `matrix + damping · I`. It is `None` if rounding took away half of that from a pivot.
pub(super) fn factor(matrix: Tensor<2>, damping: f32) -> Result<Option<Vec<Panel>>> {
    let (size, device) = (matrix.dims()[0], matrix.device());
    let (mut rest, mut panels) = (matrix, Vec::new());
    for start in (0..size).step_by(WIDTH) {
        let width = WIDTH.min(size - start);
        let top = download(rest.clone().slice(s![..width, ..width]))?;
        let Some(top) = factor_on_host(&top, width, damping.into()) else { return Ok(None) };
        let narrowed = |values: &[f64]| Vec::from_iter(values.iter().map(|&value| value as f32));
        let inverse = upload(narrowed(&transposed_inverse(&top, width)), [width; 2], &device);
        let mut below = None;
        if start + width < size {
            let lower = untuned_matmul(rest.clone().slice(s![width.., ..width]), inverse.clone());
            let known = untuned_matmul(lower.clone(), lower.clone().transpose());
            (rest, below) = (rest.slice(s![width.., width..]) - known, Some(lower));
        }
        panels.push(Panel { columns: start..start + width, top: narrowed(&top), inverse, below });
    }
    Ok(Some(panels))
}

/// Each panel's columns of `values · L⁻ᵀ`.
pub(super) fn divide(mut values: Tensor<2>, panels: &[Panel]) -> Vec<Tensor<2>> {
    let solve = |panel: &Panel| {
        let width = panel.columns.len();
        let solved = untuned_matmul(values.clone().slice(s![.., ..width]), panel.inverse.clone());
        if let Some(below) = panel.below.clone() {
            values = values.clone().slice(s![.., width..])
                - untuned_matmul(solved.clone(), below.transpose());
        }
        solved
    };
    panels.iter().map(solve).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn factor_on_host(matrix: &[f32], size: usize, damping: f64) -> Option<Vec<f64>> {
    let mut lower = vec![0.0; size * size];
    for (row, col) in (0..size).flat_map(|row| (0..=row).map(move |col| (row, col))) {
        let known = dot(&lower[row * size..][..col], &lower[col * size..][..col]);
        let left = f64::from(matrix[row * size + col]) - known;
        lower[row * size + col] = match row == col {
            true => (left > -damping / 2.0).then(|| (left + damping).sqrt())?,
            false => left / lower[col * size + col],
        };
    }
    Some(lower)
}

fn transposed_inverse(lower: &[f64], size: usize) -> Vec<f64> {
    let mut inverse = vec![0.0; size * size];
    for (first, solved) in inverse.chunks_mut(size).enumerate() {
        for (at, row) in lower.chunks(size).enumerate().skip(first) {
            solved[at] =
                (f64::from(at == first) - dot(&row[first..at], &solved[first..at])) / row[at];
        }
    }
    inverse
}
