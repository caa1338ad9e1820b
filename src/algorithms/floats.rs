//! Tensors of `f32`: to the host, from it, and into one number.

use burn::tensor::{DType, Device, Int, Tensor, TensorData, activation::log_softmax};

use crate::{Error, Result, burn_shims::readback::ReadBack};

pub(crate) fn download<const D: usize>(values: Tensor<D>) -> Result<Vec<f32>> {
    values.read_vec()
}

pub(crate) fn upload<const D: usize>(
    values: Vec<f32>,
    shape: [usize; D],
    device: &Device,
) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values, shape), (device, DType::F32))
}

/// `rows` are in range, and there is at least one.
pub(crate) fn select_rows(matrix: Tensor<2>, rows: &[usize]) -> Tensor<2> {
    if rows.iter().copied().eq(0..matrix.dims()[0]) {
        return matrix;
    }
    let data = TensorData::new(rows.iter().map(|&row| row as i32).collect(), [rows.len()]);
    let indices = Tensor::<1, Int>::from_data(data, (&matrix.device(), DType::I32));
    matrix.select(0, indices)
}

/// By rows first, which keeps a long sum accurate.
pub(crate) fn total(values: Tensor<2>) -> Result<f64> {
    values.sum_dim(1).sum().read_scalar()
}

/// Each row sums to the KL divergence of `actual` from `expected`, which are both logits.
pub(crate) fn kl_terms(expected: Tensor<2>, actual: Tensor<2>) -> Tensor<2> {
    let [expected, actual] = [expected, actual].map(|logits| log_softmax(logits, 1));
    let shares = expected.clone().exp();
    // A class that is masked out has a logarithm of minus infinity.
    (expected - actual).mask_fill(shares.clone().equal_elem(0.0), 0.0) * shares
}

/// In `f32` and row-major, so that the many passes over it read memory in order.
pub(crate) fn dense(matrix: Tensor<2>) -> Tensor<2> {
    let shape = matrix.dims();
    matrix.without_autodiff().cast(DType::F32).flatten::<1>(0, 1).reshape(shape)
}

pub(crate) fn check_finite(matrix: Tensor<2>) -> Result<()> {
    let is_finite = matrix.dims().contains(&0) || matrix.is_finite().all().read_scalar()?;
    if is_finite { Ok(()) } else { Err(Error::NonFinite) }
}
