//! A mixture of experts.

use burn::{nn::Initializer, prelude::*, tensor::activation::softmax};
use cubequant::Activation;

use super::config::{Config, ExpertsConfig};
use crate::{PackedExperts, Role, Weight, layer::activated};

/// The gated MLPs that a block's router chooses among. Each weight is `[experts, outputs, inputs]`.
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "the fields are the usual layers")]
pub struct Experts {
    pub gate: Weight<3>,
    pub up: Weight<3>,
    pub down: Weight<3>,
    chosen: usize,
    normalizes: bool,
    #[module(skip)]
    activation: Activation,
}

impl Experts {
    pub(super) fn new(config: &Config, sizes: &ExpertsConfig, device: &Device) -> Self {
        let weight = |outputs, inputs| {
            let initializer = Initializer::Normal { mean: 0.0, std: 0.02 };
            Weight::new(initializer.init([sizes.count, outputs, inputs], device), Role::Experts)
        };
        Self {
            gate: weight(sizes.inner, config.width),
            up: weight(sizes.inner, config.width),
            down: weight(config.width, sizes.inner),
            chosen: sizes.chosen,
            normalizes: sizes.normalizes,
            activation: config.activation,
        }
    }

    /// `scores` is the router's output for `input`. The choice never leaves the device.
    pub(super) fn forward(&self, input: Tensor<3>, scores: Tensor<3>) -> Tensor<3> {
        let shape @ [batch, tokens, width] = input.dims();
        let shares = softmax(scores.flatten::<2>(0, 1), 1);
        let (_, chosen) = shares.clone().detach().topk_with_indices(self.chosen, 1);
        let mut shares = shares.gather(1, chosen.clone());
        if self.normalizes {
            shares = shares.clone() / shares.sum_dim(1);
        }
        let multiply = |weight: &Weight<3>, input| {
            let product = weight.qmatmul_experts(input, chosen.clone());
            product.unwrap_or_else(|error| panic!("{error}"))
        };
        let input = input.reshape([batch * tokens, 1, width]);
        let gate = activated(multiply(&self.gate, input.clone()), self.activation);
        let outputs = multiply(&self.down, gate * multiply(&self.up, input));
        (outputs * shares.unsqueeze_dim(2)).sum_dim(1).reshape(shape)
    }
}
