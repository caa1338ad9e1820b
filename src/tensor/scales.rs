//! Scales and zero points that live on a device.

use burn::{
    backend::Dispatch,
    tensor::{DType, Device, Shape, Tensor},
};
use cubequant::{Layout, Params, Scheme};

use super::words::{self, Words};
use crate::{
    Result,
    burn_shims::readback::wait,
    ops::{
        PackedOps, Qparams,
        check::{self, Target},
    },
};

/// A scheme with its scales and zero points, on a device. [`Params`] is their form on the host.
///
/// They serve any tensor with the same number of blocks along each axis, so per-tensor and
/// per-channel scales serve every batch size.
///
/// ```
/// # use burn::prelude::*;
/// use burn_cubequant::{Params, Scales, prelude::*};
/// let device = Device::flex();
/// let params = Params::new([0.5]).with_zero_points([10]);
/// let scales = Scales::new(&"uint8".parse()?, [2], &params, &device)?;
/// let packed = Tensor::<1>::from_data([-1.0, 0.3], &device).quantize_with(&scales)?;
/// assert_eq!(packed.to_host()?.codes(), [8, 11]);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Scales {
    layout: Layout,
    values: Values,
    gradient_factor: Option<f32>,
}

#[derive(Debug, Clone)]
enum Values {
    /// As the scheme stores them.
    Stored(Words),
    /// The scales and then any zero points or offsets, in `f32`. They are rounded on each use.
    Floats(Tensor<1>),
}

impl Scales {
    /// The caller's own values, for a tensor of `shape`.
    ///
    /// # Errors
    ///
    /// Those of [`Layout::new`] and [`Params::pack`].
    pub fn new(
        scheme: &Scheme,
        shape: impl Into<Shape>,
        params: &Params,
        device: &Device,
    ) -> Result<Self> {
        let layout = Layout::new(scheme, &shape.into())?;
        Target::new(device, &layout)?;
        Ok(Self::stored(words::upload(params.pack(&layout)?, device), layout))
    }

    /// Scales that an optimizer can learn, for a tensor of `shape`: one for each block in row-major
    /// order, with any outer scale multiplied in. `zero_points` has the zero points or the offsets
    /// of a scheme that has either.
    ///
    /// Each value is rounded to what the scheme can store when it is used, and its gradient passes
    /// straight through that rounding. A scale below the smallest counts as the smallest.
    ///
    /// # Errors
    ///
    /// Those of [`Layout::new`], [`cubequant::Error::Scheme`] for `f16` and `bf16`, which have no
    /// scales, [`cubequant::Error::Length`] for a wrong number of values, and
    /// [`Error::WrongDevice`](crate::Error::WrongDevice).
    pub fn from_tensors(
        scheme: &Scheme,
        shape: impl Into<Shape>,
        scales: Tensor<1>,
        zero_points: Option<Tensor<1>>,
    ) -> Result<Self> {
        let mut floats = scales.dequantize().cast(DType::F32);
        if let Some(zero_points) = zero_points {
            check::same_device("zero points", zero_points.device(), floats.device())?;
            floats = Tensor::cat(vec![floats, zero_points.dequantize().cast(DType::F32)], 0);
        }
        Self::from_floats(floats, Layout::new(scheme, &shape.into())?)
    }

    /// Sets what the gradients of [learned scales](Self::from_tensors) are multiplied by. The
    /// default is LSQ's `1 / sqrt(values in a block * highest level)`.
    #[must_use]
    pub fn with_gradient_factor(self, factor: f32) -> Self {
        Self { gradient_factor: Some(factor), ..self }
    }

    /// Chooses them from each block's smallest and largest value, for a tensor of `shape`.
    ///
    /// # Errors
    ///
    /// Those of [`QuantizeTensor`](crate::QuantizeTensor), [`cubequant::Error::Scheme`] for a scheme
    /// whose scales a range does not settle, such as ggml's, and [`cubequant::Error::Length`] for a
    /// length that is not the number of blocks.
    pub fn from_range<const D: usize>(
        scheme: &Scheme,
        shape: impl Into<Shape>,
        min: Tensor<D>,
        max: Tensor<D>,
    ) -> Result<Self> {
        scheme.check_range_suffices()?;
        let layout = Layout::new(scheme, &shape.into())?;
        let target = Target::new(&min.device(), &layout)?;
        check::same_device("max", max.device(), min.device())?;
        for (tensor, values) in [("min", &min), ("max", &max)] {
            target.floats(tensor, &values.dims(), values.dtype())?;
            check::length(tensor, layout.grid().iter().product(), values.shape().num_elements())?;
        }
        let [min, max] = [min, max].map(|values| values.without_autodiff().into_dispatch());
        let words = Dispatch::packed_qparams_from_range(min, max, layout.clone());
        Ok(Self::stored(words::from_buffer(words), layout))
    }

    /// Reads the values back, as they are stored.
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::Device`] if the device failed.
    pub fn to_params(&self) -> Result<Params> {
        wait(self.to_params_async())
    }

    /// The same without blocking, as a browser needs.
    ///
    /// # Errors
    ///
    /// Those of [`to_params`](Self::to_params).
    pub async fn to_params_async(&self) -> Result<Params> {
        let words = words::download(&self.words(), self.layout.param_words()).await?;
        Ok(Params::unpack(&self.layout, &words)?)
    }

    /// The stored values in `f32`, as [`from_tensors`](Self::from_tensors) takes them.
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::Scheme`] for `f16` and `bf16`, which have no scales.
    pub fn to_tensors(&self) -> Result<(Tensor<1>, Option<Tensor<1>>)> {
        let (floats, blocks) =
            (self.rounded().floats()?, self.layout.grid().iter().product::<usize>());
        let zero_points = (floats.dims()[0] > blocks).then(|| floats.clone().slice(blocks..));
        Ok((floats.slice(..blocks), zero_points))
    }

    pub(super) fn stored(words: Words, layout: Layout) -> Self {
        Self { layout, values: Values::Stored(words), gradient_factor: None }
    }

    /// `floats` has the scales and then any zero points or offsets, in `f32`.
    pub(crate) fn from_floats(floats: Tensor<1>, layout: Layout) -> Result<Self> {
        Target::new(&floats.device(), &layout)?;
        check::length("scales and zero points", layout.param_floats()?, floats.dims()[0])?;
        Ok(Self { layout, values: Values::Floats(floats), gradient_factor: None })
    }

    /// The inverse of [`Self::from_floats`].
    pub(crate) fn floats(&self) -> Result<Tensor<1>> {
        self.layout.param_floats()?;
        Ok(match self.values.clone() {
            Values::Floats(floats) => floats,
            Values::Stored(words) => Tensor::from_dispatch(Dispatch::packed_to_floats(
                words.into_dispatch(),
                self.layout.clone(),
            )),
        })
    }

    pub(super) fn words(&self) -> Words {
        match self.values.clone() {
            Values::Stored(words) => words,
            Values::Floats(floats) => {
                let floats = floats.without_autodiff().into_dispatch();
                words::from_buffer(Dispatch::packed_from_floats(floats, self.layout.clone()))
            }
        }
    }

    /// The same values, rounded once and with no gradient.
    pub(crate) fn rounded(&self) -> Self {
        Self::stored(self.words(), self.layout.clone())
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(crate) fn moved(self, device: &Device) -> Self {
        Self::stored(words::move_to(self.words(), device), self.layout)
    }

    /// The layout of an input that they serve.
    pub(super) fn layout_for<const D: usize>(&self, input: &Tensor<D>) -> Result<Layout> {
        let layout = check::layout(input, self.layout.scheme())?;
        let device = match &self.values {
            Values::Stored(words) => words.device(),
            Values::Floats(floats) => floats.device(),
        };
        check::same_device("input", input.device(), device)?;
        check_same_blocks(&self.layout, &layout).map(|()| layout)
    }

    pub(super) fn fake_quantize<const D: usize>(&self, input: Tensor<D>) -> Result<Tensor<D>> {
        let (layout, input) = (self.layout_for(&input)?, input.into_dispatch());
        Ok(Tensor::from_dispatch(match self.values.clone() {
            Values::Stored(words) => {
                Dispatch::packed_fake_quantize(input, Qparams::Given(words.into_dispatch()), layout)
            }
            Values::Floats(floats) => {
                let block = layout.block().iter().product::<usize>() as f32;
                let lsq = (block * layout.scheme().levels().end()).max(1.0).sqrt().recip();
                let factor = self.gradient_factor.unwrap_or(lsq);
                Dispatch::packed_fake_quantize_learned(
                    input,
                    floats.into_dispatch(),
                    layout,
                    factor,
                )
            }
        }))
    }
}

/// Checks that the qparams of one layout serve an input in another.
pub(crate) fn check_same_blocks(served: &Layout, input: &Layout) -> Result<()> {
    let split_axes = |layout: &Layout| -> Vec<usize> {
        layout.grid().iter().copied().filter(|&blocks| blocks != 1).collect()
    };
    // ggml's outer scales go by rows.
    if split_axes(input) == split_axes(served) && input.param_words() == served.param_words() {
        return Ok(());
    }
    let expected = format!("{:?}, or another with {:?} blocks", served.shape(), served.grid());
    Err(cubequant::Error::shape("input", expected, input.shape()).into())
}
