//! The calls that training needs.

use cubecl::{
    ir::{FloatKind, IntKind},
    prelude::*,
    server::Handle,
    std::tensor::TensorHandle,
};

use super::{
    elementwise::{
        choose, histogram,
        learned::Backward,
        param_floats,
        quantize::{Emit, Encoding},
    },
    io::floats::clear,
    launch::operand::{
        check_input, check_layout, check_operand, check_params, check_type, dense, new_output,
        new_rows, new_tensor, strided_like,
    },
};
use crate::{HISTOGRAM_BINS, Layout, Result};

/// [`reference::gradient`](crate::reference::gradient), in one pass. `upstream` has the input's type.
///
/// # Errors
///
/// [The usual ones](crate::device#errors).
pub fn gradient(
    client: &Client,
    input: &TensorHandle,
    upstream: &TensorHandle,
    layout: &Layout,
    params: Option<&Handle>,
) -> Result<TensorHandle> {
    check_backward(client, input, upstream, layout, params)?;
    let (output, width) = new_rows(client, layout.shape(), input.dtype);
    if layout.elements() > 0 {
        let upstream = &strided_like(client, upstream, &output);
        Encoding { client, input, upstream, layout, output: &output, width, emit: Emit::Gradient }
            .launch(params);
    }
    Ok(output)
}

/// The backward pass of fake-quant with learned qparams, as in LSQ, in one pass over the input.
///
/// Returns the input's [`gradient`], in its type, and a vector of `f32`: the gradient of the
/// [qparams as floats](params_to_floats), times `factor`. `upstream` has the input's shape and
/// type. [`reference::learned_gradients`](crate::reference::learned_gradients) gives the formulas.
///
/// # Errors
///
/// [The usual ones](crate::device#errors), and [`Error::Scheme`](crate::Error::Scheme) for a scheme
/// that has no scales.
pub fn learned_gradients(
    client: &Client,
    input: &TensorHandle,
    upstream: &TensorHandle,
    layout: &Layout,
    params: &Handle,
    factor: f32,
) -> Result<[TensorHandle; 2]> {
    let floats = layout.param_floats()?;
    check_backward(client, input, upstream, layout, Some(params))?;
    let (output, width) = new_rows(client, layout.shape(), input.dtype);
    let sums = if layout.elements() == 0 {
        let sums = new_output(client, &[floats], FloatKind::F32.into())?;
        clear(client, &sums);
        sums
    } else {
        let upstream = &strided_like(client, upstream, &output);
        Backward { client, input, layout, upstream, output: &output, width }.launch(params, factor)
    };
    Ok([output, sums])
}

/// Rounds a vector of `f32`, in the order of [`params_to_floats`], to a new parameter buffer.
///
/// Each value is kept within what the scheme can store, and NaN counts as zero.
///
/// # Errors
///
/// [The usual ones](crate::device#errors), and [`Error::Scheme`](crate::Error::Scheme) for a scheme
/// that has no scales.
pub fn params_from_floats(
    client: &Client,
    floats: &TensorHandle,
    layout: &Layout,
) -> Result<Handle> {
    check_layout(client, layout)?;
    check_type("floats", floats, FloatKind::F32.into())?;
    check_operand(client, "floats", floats, &[layout.param_floats()?])?;
    Ok(param_floats::round(client, &dense(client, floats), layout))
}

/// Decodes a parameter buffer to a vector of `f32` that an optimizer can update.
///
/// It has each block's scale, with any second-level scale multiplied in, and then each block's zero
/// point or offset if the scheme has them.
///
/// # Errors
///
/// [The usual ones](crate::device#errors), and [`Error::Scheme`](crate::Error::Scheme) for a scheme
/// that has no scales.
pub fn params_to_floats(client: &Client, params: &Handle, layout: &Layout) -> Result<TensorHandle> {
    check_layout(client, layout)?;
    check_params(layout, params)?;
    let floats = new_output(client, &[layout.param_floats()?], FloatKind::F32.into())?;
    param_floats::decode(client, params, layout, &floats);
    Ok(floats)
}

/// [`reference::ranges`](crate::reference::ranges), as a vector of `f32`.
#[doc(hidden)]
pub fn ranges(client: &Client, input: &TensorHandle, layout: &Layout) -> Result<TensorHandle> {
    let ends = layout.ends()?;
    check_input(client, input, &ends, None)?;
    let words = choose::launch(client, input, &ends);
    Ok(TensorHandle::new_contiguous([ends.param_words()], words, FloatKind::F32.into()))
}

/// [`reference::histogram`](crate::reference::histogram), as a vector of `i32`. `range` is a vector
/// of two `f32`s.
#[doc(hidden)]
pub fn histogram(
    client: &Client,
    input: &TensorHandle,
    range: &TensorHandle,
) -> Result<TensorHandle> {
    check_operand(client, "input", input, input.shape())?;
    check_type("range", range, FloatKind::F32.into())?;
    check_operand(client, "range", range, &[2])?;
    let counts = new_tensor(client, &[HISTOGRAM_BINS], IntKind::I32.into());
    clear(client, &counts);
    if input.shape().num_elements() > 0 {
        histogram::launch(client, &dense(client, input), &dense(client, range), &counts);
    }
    Ok(counts)
}

fn check_backward(
    client: &Client,
    input: &TensorHandle,
    upstream: &TensorHandle,
    layout: &Layout,
    params: Option<&Handle>,
) -> Result<()> {
    check_input(client, input, layout, params)?;
    check_type("upstream", upstream, input.dtype)?;
    check_operand(client, "upstream", upstream, layout.shape())
}
