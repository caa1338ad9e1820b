//! The `#[cube]` kernels, for any CubeCL runtime.
//!
//! Float tensors may have any strides, and be `f32`, `f16`, `bf16` or `f64` where the device has
//! the type. A new tensor's rows may be padded, as CubeCL pads them, so go by its strides. Only
//! [`download`] waits for the device.
//!
//! Where a function takes `params`, that is a parameter buffer on the device, or `None` to choose
//! the qparams from the input.
//!
//! # Errors
//!
//! Every function checks its arguments before it launches: [`Error::Shape`] for a tensor that does
//! not match the layout, [`Error::Length`] for a short buffer, and [`Error::UnsupportedType`] or
//! [`Error::TooLarge`] for a type or a size that the device does not take.

mod attention;
mod elementwise;
mod experts;
mod gptq;
mod hopper;
mod io;
mod launch;
mod matmul;
mod products;
mod training;
mod w8a8;

use cubecl::{ir::UIntKind, prelude::*, server::Handle, std::tensor::TensorHandle};

pub use self::{
    attention::attend,
    experts::{experts_gradient, matmul_experts},
    gptq::{factor_panel, round_panel},
    io::{
        codec::Codec,
        view::{PackedView, PackedViewLaunch, view},
    },
    launch::operand::{check_floats, check_layout, upload_words},
    matmul::check_forced_strategy,
    products::{
        fused_matmul, matmul, matmul_by, matmul_strategies, matvec_into, rounded_matmul,
        rounds_inputs,
    },
    training::{
        gradient, histogram, learned_gradients, params_from_floats, params_to_floats, ranges,
    },
};
use self::{
    elementwise::{
        choose, dequantize,
        quantize::{Emit, Encoding},
    },
    launch::operand::{
        check_indices, check_input, check_operand, check_size, dense, new_output, new_rows,
        new_tensor, vec4_width,
    },
};
use crate::{Error, Layout, Packed, Result, W8A8Layer, error::check_length};

/// Copies a packed tensor to the device.
///
/// # Errors
///
/// [`Error::TooLarge`].
pub fn upload<B: AsRef<[u32]>>(client: &Client, packed: &Packed<B>) -> Result<Packed<Handle>> {
    check_layout(client, &packed.layout)?;
    let [codes, params] =
        [&packed.codes, &packed.params].map(|words| upload_words(client, words.as_ref()));
    Ok(Packed { layout: packed.layout.clone(), codes, params })
}

/// Copies a packed tensor to the host.
///
/// # Errors
///
/// [`Error::Device`] if a kernel that wrote it failed.
pub fn download(client: &Client, packed: &Packed<Handle>) -> Result<Packed> {
    let read = |handle: &Handle, count: usize| -> Result<Vec<u32>> {
        let bytes = client.read_one(handle.clone());
        let bytes = bytes.map_err(|error| Error::Device { reason: error.to_string() })?;
        Ok(bytemuck::pod_collect_to_vec(&bytes[..4 * count]))
    };
    let layout = packed.layout.clone();
    let codes = read(&packed.codes, layout.code_words())?;
    let params = read(&packed.params, layout.param_words())?;
    Ok(Packed { layout, codes, params })
}

/// Chooses each block's parameters from its values.
///
/// # Errors
///
/// [The usual ones](crate::device#errors).
pub fn choose_qparams(client: &Client, input: &TensorHandle, layout: &Layout) -> Result<Handle> {
    check_input(client, input, layout, None)?;
    Ok(choose::launch(client, input, layout))
}

/// Chooses each block's parameters from its smallest and largest value. Each tensor has a value
/// for each block, in any shape.
///
/// # Errors
///
/// [The usual ones](crate::device#errors), and [`Error::Scheme`] if a range does not settle its scales.
pub fn params_from_range(
    client: &Client,
    min: &TensorHandle,
    max: &TensorHandle,
    layout: &Layout,
) -> Result<Handle> {
    layout.scheme().check_range_suffices()?;
    check_layout(client, layout)?;
    for (name, tensor) in [("min", min), ("max", max)] {
        check_operand(client, name, tensor, tensor.shape())?;
        check_length(name, layout.blocks(), tensor.shape().num_elements())?;
    }
    Ok(choose::from_ranges(client, &dense(client, min), &dense(client, max), layout))
}

/// Encodes and packs.
///
/// # Errors
///
/// [The usual ones](crate::device#errors).
pub fn quantize(
    client: &Client,
    input: &TensorHandle,
    layout: &Layout,
    params: Option<&Handle>,
) -> Result<Packed<Handle>> {
    check_input(client, input, layout, params)?;
    let output = &new_tensor(client, &[layout.code_words()], ElemType::UInt(UIntKind::U32));
    let params = match layout.elements() {
        0 => params.cloned().unwrap_or_else(|| choose::launch(client, input, layout)),
        _ => {
            Encoding { client, input, upstream: input, layout, output, width: 1, emit: Emit::Codes }
                .launch(params)
        }
    };
    Ok(Packed { layout: layout.clone(), codes: output.handle.clone(), params })
}

/// Encodes and decodes in one pass, to a new tensor of the input's type.
///
/// # Errors
///
/// [The usual ones](crate::device#errors).
pub fn fake_quantize(
    client: &Client,
    input: &TensorHandle,
    layout: &Layout,
    params: Option<&Handle>,
) -> Result<TensorHandle> {
    check_input(client, input, layout, params)?;
    let (output, width) = new_rows(client, layout.shape(), input.dtype);
    if layout.elements() > 0 {
        let emit = Emit::FakeQuant;
        Encoding { client, input, upstream: input, layout, output: &output, width, emit }
            .launch(params);
    }
    Ok(output)
}

/// Decodes to a new tensor.
///
/// # Errors
///
/// [The usual ones](crate::device#errors).
pub fn dequantize(
    client: &Client,
    packed: &Packed<Handle>,
    dtype: ElemType,
) -> Result<TensorHandle> {
    check_layout(client, &packed.layout)?;
    check_floats(client, "output", packed.layout.shape(), dtype)?;
    let (output, width) = new_rows(client, packed.layout.shape(), dtype);
    dequantize::launch(client, packed, &output, width);
    Ok(output)
}

/// Decodes into the caller's tensor, in its type. What lies between its strides is left alone.
///
/// # Errors
///
/// [The usual ones](crate::device#errors).
pub fn dequantize_into(
    client: &Client,
    packed: &Packed<Handle>,
    output: &TensorHandle,
) -> Result<()> {
    check_layout(client, &packed.layout)?;
    check_operand(client, "output", output, packed.layout.shape())?;
    dequantize::launch(client, packed, output, vec4_width(output));
    Ok(())
}

/// Decodes only these rows of a matrix. The result has the shape of `indices`, then the columns.
///
/// Indices are integers of 32 or 64 bits. One that is out of range gives a row of NaN.
///
/// # Errors
///
/// [The usual ones](crate::device#errors).
pub fn gather(
    client: &Client,
    packed: &Packed<Handle>,
    indices: &TensorHandle,
    dtype: ElemType,
) -> Result<TensorHandle> {
    check_indices(client, "indices", indices, indices.shape())?;
    check_layout(client, &packed.layout)?;
    let output = new_output(client, &packed.layout.gather_shape(indices.shape())?, dtype)?;
    if output.shape().num_elements() > 0 {
        dequantize::launch_gather(client, packed, &dense(client, indices), &output);
    }
    Ok(output)
}

/// Runs a linear layer or a convolution whose input and weight are both 8-bit integers.
///
/// The products are summed exactly in `i32`, on tensor cores where CUDA has them. The result is a
/// new tensor of `dtype` in the layer's [output shape](W8A8Layer::output_shape). `bias` is a vector
/// of any float type, with a value for each output.
///
/// # Errors
///
/// [The usual ones](crate::device#errors), and [`Error::Shape`] for an operand that is not in the
/// layer's layout.
pub fn w8a8(
    client: &Client,
    layer: &W8A8Layer,
    [input, weight]: [&Packed<Handle>; 2],
    bias: Option<&TensorHandle>,
    dtype: ElemType,
) -> Result<TensorHandle> {
    layer.check_operands([&input.layout, &weight.layout], 0)?;
    check_w8a8(client, layer)?;
    bias.map_or(Ok(()), |bias| check_operand(client, "bias", bias, &[weight.layout.rows()]))?;
    let output = new_output(client, &layer.output_shape(), dtype)?;
    if output.shape().num_elements() > 0 {
        let bias = bias.map(|bias| dense(client, bias));
        w8a8::launch(client, layer, [input, weight], bias.as_ref(), &output);
    }
    Ok(output)
}

/// Checks that the device can hold a layer's operands, and the patches of its input.
///
/// # Errors
///
/// [`Error::TooLarge`].
#[doc(hidden)]
pub fn check_w8a8(client: &Client, layer: &W8A8Layer) -> Result<()> {
    layer.layouts().into_iter().try_for_each(|layout| check_layout(client, layout))?;
    check_size(client, "patches", w8a8::patch_words(layer) as u128, 4)
}
