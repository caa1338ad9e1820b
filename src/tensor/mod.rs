//! Quantizing single tensors.

mod integer;
mod learned;
mod native;
mod packed;
mod scales;
mod words;

use burn::{backend::Dispatch, tensor::Tensor};
use cubequant::{Layout, Scheme};

pub(crate) use self::scales::check_same_blocks;
pub use self::{learned::LearnedScales, packed::PackedTensor, scales::Scales};
use crate::{
    Result,
    ops::{PackedOps, Source, check},
};

/// Quantization as methods of Burn's float tensors. None of them waits for the device.
///
/// # Errors
///
/// Each method returns [`Error::Kernel`](crate::Error::Kernel) for a shape that the scheme or the
/// other operand does not fit, or a type or size that the device does not take,
/// [`Error::Unavailable`](crate::Error::Unavailable) for a backend without our kernels, and
/// [`Error::WrongDevice`](crate::Error::WrongDevice) for operands on two devices.
///
/// # Panics
///
/// As Burn's operators do, for operands with two checkpointing strategies.
#[expect(clippy::missing_errors_doc, reason = "the methods have the same")]
pub trait QuantizeTensor<const D: usize>: Sized + sealed::Sealed {
    /// Chooses each block's scale and zero point from its values.
    fn fit_scales(self, scheme: &Scheme) -> Result<Scales>;

    /// Chooses scales, encodes and packs.
    fn quantize_to(self, scheme: &Scheme) -> Result<PackedTensor<D>>;

    /// Encodes and packs with given scales.
    fn quantize_with(self, scales: &Scales) -> Result<PackedTensor<D>>;

    /// Gives the values of [`quantize_to`](Self::quantize_to) and
    /// [`dequantize`](PackedTensor::dequantize), except that NaN stays NaN.
    ///
    /// The gradient passes straight through where the rounded code is in range, and is 0 elsewhere.
    fn fake_quantize(self, scheme: &Scheme) -> Result<Self>;

    /// [`fake_quantize`](Self::fake_quantize) with given scales.
    fn fake_quantize_with(self, scales: &Scales) -> Result<Self>;

    /// [`fake_quantize`](Self::fake_quantize) with scales that get gradients too, as in LSQ and
    /// LSQ+. The backward pass is one kernel for all of them.
    fn fake_quantize_learned(self, scales: &LearnedScales) -> Result<Self>;

    /// `self · weightᵀ` over the last axis, for a weight of shape `[outputs, inputs]`.
    ///
    /// Sums are in `f32`, and the gradient flows to `self`. A [transposed](PackedTensor::transpose)
    /// weight is decoded whole for each call.
    fn matmul_packed(self, weight: &PackedTensor<2>) -> Result<Self>;
}

mod sealed {
    pub trait Sealed {}

    impl<const D: usize> Sealed for burn::tensor::Tensor<D> {}
}

/// The layout of `input` under `scheme`, once its device is known to take both.
pub(crate) fn checked_layout<const D: usize>(input: &Tensor<D>, scheme: &Scheme) -> Result<Layout> {
    let layout = Layout::new(scheme, &input.dims())?;
    check::input(input, &layout)?;
    Ok(layout)
}

fn quantize<const D: usize>(
    input: Tensor<D>,
    source: Source<Dispatch>,
    layout: Layout,
) -> PackedTensor<D> {
    let dtype = input.dtype();
    let buffers = Dispatch::packed_quantize(input.into_dispatch(), source, layout.clone());
    PackedTensor::from_buffers(buffers, layout, dtype)
}

fn fake_quantize<const D: usize>(
    input: Tensor<D>,
    source: Source<Dispatch>,
    layout: Layout,
) -> Tensor<D> {
    Tensor::from_dispatch(Dispatch::packed_fake_quantize(input.into_dispatch(), source, layout))
}

impl<const D: usize> QuantizeTensor<D> for Tensor<D> {
    fn fit_scales(self, scheme: &Scheme) -> Result<Scales> {
        let layout = checked_layout(&self, scheme)?;
        Ok(Scales::from_buffer(Dispatch::packed_fit(self.into_dispatch(), layout.clone()), layout))
    }

    fn quantize_to(self, scheme: &Scheme) -> Result<PackedTensor<D>> {
        checked_layout(&self, scheme).map(|layout| quantize(self, Source::Fitted, layout))
    }

    fn quantize_with(self, scales: &Scales) -> Result<PackedTensor<D>> {
        scales.source_for(&self).map(|(source, layout)| quantize(self, source, layout))
    }

    fn fake_quantize(self, scheme: &Scheme) -> Result<Self> {
        checked_layout(&self, scheme).map(|layout| fake_quantize(self, Source::Fitted, layout))
    }

    fn fake_quantize_with(self, scales: &Scales) -> Result<Self> {
        scales.source_for(&self).map(|(source, layout)| fake_quantize(self, source, layout))
    }

    fn fake_quantize_learned(self, scales: &LearnedScales) -> Result<Self> {
        scales.fake_quantize(self)
    }

    fn matmul_packed(self, weight: &PackedTensor<2>) -> Result<Self> {
        weight.check_matmul(&self).map(|()| weight.matmul(self))
    }
}
