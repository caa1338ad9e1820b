//! The calls that multiply floats by a packed matrix.

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

use super::{
    launch::operand::{check_floats, check_layout, check_operand, check_type, dense, new_output},
    matmul::{Call, check_forced_strategy, rounded_format},
};
use crate::{Error, Fused, Packed, Result, Scheme, error::check_capacity};

/// `input · weightᵀ` over the input's last axis, summed in `f32`, in the input's type.
///
/// # Errors
///
/// [The usual ones](crate::device#errors).
pub fn matmul(
    client: &Client,
    input: &TensorHandle,
    weight: &Packed<Handle>,
) -> Result<TensorHandle> {
    fused_matmul(client, input, weight, &Fused::default())
}

/// [`matmul`] with a norm before it and an epilogue after it, fused where that is faster.
#[doc(hidden)]
pub fn fused_matmul(
    client: &Client,
    input: &TensorHandle,
    weight: &Packed<Handle>,
    fused: &Fused<TensorHandle>,
) -> Result<TensorHandle> {
    rounded_matmul(client, input, None, weight, fused)
}

/// Whether [`rounded_matmul`] takes this scheme for its input.
#[doc(hidden)]
pub fn rounds_inputs(client: &Client, scheme: &Scheme) -> bool {
    rounded_format(client, scheme).is_some()
}

/// [`fused_matmul`] that fake-quantizes each row of its input, after the norm. A row that is not
/// finite gives NaN.
#[doc(hidden)]
pub fn rounded_matmul(
    client: &Client,
    input: &TensorHandle,
    input_scheme: Option<&Scheme>,
    weight: &Packed<Handle>,
    fused: &Fused<TensorHandle>,
) -> Result<TensorHandle> {
    checked(client, input, input_scheme, weight, fused, |call| {
        call.launch();
        Ok(call.output.clone())
    })
}

/// Gives `work` the call, with a new output.
fn checked<T>(
    client: &Client,
    input: &TensorHandle,
    input_scheme: Option<&Scheme>,
    weight: &Packed<Handle>,
    fused: &Fused<TensorHandle>,
    work: impl FnOnce(Call<'_>) -> Result<T>,
) -> Result<T> {
    check_forced_strategy()?;
    let shape = &fused.output_shape(&weight.layout, input.shape())?;
    check_layout(client, &weight.layout)?;
    check_operand(client, "input", input, input.shape())?;
    let input_format = input_scheme.map(|scheme| {
        let expected = "`int8-channel` or `e4m3-channel`, on any runtime but the CPU's";
        let error = || Error::unsupported_type("input", expected, &format!("`{scheme}`"));
        rounded_format(client, scheme).ok_or_else(error)
    });
    let checked = |name, tensor: &TensorHandle, shape: &[usize]| {
        check_operand(client, name, tensor, shape)?;
        check_type(name, tensor, input.dtype).map(|()| dense(client, tensor))
    };
    let (Fused { norm, bias, residual, .. }, [rows, cols]) = (fused, weight.layout.matrix()?);
    let gain = norm.as_ref().map(|(gain, _)| checked("norm's gain", gain, &[cols])).transpose()?;
    let fused = Fused {
        norm: gain.zip(norm.as_ref().map(|norm| norm.1)),
        bias: bias.as_ref().map(|bias| checked("bias", bias, &[rows])).transpose()?,
        residual: residual.as_ref().map(|added| checked("residual", added, shape)).transpose()?,
        ..*fused
    };
    let (input_format, output) =
        (input_format.transpose()?, &new_output(client, shape, input.dtype)?);
    work(Call { client, input, input_format, weight, fused: &fused, output })
}

/// `weight · input` for one vector of `dtype`, into the start of the caller's buffer. Either buffer
/// may be longer than the weight needs; the rest is neither read nor written.
///
/// # Errors
///
/// [The usual ones](crate::device#errors).
pub fn matvec_into(
    client: &Client,
    input: &Handle,
    weight: &Packed<Handle>,
    output: &Handle,
    dtype: ElemType,
) -> Result<()> {
    check_forced_strategy()?;
    let [outputs, inputs] = weight.layout.matrix()?;
    check_layout(client, &weight.layout)?;
    let vector = |name, buffer: &Handle, length: usize| {
        check_floats(client, name, &[length], dtype)?;
        check_capacity(name, length, buffer.size_in_used() as usize / dtype.size())?;
        Ok::<_, Error>(TensorHandle::new_contiguous([length], buffer.clone(), dtype))
    };
    let (input, output) = (&vector("input", input, inputs)?, &vector("output", output, outputs)?);
    Call { client, input, input_format: None, weight, fused: &Fused::default(), output }.launch();
    Ok(())
}

/// The names of the strategies by which this device can run a [`matmul`], such as `wgmma-256x128x1`.
/// The first is the one that it takes, which this call may have to measure.
///
/// With an `input_scheme`, the matmul first rounds each row of its input to that.
///
/// # Errors
///
/// [The usual ones](crate::device#errors), and [`Error::UnsupportedType`] for an input scheme that is
/// not of 8 bits with a symmetric scale for each row.
pub fn matmul_strategies(
    client: &Client,
    input: &TensorHandle,
    input_scheme: Option<&Scheme>,
    weight: &Packed<Handle>,
) -> Result<Vec<String>> {
    checked(client, input, input_scheme, weight, &Fused::default(), |call| Ok(call.strategies()))
}

/// [`matmul`] by one of its [strategies](matmul_strategies). A kernel's name alone, such as `wgmma`,
/// stands for its likeliest tile.
///
/// # Errors
///
/// Those of [`matmul_strategies`], and [`Error::UnsupportedType`] for a strategy that cannot run it.
pub fn matmul_by(
    client: &Client,
    input: &TensorHandle,
    input_scheme: Option<&Scheme>,
    weight: &Packed<Handle>,
    strategy: &str,
) -> Result<TensorHandle> {
    checked(client, input, input_scheme, weight, &Fused::default(), |call| {
        call.launch_by(strategy).map(|()| call.output.clone())
    })
}
