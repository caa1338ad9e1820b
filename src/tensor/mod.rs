//! Quantizing single tensors.

mod experts;
mod native;
mod packed;
mod scales;
mod words;

use burn::{backend::Dispatch, tensor::Tensor};
use cubequant::{Layout, Scheme};

pub(crate) use self::scales::check_same_blocks;
pub use self::{packed::PackedTensor, scales::Scales};
use crate::{
    Result,
    ops::{PackedOps, Qparams, check},
};

/// Quantization as methods of Burn's float tensors. None of them waits for the device.
///
/// ```
/// # use burn::prelude::*;
/// # use burn_cubequant::prelude::*;
/// let values = Tensor::<1>::from_data([7.0, 1.25, -2.75], &Device::flex());
/// let rounded = values.fake_quantize(&"int4".parse()?)?;
/// assert_eq!(rounded.try_into_vec_as::<f32>()?, [7.0, 1.0, -3.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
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
    /// Its gradient is the straight-through estimator: 1 where the rounded code is in range, else 0.
    fn fake_quantize(self, scheme: &Scheme) -> Result<Self>;

    /// [`fake_quantize`](Self::fake_quantize) with given scales. Those from
    /// [`Scales::from_tensors`] get gradients too, as in LSQ and LSQ+, from the same backward kernel.
    fn fake_quantize_with(self, scales: &Scales) -> Result<Self>;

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

fn quantize<const D: usize>(
    input: Tensor<D>,
    qparams: Qparams<Dispatch>,
    layout: Layout,
) -> PackedTensor<D> {
    let dtype = input.dtype();
    let buffers = Dispatch::packed_quantize(input.into_dispatch(), qparams, layout.clone());
    PackedTensor::from_buffers(buffers, layout, dtype)
}

impl<const D: usize> QuantizeTensor<D> for Tensor<D> {
    fn fit_scales(self, scheme: &Scheme) -> Result<Scales> {
        let layout = check::layout(&self, scheme)?;
        let words = Dispatch::packed_choose_qparams(self.into_dispatch(), layout.clone());
        Ok(Scales::stored(words::from_buffer(words), layout))
    }

    fn quantize_to(self, scheme: &Scheme) -> Result<PackedTensor<D>> {
        check::layout(&self, scheme).map(|layout| quantize(self, Qparams::Chosen, layout))
    }

    fn quantize_with(self, scales: &Scales) -> Result<PackedTensor<D>> {
        let layout = scales.layout_for(&self)?;
        Ok(quantize(self, Qparams::Given(scales.words().into_dispatch()), layout))
    }

    fn fake_quantize(self, scheme: &Scheme) -> Result<Self> {
        let (layout, input) = (check::layout(&self, scheme)?, self.into_dispatch());
        Ok(Self::from_dispatch(Dispatch::packed_fake_quantize(input, Qparams::Chosen, layout)))
    }

    fn fake_quantize_with(self, scales: &Scales) -> Result<Self> {
        scales.fake_quantize(self)
    }

    fn matmul_packed(self, weight: &PackedTensor<2>) -> Result<Self> {
        weight.check_matmul(&self).map(|()| weight.matmul(self))
    }
}
