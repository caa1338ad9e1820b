//! `input · weightᵀ`, decoding the weight on the way.

mod cmma;
mod epilogue;
mod fma;
mod mma;
mod norm;
mod weight;

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

use super::{
    io::{floats::clear, input::Matrix},
    launch::operand::new_tensor,
};
use crate::{Fused, Packed};

/// `output` and the tensors of `fused` are dense.
pub(super) fn launch(
    client: &Client,
    input: &TensorHandle,
    weight: &Packed<Handle>,
    fused: &Fused<TensorHandle>,
    output: &TensorHandle,
) {
    match (output.shape().num_elements(), weight.layout.cols()) {
        (0, _) => return,
        (_, 0) => return clear(client, output),
        _ => {}
    }
    let mut input = Matrix::new(client, input);
    if fma::is_direct(client, &input, &weight.layout, fused) {
        return fma::launch_direct(client, &input, weight, fused, output);
    }
    if let Some((gain, epsilon)) = &fused.norm {
        input = norm::launch(client, &input, &Matrix::new(client, gain), *epsilon);
    }
    if mma::repays_padding(client, &input, &weight.layout) {
        input = input.padded(client).unwrap_or(input);
    }
    if let Some(plan) = mma::Plan::new(client, &input, &weight.layout) {
        mma::launch(client, &input, weight, fused, output, plan);
    } else if let Some(plan) = cmma::Plan::new(client, &input, &weight.layout) {
        if fused.has_epilogue() {
            let sums = new_tensor(client, &[1, input.rows, weight.layout.rows()], output.dtype);
            cmma::launch(client, &input, weight, &sums, plan);
            epilogue::launch(client, &sums, fused, output);
        } else {
            cmma::launch(client, &input, weight, output, plan);
        }
    } else {
        fma::launch(client, &input, weight, fused, output);
    }
}
