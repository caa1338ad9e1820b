//! Scales and zero points that live on a device.

use burn::{
    backend::{Dispatch, DispatchTensor},
    tensor::{Device, Shape, Tensor},
};
use cubequant::{Layout, Params, Scheme};

use super::{
    checked_layout,
    words::{self, Words},
};
use crate::{
    Result,
    ops::{
        PackedOps, Source,
        check::{self, Target},
    },
};

/// A scheme with its scales and zero points, on a device.
///
/// They serve any tensor with the same number of blocks along each axis, so per-tensor and
/// per-channel scales serve every batch size.
#[derive(Debug, Clone)]
pub struct Scales {
    pub(super) layout: Layout,
    pub(super) params: Words,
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
        Ok(Self { params: words::upload(params.pack(&layout)?, device), layout })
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
        scheme.check_fits_range()?;
        let layout = Layout::new(scheme, &shape.into())?;
        let target = Target::new(&min.device(), &layout)?;
        check::same_device("max", max.device(), min.device())?;
        for (tensor, values) in [("min", &min), ("max", &max)] {
            target.floats(tensor, &values.dims(), values.dtype())?;
            check::length(tensor, layout.grid().iter().product(), values.shape().num_elements())?;
        }
        let [min, max] = [min, max].map(|values| values.without_autodiff().into_dispatch());
        Ok(Self::from_buffer(Dispatch::packed_fit_range(min, max, layout.clone()), layout))
    }

    /// Reads the values back, as they are stored.
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::Device`] if the device failed.
    pub fn to_params(&self) -> Result<Params> {
        let words = words::download(&self.params, self.layout.param_words())?;
        Ok(Params::unpack(&self.layout, &words)?)
    }

    pub(crate) fn layout(&self) -> &Layout {
        &self.layout
    }

    pub(crate) fn moved(self, device: &Device) -> Self {
        Self { params: words::move_to(self.params, device), ..self }
    }

    pub(super) fn from_buffer(params: DispatchTensor, layout: Layout) -> Self {
        Self { layout, params: words::from_buffer(params) }
    }

    pub(super) fn source_for<const D: usize>(
        &self,
        input: &Tensor<D>,
    ) -> Result<(Source<Dispatch>, Layout)> {
        let layout = checked_layout(input, self.layout.scheme())?;
        check::same_device("input", input.device(), self.params.device())?;
        check_same_blocks(&self.layout, &layout)?;
        Ok((Source::Given(self.params.clone().into_dispatch()), layout))
    }
}

/// Checks that the parameters of one layout serve an input in another.
pub(crate) fn check_same_blocks(own: &Layout, input: &Layout) -> Result<()> {
    let split_axes = |layout: &Layout| -> Vec<usize> {
        layout.grid().iter().copied().filter(|&blocks| blocks != 1).collect()
    };
    // ggml's outer scales go by rows.
    if split_axes(input) == split_axes(own) && input.param_words() == own.param_words() {
        return Ok(());
    }
    let expected = format!("{:?}, or another with {:?} blocks", own.shape(), own.grid());
    Err(cubequant::Error::shape("input", expected, input.shape()).into())
}
