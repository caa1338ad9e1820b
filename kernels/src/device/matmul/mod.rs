//! `input · weightᵀ`, decoding the weight on the way.

mod cmma;
mod epilogue;
mod fma;
mod gradient;
mod mma;
mod norm;
mod routes;
mod weight;

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

use self::routes::Batch;
use super::{
    io::{floats::clear, input::Matrix},
    launch::operand::new_tensor,
};
use crate::{ExpertsLayer, Fused, Packed};

/// `output` and the tensors of `fused` are dense.
pub(super) fn launch(
    client: &Client,
    input: &TensorHandle,
    weight: &Packed<Handle>,
    fused: &Fused<TensorHandle>,
    output: &TensorHandle,
) {
    if has_products(client, weight.layout.cols(), output) {
        let input = Matrix::new(client, input);
        let batch = Batch::new(input.rows, weight.layout.rows());
        multiply(client, input, weight, batch, fused, output);
    }
}

/// `ids` and `output` are dense.
pub(super) fn launch_experts(
    client: &Client,
    layer: &ExpertsLayer,
    input: &TensorHandle,
    ids: &TensorHandle,
    weight: &Packed<Handle>,
    output: &TensorHandle,
) {
    if has_products(client, weight.layout.cols(), output) {
        let batch = Batch::of_experts(client, layer, ids);
        multiply(client, Matrix::new(client, input), weight, batch, &Fused::default(), output);
    }
}

/// `ids` and `output` are dense.
pub(super) fn launch_experts_gradient(
    client: &Client,
    layer: &ExpertsLayer,
    upstream: &TensorHandle,
    ids: &TensorHandle,
    weight: &Packed<Handle>,
    output: &TensorHandle,
) {
    if has_products(client, layer.outputs(), output) {
        let batch = Batch::of_experts(client, layer, ids);
        gradient::launch(client, &Matrix::new(client, upstream), weight, batch, output);
    }
}

/// If there is nothing to multiply, it fills `output` itself.
fn has_products(client: &Client, terms: usize, output: &TensorHandle) -> bool {
    let has_outputs = output.shape().num_elements() > 0;
    if has_outputs && terms == 0 {
        clear(client, output);
    }
    has_outputs && terms > 0
}

fn multiply(
    client: &Client,
    mut input: Matrix,
    weight: &Packed<Handle>,
    batch: Batch<'_>,
    fused: &Fused<TensorHandle>,
    output: &TensorHandle,
) {
    if fma::is_direct(client, batch, &weight.layout, fused) {
        return fma::launch_direct(client, &input, weight, batch, fused, output);
    }
    if let Some((gain, epsilon)) = &fused.norm {
        input = norm::launch(client, &input, &Matrix::new(client, gain), *epsilon);
    }
    if mma::repays_padding(client, &input, &weight.layout, batch) {
        input = input.padded(client).unwrap_or(input);
    }
    if let Some(plan) = mma::Plan::new(client, &input, &weight.layout, batch) {
        mma::launch(client, &input, weight, batch, fused, output, plan);
    } else if let Some(plan) =
        cmma::Plan::new(client, &input, &weight.layout).filter(|_| !batch.is_gathered())
    {
        if fused.has_epilogue() {
            let sums = new_tensor(client, &[1, input.rows, weight.layout.rows()], output.dtype);
            cmma::launch(client, &input, weight, &sums, plan);
            epilogue::launch(client, &sums, fused, output);
        } else {
            cmma::launch(client, &input, weight, output, plan);
        }
    } else {
        fma::launch(client, &input, weight, batch, fused, output);
    }
}
