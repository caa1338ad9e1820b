//! Attention over a packed cache: one launch stores the new keys and values, and one attends.
//!
//! A *team* of neighbouring units holds a head, eight values at a time each. Positions are read on
//! the device, so the same launches serve every step of a generation.

mod append;
mod attend;
mod cache;
mod flags;
mod head;
mod plan;
mod softmax;

use cubecl::{
    ir::{FloatKind, IntKind},
    prelude::*,
    server::Handle,
    std::tensor::TensorHandle,
};

use super::launch::operand::{
    check_bounds, check_floats, check_layout, check_operand, check_type, dense, new_tensor,
};
use crate::{AttentionInput, AttentionLayer, Error, Packed, Result};

/// [`reference::attend`](crate::reference::attend), in the input's type. It writes to the buffers
/// of the cache.
#[doc(hidden)]
pub fn attend(
    client: &Client,
    layer: &AttentionLayer,
    input: &AttentionInput<TensorHandle, TensorHandle>,
    cache: &[Packed<Handle>; 2],
) -> Result<TensorHandle> {
    let AttentionInput { projected, positions, rotary_table } = input;
    layer.cache.layouts().iter().try_for_each(|layout| check_layout(client, layout))?;
    check_floats(client, "queries", &layer.output_shape(), FloatKind::F32.into())?;
    layer.check_cache(cache.each_ref().map(|packed| &packed.layout))?;
    check_operand(client, "queries, keys and values", projected, &layer.input_shape())?;
    check_type("positions", positions, IntKind::I32.into())?;
    check_bounds("positions", positions)?;
    crate::error::check_length("positions", layer.all_tokens(), positions.shape().num_elements())?;
    let rotary_table = match (layer.rotary, rotary_table) {
        (Some(rotary), Some(table)) => {
            let rows = table.shape().first().map_or(0, |&rows| rows).max(layer.cache.capacity());
            check_operand(client, "rotary table", table, &[rows, 2, rotary.dims])?;
            check_type("rotary table", table, FloatKind::F32.into())?;
            Some(dense(client, table))
        }
        (Some(rotary), None) => return Err(Error::length("rotary table", 2 * rotary.dims, 0)),
        (None, _) => None,
    };
    let (projected, positions) = (projected.clone(), dense(client, positions));
    let input = AttentionInput { projected, positions, rotary_table };

    let appended = append::launch(client, layer, &input, cache);
    let output = new_tensor(client, &layer.output_shape(), input.projected.dtype);
    attend::launch(client, layer, &appended, cache, &output);
    Ok(output)
}
