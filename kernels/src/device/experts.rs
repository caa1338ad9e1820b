//! The gathered matmul of a mixture of experts, and its gradient.

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

use super::{
    launch::operand::{check_indices, check_layout, check_operand, dense, new_output},
    matmul,
};
use crate::{ExpertsLayer, Packed, Result};

/// Checks the operands that both functions have, and gives the ids without gaps.
fn checked_ids(
    client: &Client,
    layer: &ExpertsLayer,
    ids: &TensorHandle,
    weight: &Packed<Handle>,
) -> Result<TensorHandle> {
    layer.check_weight(&weight.layout)?;
    check_layout(client, &weight.layout)?;
    check_indices(client, "ids", ids, &[layer.tokens, layer.chosen])?;
    Ok(if layer.pairs() == 0 { ids.clone() } else { dense(client, ids) })
}

/// What an [`ExpertsLayer`] gives, in the input's type. Each product is as [`matmul`](super::matmul())'s.
///
/// Ids are integers of 32 or 64 bits, and stay on the device. One that is out of range gives a row of NaN.
///
/// # Errors
///
/// [The usual ones](crate::device#errors).
pub fn matmul_experts(
    client: &Client,
    layer: &ExpertsLayer,
    input: &TensorHandle,
    ids: &TensorHandle,
    weight: &Packed<Handle>,
) -> Result<TensorHandle> {
    let ids = checked_ids(client, layer, ids, weight)?;
    let output = new_output(client, &layer.output_shape(), input.dtype)?;
    if layer.chosen > 0 {
        let shape = [layer.tokens, layer.chosen / layer.sharing, weight.layout.cols()];
        check_operand(client, "input", input, &shape)?;
        matmul::launch_experts(client, layer, input, &ids, weight, &output);
    }
    Ok(output)
}

/// Each pair's gradient with respect to its input, from that of its output.
#[doc(hidden)]
pub fn experts_gradient(
    client: &Client,
    layer: &ExpertsLayer,
    upstream: &TensorHandle,
    ids: &TensorHandle,
    weight: &Packed<Handle>,
) -> Result<TensorHandle> {
    let ids = checked_ids(client, layer, ids, weight)?;
    check_operand(client, "upstream", upstream, &layer.output_shape())?;
    let output = new_output(client, &layer.gradient_shape(), upstream.dtype)?;
    matmul::launch_experts_gradient(client, layer, upstream, &ids, weight, &output);
    Ok(output)
}
