//! Fake-quant as a layer of the user's own model.

use burn::{
    module::Module,
    tensor::{Device, Shape, Tensor},
};

use super::{ActivationQuant, Quantizer};
use crate::{Error, Result, Scales, burn_shims::tied::Tied};

/// A layer that fake-quantizes whatever passes through it.
///
/// It observes only in training and in [`calibrate`](crate::QuantizeModule::calibrate), and passes
/// values through until it has. Its state is saved and loaded with the model, and clones share it,
/// as they do a batch norm's statistics.
///
/// ```
/// use burn::prelude::*;
/// use burn_cubequant::prelude::*;
///
/// let device = Device::flex().autodiff();
/// let layer = ActivationQuant::observed("int8".parse()?, Observer::MinMax).init(&device)?;
/// layer.forward(Tensor::<1>::from_data([-1.0, 127.0], &device));
///
/// let output = layer.valid().forward(Tensor::<1>::from_data([1000.0], &Device::flex()));
/// assert_eq!(output.into_scalar::<f32>(), 127.0);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct FakeQuant {
    quantizer: Tied<Quantizer>,
}

impl ActivationQuant {
    /// A layer that is dynamic, or has one scale.
    ///
    /// # Errors
    ///
    /// Those of [`init_for`](Self::init_for).
    pub fn init(&self, device: &Device) -> Result<FakeQuant> {
        self.init_for([0; 0], device)
    }

    /// A layer for tensors with as many blocks along each axis as one of `shape`.
    ///
    /// # Errors
    ///
    /// [`Error::Setting`] for an observer that is out of range or does not suit the scheme,
    /// [`Error::Kernel`] for a scheme that does not suit the shape, and [`Error::Empty`].
    pub fn init_for(&self, shape: impl Into<Shape>, device: &Device) -> Result<FakeQuant> {
        Ok(FakeQuant { quantizer: Quantizer::new(self.clone(), &shape.into(), device)? })
    }
}

impl FakeQuant {
    /// [`try_forward`](Self::try_forward), as a layer's usual call.
    ///
    /// # Panics
    ///
    /// On its errors, as Burn's layers do on an input that does not fit them.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.try_forward(input).unwrap_or_else(|error| panic!("FakeQuant: {error}"))
    }

    /// Fake-quantizes.
    ///
    /// # Errors
    ///
    /// Those of [`QuantizeTensor`](crate::QuantizeTensor).
    pub fn try_forward<const D: usize>(&self, input: Tensor<D>) -> Result<Tensor<D>> {
        // Channels come last, or second as in a convolution.
        for channels in [D - 1].into_iter().chain((D > 2).then_some(1)) {
            if self.quantizer.observes_unpadded(&input, channels, |values| values)? {
                return Ok(input);
            }
        }
        self.quantizer.forward_activations(input)
    }

    /// A second layer for the same model, with the same observer and the same learned scales. A
    /// clone would part from this one at the first optimizer step. Change the two only through a
    /// module that holds both.
    #[must_use]
    pub fn tied(&self) -> Self {
        Self { quantizer: self.quantizer.tied() }
    }

    /// The scales that it quantizes with.
    ///
    /// # Errors
    ///
    /// [`Error::Uncalibrated`] if it is dynamic, or has seen nothing yet.
    pub fn scales(&self) -> Result<Scales> {
        let scales = self.quantizer.scales(&self.quantizer.device)?;
        Ok(scales.ok_or(Error::Uncalibrated)?.rounded())
    }

    /// The low and the high end that the observer has for each block, before any clipping.
    pub fn observed_range(&self) -> Option<[Tensor<1>; 2]> {
        let state = self.quantizer.state();
        state.seen.clone().filter(|_| state.has_observed).map(|seen| [seen.low, seen.high])
    }

    /// The observer's counts in even bins over that range, if it keeps them.
    pub fn histogram(&self) -> Option<Tensor<1>> {
        self.quantizer.state().seen.clone()?.counts
    }
}
