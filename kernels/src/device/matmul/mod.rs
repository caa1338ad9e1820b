//! `input · weightᵀ`, decoding the weight in registers.

mod fma;
mod mma;
mod pairs;
mod stage;
mod weight;

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

use super::operand::dense;
use crate::Packed;

/// The input, with its leading axes as one.
struct Matrix {
    tensor: TensorHandle,
    rows: usize,
    row_stride: usize,
    col_stride: usize,
}

impl Matrix {
    /// Copies the tensor only if no single stride leads from row to row.
    fn new(client: &Client, tensor: &TensorHandle) -> Self {
        let axes = tensor.shape().iter().copied().zip(tensor.strides().iter().copied());
        let mut axes = axes.rev();
        let (_, col_stride) = axes.next().unwrap_or((1, 1));
        let (mut rows, mut row_stride) = (1, 0);
        for (size, stride) in axes.filter(|axis| axis.0 != 1) {
            if rows == 1 {
                row_stride = stride;
            } else if stride != rows * row_stride {
                return Self::new(client, &dense(client, tensor));
            }
            rows *= size;
        }
        Self { tensor: tensor.clone(), rows, row_stride, col_stride }
    }
}

/// No operand is empty, and `output` is dense.
pub(super) fn launch(
    client: &Client,
    input: &TensorHandle,
    weight: &Packed<Handle>,
    output: &TensorHandle,
) {
    let input = Matrix::new(client, input);
    match mma::Plan::new(client, &input, weight) {
        Some(plan) => plan.launch(client, &input, weight, output),
        None => fma::launch(client, &input, weight, output),
    }
}
