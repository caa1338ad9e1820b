//! A parameter of two or more axes as a matrix with a row for each output.
//!
//! A parameter is *swapped* if it has its outputs on axis 1, as a `Linear` does.

use burn::tensor::Tensor;

/// Queues no operation, and makes no copy, where the shape stays the same.
pub(crate) fn reshaped<const D: usize, const E: usize>(
    values: Tensor<D>,
    shape: [usize; E],
) -> Tensor<E> {
    if values.dims()[..] == shape[..] {
        return Tensor::from_dispatch(values.into_dispatch());
    }
    // Burn's `reshape` takes a 0 to mean the old size.
    if shape.contains(&0) {
        return Tensor::empty(shape, (&values.device(), values.dtype()));
    }
    values.reshape(shape)
}

/// A row for each index of the axes before `split`: a token of a `Linear`, a sample of a convolution.
pub(crate) fn as_rows<const D: usize>(values: Tensor<D>, split: usize) -> Tensor<2> {
    let shape = values.dims();
    reshaped(values, [shape[..split].iter().product(), shape[split..].iter().product()])
}

/// `shape` is that of [`WeightRole::matrix_shape`](crate::recipe::WeightRole::matrix_shape).
pub(crate) fn as_matrix<const D: usize>(
    values: Tensor<D>,
    shape: [usize; 2],
    swapped: bool,
) -> Tensor<2> {
    reshaped(if swapped { values.swap_dims(0, 1) } else { values }, shape)
}

/// The inverse of [`as_matrix`], for a parameter of `shape`.
pub(crate) fn from_matrix<const D: usize>(
    matrix: Tensor<2>,
    mut shape: [usize; D],
    swapped: bool,
) -> Tensor<D> {
    if !swapped {
        return reshaped(matrix, shape);
    }
    shape.swap(0, 1);
    reshaped(matrix, shape).swap_dims(0, 1)
}

/// Gives values without autodiff the autodiff of `model`, if it has any, as a constant.
#[cfg_attr(not(feature = "autodiff"), expect(unused_variables))]
pub(super) fn constant_like<const D: usize, const E: usize>(
    values: Tensor<D>,
    model: &Tensor<E>,
) -> Tensor<D> {
    #[cfg(feature = "autodiff")]
    if let Some(strategy) = model.gradient_checkpointing_strategy() {
        return Tensor::from_inner(values).with_gradient_checkpointing_strategy(strategy);
    }
    values
}

/// Gives values without autodiff the type and autodiff of `old`, as a leaf that trains if that
/// does.
pub(crate) fn leaf_like<const D: usize, const E: usize>(
    values: Tensor<D>,
    old: &Tensor<E>,
) -> Tensor<D> {
    let values = constant_like(values.cast(old.dtype()), old);
    if old.is_require_grad() { values.require_grad() } else { values }
}
