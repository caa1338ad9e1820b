//! Scales and zero points as float tensors, which get gradients.

use burn::{
    backend::Dispatch,
    tensor::{DType, Shape, Tensor},
};
use cubequant::{Layout, Scheme};

use super::{Scales, checked_layout};
use crate::{
    Result,
    ops::{PackedOps, check},
};

/// A scheme's scales as floats that an optimizer can move, for
/// [`fake_quantize_learned`](crate::QuantizeTensor::fake_quantize_learned).
///
/// Each is rounded to what the scheme can store when it is used, and its gradient passes through
/// that rounding. A scale below the smallest counts as the smallest.
#[derive(Debug, Clone)]
#[must_use]
pub struct LearnedScales {
    scheme: Scheme,
    /// The scales, and then any origins.
    floats: Tensor<1>,
    factor: Option<f32>,
}

impl LearnedScales {
    /// A scale for each block, in row-major order, with any outer scale multiplied in.
    pub fn new(scheme: &Scheme, scales: Tensor<1>) -> Self {
        Self { scheme: scheme.clone(), floats: scales.dequantize().cast(DType::F32), factor: None }
    }

    /// Adds each block's zero point or offset, which a scheme that has them needs.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDevice`](crate::Error::WrongDevice).
    pub fn with_origins(self, origins: Tensor<1>) -> Result<Self> {
        check::same_device("origins", origins.device(), self.floats.device())?;
        Ok(Self {
            floats: Tensor::cat(vec![self.floats, origins.dequantize().cast(DType::F32)], 0),
            ..self
        })
    }

    /// Sets what their gradients are multiplied by. The default is LSQ's
    /// `1 / sqrt(values in a block * highest level)`.
    pub fn with_gradient_factor(self, factor: f32) -> Self {
        Self { factor: Some(factor), ..self }
    }

    /// The scales that fake-quant uses for a tensor of `shape`, to quantize with.
    ///
    /// # Errors
    ///
    /// Those of [`Layout::new`], [`cubequant::Error::Scheme`] for `f16` and `bf16`, which have no
    /// scales, and [`cubequant::Error::Length`] for a wrong number of floats.
    pub fn rounded(&self, shape: impl Into<Shape>) -> Result<Scales> {
        let layout = Layout::new(&self.scheme, &shape.into())?;
        self.check(&layout)?;
        let floats = self.floats.clone().without_autodiff().into_dispatch();
        Ok(Scales::from_buffer(Dispatch::packed_from_floats(floats, layout.clone()), layout))
    }

    pub(super) fn fake_quantize<const D: usize>(&self, input: Tensor<D>) -> Result<Tensor<D>> {
        let layout = checked_layout(&input, &self.scheme)?;
        check::same_device("input", input.device(), self.floats.device())?;
        self.check(&layout)?;
        let steps = layout.block().iter().product::<usize>() as f32 * self.scheme.levels().end();
        let factor = self.factor.unwrap_or(steps.max(1.0).sqrt().recip());
        let (input, floats) = (input.into_dispatch(), self.floats.clone().into_dispatch());
        Ok(Tensor::from_dispatch(Dispatch::packed_fake_quantize_learned(
            input, floats, layout, factor,
        )))
    }

    fn check(&self, layout: &Layout) -> Result<()> {
        check::Target::new(&self.floats.device(), layout)?;
        check::length("scales and origins", layout.param_floats()?, self.floats.dims()[0])
    }
}

impl Scales {
    /// The `f32` scales and any zero points or offsets, as [`LearnedScales`] takes them.
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::Scheme`] for `f16` and `bf16`, which have no scales.
    pub fn to_floats(&self) -> Result<(Tensor<1>, Option<Tensor<1>>)> {
        let (floats, blocks) = (self.floats()?, self.layout.grid().iter().product::<usize>());
        let origins = (floats.dims()[0] > blocks).then(|| floats.clone().slice(blocks..));
        Ok((floats.slice(..blocks), origins))
    }

    /// The scales, and then any origins.
    pub(crate) fn floats(&self) -> Result<Tensor<1>> {
        self.layout.param_floats()?;
        Ok(Tensor::from_dispatch(Dispatch::packed_to_floats(
            self.params.clone().into_dispatch(),
            self.layout.clone(),
        )))
    }
}
