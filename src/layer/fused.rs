//! Linear layers with the steps around them, in as few launches as a device needs.

use burn::{
    module::Module,
    nn::{Embedding, Linear, RmsNorm},
    tensor::{Tensor, activation},
};
use cubequant::{Activation, Fused};

use super::{join, qforward::PackedLinear};
use crate::{Result, ops::check};

/// Linear layers that share an input, run as one, with the RMS norm before them and the bias,
/// activation and residual after them. With packed weights that is one operation, and on a GPU one launch or two.
///
/// It is made from a model's layers for inference, after quantizing or loading, and gives what they
/// give. Joining copies their weights, so drop the layers afterwards. Layers that cannot be one
/// matrix, as with different schemes, an adapter or most activation quantizers, stay apart inside it.
///
/// ```
/// use burn::{nn::{LinearConfig, RmsNormConfig}, prelude::*};
/// use burn_cubequant::{Activation, FusedLinear};
///
/// let device = Device::flex();
/// let [gate, up] = [(); 2].map(|()| LinearConfig::new(64, 256).init(&device));
/// let (norm, down) = (RmsNormConfig::new(64).init(&device), LinearConfig::new(256, 64).init(&device));
/// let expand = FusedLinear::gated(&gate, &up, Activation::Silu)?.with_rms_norm(&norm)?;
/// let down = FusedLinear::new(&[&down])?;
///
/// // x + down(silu(gate(norm(x))) * up(norm(x)))
/// let x = Tensor::<3>::ones([1, 5, 64], &device);
/// assert_eq!(down.forward_add(expand.forward(x.clone()), x).dims(), [1, 5, 64]);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct FusedLinear {
    norm: Option<RmsNorm>,
    layers: Vec<Linear>,
    #[module(skip)]
    activation: Option<Activation>,
    is_gated: bool,
    /// Further activation functions, which run as operations of their own.
    #[module(skip)]
    later: Vec<Activation>,
}

impl FusedLinear {
    /// Gives the layers' outputs side by side, along the last axis.
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::Length`] for no layers, or layers with different numbers of inputs, and
    /// [`Error::WrongDevice`](crate::Error::WrongDevice).
    pub fn new(layers: &[&Linear]) -> Result<Self> {
        check::length("layers to fuse", layers.len().max(1), layers.len())?;
        let first = &layers[0].weight;
        for Linear { weight, .. } in layers {
            check::length("a fused layer's inputs", first.dims()[0], weight.dims()[0])?;
            check::same_device("a fused layer's weight", weight.device(), first.device())?;
        }
        Ok(Self::of(join::join(layers)))
    }

    /// Gives `activation(gate(x)) * up(x)`, as in SwiGLU and GeGLU.
    ///
    /// # Errors
    ///
    /// Those of [`new`](Self::new), also for different numbers of outputs.
    pub fn gated(gate: &Linear, up: &Linear, activation: Activation) -> Result<Self> {
        check::length("outputs of `up`", gate.weight.dims()[1], up.weight.dims()[1])?;
        Ok(Self { is_gated: true, ..Self::new(&[gate, up])?.with_activation(activation) })
    }

    /// An output head that shares an embedding's weight, with no copy.
    pub fn tied(embedding: &Embedding) -> Self {
        Self::of(vec![join::tied(embedding)])
    }

    fn of(layers: Vec<Linear>) -> Self {
        Self { norm: None, layers, activation: None, is_gated: false, later: Vec::new() }
    }

    /// Normalizes the input first, in place of any norm that it had.
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::Length`] for a norm of another width, and
    /// [`Error::WrongDevice`](crate::Error::WrongDevice).
    pub fn with_rms_norm(self, norm: &RmsNorm) -> Result<Self> {
        let weight = &self.layers[0].weight;
        check::length("the norm's gain", weight.dims()[0], norm.gamma.dims()[0])?;
        check::same_device("the norm's gain", norm.gamma.device(), weight.device())?;
        Ok(Self { norm: Some(norm.clone()), ..self })
    }

    /// Applies this to each output, after the bias and any gate.
    #[must_use]
    pub fn with_activation(mut self, activation: Activation) -> Self {
        match self.activation {
            Some(_) => self.later.push(activation),
            None => self.activation = Some(activation),
        }
        self
    }

    /// Runs it, over the last axis.
    ///
    /// # Panics
    ///
    /// Where the layers' `qforward` would.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.run(input, None)
    }

    /// `forward(input) + residual`.
    ///
    /// # Panics
    ///
    /// Where that would.
    pub fn forward_add<const D: usize>(&self, input: Tensor<D>, residual: Tensor<D>) -> Tensor<D> {
        self.run(input, Some(residual))
    }

    fn run<const D: usize>(&self, input: Tensor<D>, residual: Option<Tensor<D>>) -> Tensor<D> {
        if self.later.is_empty() {
            return self.run_fused(input, residual);
        }
        let output = self.later.iter().copied().fold(self.run_fused(input, None), activated);
        residual.into_iter().fold(output, Tensor::add)
    }

    fn run_fused<const D: usize>(
        &self,
        input: Tensor<D>,
        residual: Option<Tensor<D>>,
    ) -> Tensor<D> {
        if let Some(output) = self.in_one_operation(&input, residual.as_ref()) {
            return output;
        }
        let input = self.norm.iter().fold(input, |input, norm| norm.forward(input));
        let mut outputs: Vec<_> =
            self.layers.iter().map(|layer| layer.qforward(input.clone())).collect();
        if self.is_gated && outputs.len() == 1 {
            let (both, half) = (outputs.remove(0), self.layers[0].weight.dims()[1] / 2);
            outputs = [0, half].map(|start| both.clone().narrow(D - 1, start, half)).into();
        }
        let up = outputs.pop_if(|_| self.is_gated);
        let output =
            if outputs.len() == 1 { outputs.remove(0) } else { Tensor::cat(outputs, D - 1) };
        let output = self.activation.into_iter().fold(output, activated);
        let output = up.into_iter().fold(output, Tensor::mul);
        residual.into_iter().fold(output, Tensor::add)
    }

    /// `None` unless it is one packed matrix, and wants no gradient.
    fn in_one_operation<const D: usize>(
        &self,
        input: &Tensor<D>,
        residual: Option<&Tensor<D>>,
    ) -> Option<Tensor<D>> {
        let [layer] = &self.layers[..] else { return None };
        let (weight, input_scheme) = join::fusable(layer)?;
        if layer.weight.is_autodiff() || input.is_autodiff() {
            return None;
        }
        weight.matrix.check_matmul(input).ok()?;
        let steps = Fused {
            norm: self.norm.as_ref().map(|norm| (&norm.gamma, norm.epsilon as f32)),
            bias: layer.bias.as_ref(),
            activation: self.activation,
            is_gated: self.is_gated,
            residual: None,
        };
        let shape = steps.output_shape(&weight.registered.layout, &input.dims()).ok()?;
        let suits = |added: &Tensor<D>| {
            added.dims()[..] == shape
                && added.dtype() == input.dtype()
                && added.device() == input.device()
                && !added.is_autodiff()
                && input.dims()[D - 1] > 0
        };
        residual
            .is_none_or(suits)
            .then(|| weight.multiply_fused(input.clone(), input_scheme, steps, residual.cloned()))
    }
}

pub(crate) fn activated<const D: usize>(values: Tensor<D>, activation: Activation) -> Tensor<D> {
    match activation {
        Activation::Relu => activation::relu(values),
        Activation::Silu => activation::silu(values),
        Activation::Gelu => activation::gelu(values),
        Activation::GeluTanh => activation::gelu_approximate(values),
        _ => unreachable!("the two crates are released together"),
    }
}
