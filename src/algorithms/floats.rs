//! Tensors of `f32`: to the host, from it, and into one number.

use burn::tensor::{DType, Device, Tensor, TensorData};

use crate::{Error, Result};

pub(crate) fn download<const D: usize>(values: Tensor<D>) -> Result<Vec<f32>> {
    values.try_into_vec_as().map_err(Error::device)
}

pub(crate) fn upload<const D: usize>(
    values: Vec<f32>,
    shape: [usize; D],
    device: &Device,
) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values, shape), (device, DType::F32))
}

/// By rows first, which keeps a long sum accurate.
pub(crate) fn total(values: Tensor<2>) -> Result<f64> {
    values.sum_dim(1).sum().try_into_scalar().map_err(Error::device)
}

/// In `f32` and row-major, so that the many passes over it read memory in order.
pub(crate) fn dense(matrix: Tensor<2>) -> Tensor<2> {
    let shape = matrix.dims();
    matrix.without_autodiff().cast(DType::F32).flatten::<1>(0, 1).reshape(shape)
}

pub(crate) fn check_finite(matrix: Tensor<2>) -> Result<()> {
    let is_finite = matrix.dims().contains(&0)
        || matrix.is_finite().all().try_into_scalar().map_err(Error::device)?;
    if is_finite { Ok(()) } else { Err(Error::NonFinite) }
}
