//! Checking tensors before a launch, and binding them.
//!
//! Kernels are launched without bounds checks, so these checks are what keeps them in bounds.

use cubecl::{
    features::TypeUsage,
    ir::{FloatKind, IntKind, UIntKind},
    prelude::*,
    server::Handle,
    std::tensor::{TensorHandle, copy_into, into_contiguous},
};

use crate::{
    Error, Layout, Result, Words, error::check_capacity, tensor::layout::row_major_strides,
};

/// Indices are 32 bits wide, and their fast division needs one to spare.
const MAX_ELEMENTS: usize = i32::MAX as usize;

fn check_limit(tensor: &'static str, unit: &'static str, limit: u128, actual: u128) -> Result<()> {
    if actual <= limit { Ok(()) } else { Err(Error::TooLarge { tensor, unit, limit, actual }) }
}

pub(crate) fn check_size(
    client: &Client,
    tensor: &'static str,
    count: u128,
    size: usize,
) -> Result<()> {
    check_limit(tensor, "elements", MAX_ELEMENTS as u128, count)?;
    let largest_buffer = client.properties().memory.max_page_size;
    check_limit(tensor, "bytes in a buffer", largest_buffer.into(), count * size as u128)
}

/// Checks that the device can hold a float tensor of this shape and type.
///
/// # Errors
///
/// [`Error::UnsupportedType`] or [`Error::TooLarge`], naming `tensor`.
#[doc(hidden)]
pub fn check_floats(
    client: &Client,
    tensor: &'static str,
    shape: &[usize],
    dtype: ElemType,
) -> Result<()> {
    let supported = [FloatKind::F32, FloatKind::F16, FloatKind::BF16, FloatKind::F64]
        .map(ElemType::Float)
        .into_iter()
        .filter(|&dtype| {
            let usage = client.features().type_usage(dtype);
            usage.contains(TypeUsage::Buffer) && usage.contains(TypeUsage::Conversion)
        });
    if !supported.clone().any(|other| other == dtype) {
        let names: Vec<_> = supported.map(|dtype| dtype.to_string()).collect();
        let expected = format!("a float type that {} has ({})", client.name(), names.join(", "));
        return Err(Error::UnsupportedType { tensor, expected, actual: dtype.to_string() });
    }
    let count = shape.iter().fold(1u128, |count, &size| count.saturating_mul(size as u128));
    check_size(client, tensor, count, dtype.size())
}

/// Checks that the device can hold a packed tensor.
///
/// # Errors
///
/// [`Error::TooLarge`].
#[doc(hidden)]
pub fn check_layout(client: &Client, layout: &Layout) -> Result<()> {
    check_limit("packed tensor", "elements", MAX_ELEMENTS as u128, layout.elements() as u128)?;
    check_size(client, "code words", layout.code_words() as u128, 4)?;
    check_size(client, "parameters", layout.param_words() as u128, 4)
}

/// Checks that a tensor's strides stay inside its buffer.
pub(crate) fn check_bounds(name: &'static str, tensor: &TensorHandle) -> Result<()> {
    if tensor.metadata.is_tiled() || tensor.shape().len() != tensor.strides().len() {
        let (expected, actual) = ("a stride for each axis".into(), "another storage".into());
        return Err(Error::UnsupportedType { tensor: name, expected, actual });
    }
    if tensor.shape().contains(&0) {
        return Ok(());
    }
    let axes = tensor.shape().iter().zip(tensor.strides().iter());
    let reach = axes.map(|(&size, &stride)| (size as u128 - 1) * stride as u128).sum::<u128>() + 1;
    check_limit(name, "elements", MAX_ELEMENTS as u128, reach)?;
    check_capacity(
        name,
        reach as usize,
        tensor.handle.size_in_used() as usize / tensor.dtype.size(),
    )
}

pub(crate) fn check_operand(
    client: &Client,
    name: &'static str,
    tensor: &TensorHandle,
    shape: &[usize],
) -> Result<()> {
    check_shape(name, tensor, shape)?;
    check_floats(client, name, shape, tensor.dtype)?;
    check_bounds(name, tensor)
}

pub(crate) fn check_indices(
    client: &Client,
    name: &'static str,
    tensor: &TensorHandle,
    shape: &[usize],
) -> Result<()> {
    use ElemType::{Int, UInt};
    check_shape(name, tensor, shape)?;
    let is_index = matches!(
        tensor.dtype,
        Int(IntKind::I32 | IntKind::I64) | UInt(UIntKind::U32 | UIntKind::U64)
    );
    if !is_index || !client.features().supports_type(tensor.dtype) {
        let expected = "an integer type of 32 or 64 bits that the device has";
        return Err(Error::unsupported_type(name, expected, &tensor.dtype.to_string()));
    }
    check_bounds(name, tensor)
}

fn check_shape(name: &'static str, tensor: &TensorHandle, shape: &[usize]) -> Result<()> {
    match tensor.shape()[..] == *shape {
        true => Ok(()),
        false => Err(Error::shape(name, format!("{shape:?}"), tensor.shape())),
    }
}

pub(crate) fn check_type(name: &'static str, tensor: &TensorHandle, dtype: ElemType) -> Result<()> {
    if tensor.dtype == dtype {
        return Ok(());
    }
    Err(Error::UnsupportedType {
        tensor: name,
        expected: dtype.to_string(),
        actual: tensor.dtype.to_string(),
    })
}

pub(crate) fn check_params(layout: &Layout, params: &Handle) -> Result<()> {
    check_capacity("parameters", layout.param_words(), params.word_count())
}

pub(crate) fn check_input(
    client: &Client,
    input: &TensorHandle,
    layout: &Layout,
    params: Option<&Handle>,
) -> Result<()> {
    check_operand(client, "input", input, layout.shape())?;
    check_layout(client, layout)?;
    params.map_or(Ok(()), |params| check_params(layout, params))
}

/// Whether every row of the tensor can be read in aligned vectors of `width` elements.
pub(crate) fn has_vectors(tensor: &TensorHandle, width: usize) -> bool {
    let mut axes = tensor.shape().iter().zip(tensor.strides().iter()).rev();
    let start = tensor.handle.offset_start.unwrap_or(0) as usize;
    axes.next().is_some_and(|(size, &stride)| stride == 1 && size.is_multiple_of(width))
        && axes.all(|(&size, stride)| size == 1 || stride.is_multiple_of(width))
        && start.is_multiple_of(width * tensor.dtype.size())
}

/// 4 if the tensor can be read a vec4 at a time, else 1.
pub(crate) fn vec4_width(tensor: &TensorHandle) -> usize {
    if has_vectors(tensor, 4) { 4 } else { 1 }
}

/// The type to copy a tensor in. The CPU runtime may lack a function that copying a bf16 calls, so
/// there it copies the bits.
fn copied_as(client: &Client, tensor: &TensorHandle) -> ElemType {
    let on_cpu = client.properties().hardware.num_cpu_cores.is_some();
    if on_cpu && tensor.dtype == FloatKind::BF16.into() {
        UIntKind::U16.into()
    } else {
        tensor.dtype
    }
}

/// The tensor with no gaps, copied only if it had some.
pub(crate) fn dense(client: &Client, tensor: &TensorHandle) -> TensorHandle {
    let strides = tensor.strides().iter().zip(row_major_strides(tensor.shape()));
    match strides.zip(tensor.shape().iter()).all(|((&a, b), &size)| a == b || size == 1) {
        true => tensor.clone(),
        false => {
            let mut copy =
                into_contiguous(client, tensor.clone().binding(), copied_as(client, tensor));
            copy.dtype = tensor.dtype;
            copy
        }
    }
}

/// The tensor with the strides of a [new one](new_rows), copied only if it had others.
pub(crate) fn strided_like(
    client: &Client,
    tensor: &TensorHandle,
    model: &TensorHandle,
) -> TensorHandle {
    let mut axes = tensor.strides().iter().zip(model.strides().iter()).zip(tensor.shape().iter());
    let start = tensor.handle.offset_start.unwrap_or(0) as usize;
    let rows = tensor.shape().iter().rev().skip(1).product::<usize>();
    if axes.all(|((actual, wanted), &size)| actual == wanted || size == 1)
        && start.is_multiple_of(4 * tensor.dtype.size())
        && tensor.handle.size_in_used() as usize >= rows * pitch(model) * tensor.dtype.size()
    {
        return tensor.clone();
    }
    let (copy, _) = new_rows(client, tensor.shape(), tensor.dtype);
    copy_into(client, tensor.clone().binding(), copy.clone().binding(), copied_as(client, tensor));
    copy
}

/// From one row of a [new tensor](new_rows) to the next.
pub(crate) fn pitch(tensor: &TensorHandle) -> usize {
    tensor.strides().iter().rev().nth(1).copied().unwrap_or(0)
}

/// No runtime binds an empty buffer, so there is always one word.
pub(crate) fn new_words(client: &Client, count: usize) -> Handle {
    client.empty(4 * count.max(1))
}

/// Copies words, such as those of [`Params::pack`](crate::Params::pack), to the device.
pub fn upload_words(client: &Client, words: &[u32]) -> Handle {
    match words {
        [] => new_words(client, 0),
        _ => client.create_from_slice(bytemuck::cast_slice(words)),
    }
}

pub(crate) fn new_tensor(client: &Client, shape: &[usize], dtype: ElemType) -> TensorHandle {
    let bytes = shape.iter().product::<usize>() * dtype.size();
    TensorHandle::new_contiguous(shape.to_vec(), client.empty(bytes.max(8)), dtype)
}

/// A new float tensor, if the device can hold it.
pub(crate) fn new_output(
    client: &Client,
    shape: &[usize],
    dtype: ElemType,
) -> Result<TensorHandle> {
    check_floats(client, "output", shape, dtype)?;
    Ok(new_tensor(client, shape, dtype))
}

/// A new tensor for an element-wise kernel, and the width to write it in.
///
/// Long, ragged rows are padded where the runtime does that to its own tensors. They can then be
/// written a vec4 at a time, the last one reaching into the padding.
pub(crate) fn new_rows(client: &Client, shape: &[usize], dtype: ElemType) -> (TensorHandle, usize) {
    if let [_, .., cols] = *shape
        && cols > 64
        && !cols.is_multiple_of(4)
        && !shape.contains(&0)
    {
        let tensor = TensorHandle::empty(client, shape.to_vec(), dtype);
        if tensor.strides()[shape.len() - 2].is_multiple_of(4) {
            return (tensor, 4);
        }
    }
    let tensor = new_tensor(client, shape, dtype);
    let width = vec4_width(&tensor);
    (tensor, width)
}

pub(crate) fn bind(handle: &Handle, element_size: usize) -> BufferArg {
    let length = handle.size_in_used() as usize / element_size;
    // SAFETY: the length is what the buffer holds.
    unsafe { BufferArg::from_raw_parts(handle.clone(), length) }
}

pub(crate) fn bind_words(handle: &Handle) -> BufferArg {
    bind(handle, 4)
}

pub(crate) fn bind_tensor(tensor: &TensorHandle) -> BufferArg {
    bind(&tensor.handle, tensor.dtype.size())
}

/// Whether kernels go through the `vulkan` feature's compiler.
pub(crate) fn is_spirv(client: &Client) -> bool {
    client.name().contains("spirv")
}

pub(crate) fn has_buffers_of(client: &Client, dtype: ElemType) -> bool {
    client.features().type_usage(dtype).contains(TypeUsage::Buffer)
}
