//! The Cholesky factorization `L · Lᵀ`, in panels of columns. Only the square top of a panel goes
//! column by column, and the rest is matmuls.

use std::ops::Range;

use burn::tensor::{Tensor, s};

use super::{download, upload};
use crate::{Result, burn_shims::untuned_matmul::untuned_matmul};

const WIDTH: usize = 128;

pub(super) struct Panel {
    pub columns: Range<usize>,
    /// Its part on the diagonal.
    pub top: Tensor<2>,
    /// The transposed inverse of that.
    inverse: Tensor<2>,
    /// The rest, unless it is the last.
    pub below: Option<Tensor<2>>,
}

/// Factors `matrix + damping · I`, and gives the pivots too. It is `None` if rounding took away half
/// of the damping from one.
pub(super) fn factor(matrix: Tensor<2>, damping: f32) -> Result<Option<(Vec<Panel>, Vec<f32>)>> {
    let (size, mut rest, mut panels) = (matrix.dims()[0], matrix, Vec::new());
    for start in (0..size).step_by(WIDTH) {
        let width = WIDTH.min(size - start);
        let top = rest.clone().slice(s![..width, ..width]);
        let Some([top, inverse]) = factor_top(top, damping)? else { return Ok(None) };
        let mut below = None;
        if start + width < size {
            let lower = untuned_matmul(rest.clone().slice(s![width.., ..width]), inverse.clone());
            let known = untuned_matmul(lower.clone(), lower.clone().transpose());
            (rest, below) = (rest.slice(s![width.., width..]) - known, Some(lower));
        }
        panels.push(Panel { columns: start..start + width, top, inverse, below });
    }
    let pivots = pivots(&panels)?;
    Ok(pivots.iter().all(|&pivot| pivot > 0.0).then_some((panels, pivots)))
}

/// The factor and its transposed inverse. A kernel's failure shows only in its pivots, so that the
/// host need not wait for each panel.
fn factor_top(top: Tensor<2>, damping: f32) -> Result<Option<[Tensor<2>; 2]>> {
    let (width, device) = (top.dims()[0], top.device());
    #[cfg(feature = "cube")]
    if !crate::ops::check::is_host(&device) {
        use crate::ops::GptqOps;

        let both = burn::backend::Dispatch::factor_panel(top.into_dispatch(), damping);
        let both = Tensor::<2>::from_dispatch(both);
        let half = |start| both.clone().narrow(1, start, width).transpose();
        return Ok(Some([half(0), half(width)]));
    }
    let narrowed = |values: Vec<f64>| {
        upload(values.into_iter().map(|value| value as f32).collect(), [width; 2], &device)
    };
    let lower = factor_on_host(&download(top)?, width, damping.into());
    Ok(lower.map(|lower| [lower.clone(), transposed_inverse(&lower, width)].map(narrowed)))
}

/// In one read from the device.
fn pivots(panels: &[Panel]) -> Result<Vec<f32>> {
    let tops = panels.iter().map(|panel| panel.top.clone().flatten::<1>(0, 1));
    let tops = download(Tensor::cat(tops.collect(), 0))?;
    let diagonals = tops.chunks(WIDTH * WIDTH).zip(panels);
    let diagonals = diagonals.flat_map(|(top, panel)| top.iter().step_by(panel.columns.len() + 1));
    Ok(diagonals.copied().collect())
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
