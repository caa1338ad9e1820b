//! A quantized tensor on a Burn device.

use std::ops::Range;

use burn::{
    backend::Dispatch,
    tensor::{DType, Device, FloatDType, Int, Tensor, module::linear},
};
use cubequant::{Layout, Packed, Scheme, W8A8Layer, Window};

use super::{
    Scales,
    words::{self, Words},
};
use crate::{
    Error, Result,
    burn_shims::readback::wait,
    ops::{
        Buffers, OptionalFloats, PackedOps,
        check::{self, Target},
    },
};

/// Packed codes, with their shape, scheme, scales and zero points. It is cheap to clone.
///
/// ```
/// # use burn::prelude::*;
/// # use burn_cubequant::prelude::*;
/// let weight = Tensor::<2>::from_data([[7.0, 1.0, -3.0]], &Device::flex());
/// let packed: PackedTensor<2> = weight.quantize_to(&"int4".parse()?)?;
/// assert_eq!(packed.to_host()?.codes(), [7, 1, -3]);
/// let output = Tensor::<2>::ones([1, 3], &Device::flex()).matmul_packed(&packed)?;
/// assert_eq!(output.into_scalar::<f32>(), 5.0);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct PackedTensor<const D: usize> {
    /// The layout of the buffers, before any transpose.
    stored: Layout,
    transposed: bool,
    dtype: DType,
    codes: Words,
    params: Words,
}

impl<const D: usize> PackedTensor<D> {
    /// Copies a packed tensor, such as one from [`Packed::from_ggml`], to a device. It decodes
    /// to `f32`.
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::Shape`] for a rank that is not `D`, and those of
    /// [`to_device`](Self::to_device).
    pub fn from_host(packed: Packed, device: &Device) -> Result<Self> {
        const { assert!(D > 0, "Burn has no tensors of rank 0") };
        let stored = packed.layout().clone();
        if stored.shape().len() != D {
            let expected = format!("of rank {D}");
            return Err(cubequant::Error::shape("packed tensor", expected, stored.shape()).into());
        }
        Target::new(device, &stored)?;
        let (codes, params) = packed.into_words();
        let (codes, params) = (words::upload(codes, device), words::upload(params, device));
        Ok(Self { stored, transposed: false, dtype: DType::F32, codes, params })
    }

    /// Copies it to the host, where [`Packed::codes`] and [`Packed::params`] read it.
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::Device`] if the device failed, and for a transposed tensor those of
    /// [`Layout::permute`].
    pub fn to_host(&self) -> Result<Packed> {
        wait(self.to_host_async())
    }

    /// The same without blocking, as a browser needs.
    ///
    /// # Errors
    ///
    /// Those of [`to_host`](Self::to_host).
    pub async fn to_host_async(&self) -> Result<Packed> {
        let codes = words::download(&self.codes, self.stored.code_words()).await?;
        let params = words::download(&self.params, self.stored.param_words()).await?;
        let packed = Packed::from_words(self.stored.clone(), codes, params)?;
        Ok(if self.transposed { packed.permute(&self.axes())? } else { packed })
    }

    /// The scheme, shape and blocks of its buffers, which a [transpose](Self::transpose) leaves as
    /// they are.
    pub fn layout(&self) -> &Layout {
        &self.stored
    }

    /// The shape.
    pub fn dims(&self) -> [usize; D] {
        self.axes().map(|axis| self.stored.shape()[axis])
    }

    /// The size of the codes, scales and zero points together.
    pub fn bytes(&self) -> usize {
        self.stored.bytes()
    }

    /// The device that holds it.
    pub fn device(&self) -> Device {
        self.codes.device()
    }

    /// Moves it, still packed, to any device of any backend.
    ///
    /// # Errors
    ///
    /// [`Error::Unavailable`] for a backend without our kernels, and
    /// [`cubequant::Error::TooLarge`] for a size that the device does not take.
    pub fn to_device(self, device: &Device) -> Result<Self> {
        Target::new(device, &self.stored)?;
        Ok(self.moved(device))
    }

    /// Decodes to the type that it was quantized from.
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::UnsupportedType`] or [`cubequant::Error::TooLarge`] for a type or a size
    /// that the device does not take.
    pub fn dequantize(&self) -> Result<Tensor<D>> {
        self.dequantize_as(self.dtype.into())
    }

    /// Decodes to a chosen type.
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::UnsupportedType`] or [`cubequant::Error::TooLarge`] for a type or a size
    /// that the device does not take.
    pub fn dequantize_as(&self, dtype: FloatDType) -> Result<Tensor<D>> {
        self.target()?.floats("output", self.stored.shape(), dtype.into())?;
        Ok(self.decode(dtype.into()))
    }

    /// Swaps the last two axes, without a copy. A vector stays as it is.
    #[must_use]
    pub fn transpose(self) -> Self {
        Self { transposed: D >= 2 && !self.transposed, ..self }
    }

    /// The same codes and scales in another shape. It passes through the host only if the tensor
    /// is transposed, or its rows are padded.
    ///
    /// # Errors
    ///
    /// Those of [`Layout::reshape`] and [`to_host`](Self::to_host).
    pub fn reshape<const E: usize>(self, shape: [usize; E]) -> Result<PackedTensor<E>> {
        const { assert!(E > 0, "Burn has no tensors of rank 0") };
        let stored = self.stored.permute(&self.axes())?.reshape(&shape)?;
        if self.transposed || !self.stored.shares_words_with(&stored) {
            return self.rearranged(|packed| packed.reshape(&shape));
        }
        let Self { transposed, dtype, codes, params, .. } = self;
        Ok(PackedTensor { stored, transposed, dtype, codes, params })
    }

    /// A copy of one range of each axis, made on the host.
    ///
    /// # Errors
    ///
    /// Those of [`Packed::slice`] and [`to_host`](Self::to_host).
    pub fn slice(&self, ranges: [Range<usize>; D]) -> Result<Self> {
        self.rearranged(|packed| packed.slice(&ranges))
    }

    fn rearranged<const E: usize>(
        &self,
        rearrange: impl FnOnce(Packed) -> cubequant::Result<Packed>,
    ) -> Result<PackedTensor<E>> {
        let packed = PackedTensor::from_host(rearrange(self.to_host()?)?, &self.device())?;
        Ok(PackedTensor { dtype: self.dtype, ..packed })
    }

    pub(super) fn is_transposed(&self) -> bool {
        self.transposed
    }

    fn axes(&self) -> [usize; D] {
        let mut axes = std::array::from_fn(|axis| axis);
        if self.transposed {
            axes.swap(D - 2, D - 1);
        }
        axes
    }

    /// A layout of the shape that callers see.
    fn plain_layout(&self) -> Result<Layout> {
        Ok(if self.transposed {
            Layout::new(&Scheme::bf16(), &self.dims())?
        } else {
            self.stored.clone()
        })
    }

    fn target(&self) -> Result<Target> {
        Target::new(&self.device(), &self.stored)
    }

    fn decode(&self, dtype: DType) -> Tensor<D> {
        let decoded = Dispatch::packed_dequantize(self.buffers(), self.stored.clone(), dtype);
        let decoded = Tensor::from_dispatch(decoded);
        if self.transposed { decoded.transpose() } else { decoded }
    }

    pub(super) fn from_buffers(buffers: Buffers<Dispatch>, stored: Layout, dtype: DType) -> Self {
        let [codes, params] = [buffers.codes, buffers.params].map(words::from_buffer);
        Self { stored, transposed: false, dtype, codes, params }
    }

    pub(crate) fn buffers(&self) -> Buffers<Dispatch> {
        let [codes, params] =
            [&self.codes, &self.params].map(|words| words.clone().into_dispatch());
        Buffers { codes, params }
    }

    /// Those of one that is not transposed.
    pub(crate) fn scales(&self) -> Scales {
        Scales::stored(self.params.clone(), self.stored.clone())
    }

    /// The same codes under other scales of its layout.
    #[cfg(feature = "autodiff")]
    pub(crate) fn with_scales(self, scales: Scales) -> Self {
        Self { params: scales.words(), ..self }
    }

    pub(crate) fn moved(self, device: &Device) -> Self {
        let [codes, params] = [self.codes, self.params].map(|words| words::move_to(words, device));
        Self { codes, params, ..self }
    }
}

impl PackedTensor<2> {
    /// Decodes only these rows. A [transposed](Self::transpose) tensor is decoded whole first.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`], and [`cubequant::Error::UnsupportedType`]
    /// for indices narrower than 32 bits. One out of range is [`cubequant::Error::OutOfRange`] on
    /// Flex. The other backends would have to wait to see it, and give a row of NaN instead.
    pub fn gather(&self, rows: Tensor<1, Int>) -> Result<Tensor<2>> {
        self.gather_as(rows, self.dtype)
    }

    pub(crate) fn gather_as(&self, rows: Tensor<1, Int>, dtype: DType) -> Result<Tensor<2>> {
        let target = self.target()?;
        check::same_device("indices", rows.device(), self.device())?;
        target.floats("output", &self.plain_layout()?.gather_shape(&rows.dims())?, dtype)?;
        target.indices(&rows, self.dims()[0])?;
        if self.transposed {
            // Burn's `select` would read other memory for an index that is out of range.
            let inside = rows.clone().clamp(0, self.dims()[0].saturating_sub(1) as i64);
            let picked = self.dequantize_as(dtype.into())?.select(0, inside.clone());
            let outside = inside.not_equal(rows).unsqueeze_dim::<2>(1).expand(picked.dims());
            return Ok(picked.mask_fill(outside, f32::NAN));
        }
        let (rows, layout) = (rows.into_dispatch(), self.stored.clone());
        Ok(Tensor::from_dispatch(Dispatch::packed_gather(self.buffers(), rows, layout, dtype)))
    }

    /// `self · weightᵀ + bias` for two tensors of 8-bit integers, each with one scale or one for
    /// each row. Their codes, less their zero points, are summed exactly in `i32`; the scales and
    /// the bias are then applied in `f32`. The result has the type that `self` was quantized from,
    /// and [`quantize_with`](crate::QuantizeTensor::quantize_with) requantizes it.
    ///
    /// # Errors
    ///
    /// Those of [`QuantizeTensor`](crate::QuantizeTensor). [`cubequant::Error::Scheme`] is for codes
    /// that are not 8-bit integers with a scale for each row at most, [`cubequant::Error::TooLarge`]
    /// for sums past 32 bits, [`cubequant::Error::Length`] for the bias, and
    /// [`Error::Setting`] for a transposed operand.
    pub fn matmul_integer(&self, weight: &Self, bias: Option<Tensor<1>>) -> Result<Tensor<2>> {
        self.w8a8(weight, bias, &[], 1)
    }

    /// A linear layer, or with a window for each spatial axis a convolution. `D` is the output's rank.
    pub(crate) fn w8a8<const D: usize>(
        &self,
        weight: &Self,
        bias: Option<Tensor<1>>,
        windows: &[Window],
        groups: usize,
    ) -> Result<Tensor<D>> {
        if self.transposed || weight.transposed {
            let expected = "operands as they were packed";
            return Err(Error::setting("an integer matmul", expected, "a transposed one".into()));
        }
        let layer = W8A8Layer::convolution(self.layout(), weight.layout(), windows, groups)?;
        check::same_device("weight", weight.device(), self.device())?;
        let target = self.target()?;
        target.w8a8(&layer)?;
        target.floats("output", &layer.output_shape(), self.dtype)?;
        if let Some(bias) = &bias {
            check::same_device("bias", bias.device(), self.device())?;
            target.floats("bias", &bias.dims(), bias.dtype())?;
            check::length("bias", weight.dims()[0], bias.dims()[0])?;
        }
        let bias = OptionalFloats::new(bias.map(Tensor::without_autodiff));
        let (input, weight) = (self.buffers(), weight.buffers());
        Ok(Tensor::from_dispatch(Dispatch::packed_w8a8(input, weight, bias, layer, self.dtype)))
    }

    /// Concatenates matrices of one scheme and width along their rows, if their words can be put
    /// end to end.
    pub(crate) fn stacked(matrices: &[&Self]) -> Option<Self> {
        let first = matrices.first()?;
        let rows = matrices.iter().map(|matrix| matrix.dims()[0]);
        let stored = Layout::new(first.stored.scheme(), &[rows.sum(), first.dims()[1]]).ok()?;
        let (strip, (_, leading)) = (stored.strip()?, matrices.split_last()?);
        if matrices.iter().any(|matrix| matrix.transposed || matrix.stored.code_words() == 0)
            || leading.iter().any(|matrix| !matrix.dims()[0].is_multiple_of(strip))
            || Target::new(&first.device(), &stored).is_err()
        {
            return None;
        }
        let codes =
            matrices.iter().map(|matrix| matrix.codes.clone().slice(0..matrix.stored.code_words()));
        let parts = (0..3).flat_map(|part| {
            matrices.iter().filter_map(move |matrix| {
                let lengths = matrix.stored.param_parts();
                let start: usize = lengths[..part].iter().sum();
                (lengths[part] > 0)
                    .then(|| matrix.params.clone().slice(start..start + lengths[part]))
            })
        });
        let params = match stored.param_words() {
            0 => first.params.clone(),
            _ => Tensor::cat(parts.collect(), 0),
        };
        let codes = Tensor::cat(codes.collect(), 0);
        Some(Self { stored, transposed: false, dtype: first.dtype, codes, params })
    }

    pub(crate) fn check_matmul<const D: usize>(&self, input: &Tensor<D>) -> Result<()> {
        let (target, shape) = (self.target()?, input.dims());
        check::same_device("input", input.device(), self.device())?;
        target.floats("input", &shape, input.dtype())?;
        // A transposed weight is decoded whole, and so is any in the backward pass.
        let decodes = self.transposed;
        #[cfg(feature = "autodiff")]
        let decodes = decodes || (input.is_autodiff() && input.is_tracked());
        if decodes {
            target.floats("decoded weight", self.stored.shape(), input.dtype())?;
        }
        target.floats("output", &self.plain_layout()?.matmul_shape(&shape)?, input.dtype())
    }

    /// The input has passed [`Self::check_matmul`].
    pub(crate) fn matmul<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        if self.transposed {
            let weight = self.decode(input.dtype()).transpose();
            return linear(input, weight, None);
        }
        let (input, layout) = (input.into_dispatch(), self.stored.clone());
        Tensor::from_dispatch(Dispatch::packed_matmul(input, self.buffers(), layout))
    }
}
