//! `input · weightᵀ`, decoding the weight on the way.

mod cmma;
mod fma;
mod input;
mod mma;
mod weight;

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

use self::input::{Input, Matrix};
use super::floats::clear;
use crate::Packed;

/// `output` is dense.
pub(super) fn launch(
    client: &Client,
    input: &TensorHandle,
    weight: &Packed<Handle>,
    output: &TensorHandle,
) {
    match (output.shape().num_elements(), weight.layout.cols()) {
        (0, _) => return,
        (_, 0) => return clear(client, output),
        _ => {}
    }
    let mut input = Matrix::new(client, input);
    if mma::repays_padding(client, &input, &weight.layout) {
        input = input.padded(client).unwrap_or(input);
    }
    if let Some(plan) = mma::Plan::new(client, &input, &weight.layout) {
        mma::launch(client, &input, weight, output, plan);
    } else if let Some(plan) = cmma::Plan::new(client, &input, &weight.layout) {
        cmma::launch(client, &input, weight, output, plan);
    } else {
        fma::launch(client, &input, weight, output);
    }
}
