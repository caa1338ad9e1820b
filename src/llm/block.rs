//! One block of a model, in stock layers, on a whole text.

use burn::{
    nn::{Linear, LinearConfig, RmsNorm, RmsNormConfig},
    prelude::*,
    tensor::{module::attention, ops::AttentionModuleOptions},
};
use cubequant::Activation;

use super::{config::Config, experts::Experts, rotations::Rotations};
use crate::{Fold, PackedLinear, layer::activated};

/// How a model's layers are called.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Calls {
    /// By Burn's own `forward`, which runs packed on every backend but Flex.
    Stock,
    /// By `qforward`, which runs packed on all of them.
    Explicit,
}

impl Calls {
    pub(super) fn linear(self, layer: &Linear, input: Tensor<3>) -> Tensor<3> {
        if self == Self::Stock { layer.forward(input) } else { layer.qforward(input) }
    }
}

/// Attention and an MLP, each with its norms and its residual.
///
/// It has either `gate`, `up` and `down`, or `router` and `experts`.
#[derive(Module, Debug)]
#[allow(missing_docs, reason = "the fields are the usual layers")]
pub struct Block {
    pub attention_norm: RmsNorm,
    pub query: Linear,
    pub key: Linear,
    pub value: Linear,
    pub output: Linear,
    pub query_norm: Option<RmsNorm>,
    pub key_norm: Option<RmsNorm>,
    pub post_attention_norm: Option<RmsNorm>,
    pub mlp_norm: RmsNorm,
    pub gate: Option<Linear>,
    pub up: Option<Linear>,
    pub down: Option<Linear>,
    pub router: Option<Linear>,
    pub experts: Option<Experts>,
    pub post_mlp_norm: Option<RmsNorm>,
    rotations: Rotations,
    #[module(skip)]
    settings: Settings,
}

#[derive(Debug, Clone)]
struct Settings {
    head_size: usize,
    shares_heads: bool,
    window: Option<usize>,
    /// The scores' scale over the usual one.
    query_scale: f64,
    activation: Activation,
}

/// A block's MLP.
pub(super) enum Mlp<'a> {
    Dense { gate: &'a Linear, up: &'a Linear, down: &'a Linear },
    Sparse { router: &'a Linear, experts: &'a Experts },
}

pub(super) fn normalized<const D: usize>(norm: &Option<RmsNorm>, values: Tensor<D>) -> Tensor<D> {
    norm.iter().fold(values, |values, norm| norm.forward(values))
}

impl Block {
    pub(super) fn new(
        config: &Config,
        index: usize,
        rotations: Rotations,
        device: &Device,
    ) -> Self {
        let &Config { architecture, width, inner, heads, key_heads, head_size, biases, .. } =
            config;
        let linear = |inputs, outputs, has_bias| {
            LinearConfig::new(inputs, outputs).with_bias(has_bias).init(device)
        };
        let norm = |size| RmsNormConfig::new(size).with_epsilon(config.epsilon).init(device);
        let head_norm = || architecture.has_head_norms.then(|| norm(head_size));
        let post_norm = || architecture.has_post_norms.then(|| norm(width));
        let experts = config.experts_of(index);
        let dense =
            |inputs, outputs| experts.is_none().then(|| linear(inputs, outputs, biases.mlp));
        Self {
            attention_norm: norm(width),
            query: linear(width, heads * head_size, biases.inputs),
            key: linear(width, key_heads * head_size, biases.inputs),
            value: linear(width, key_heads * head_size, biases.inputs),
            output: linear(heads * head_size, width, biases.output),
            query_norm: head_norm(),
            key_norm: head_norm(),
            post_attention_norm: post_norm(),
            mlp_norm: norm(width),
            gate: dense(width, inner),
            up: dense(width, inner),
            down: dense(inner, width),
            router: experts.map(|sizes| linear(width, sizes.count, false)),
            experts: experts.map(|sizes| Experts::new(config, sizes, device)),
            post_mlp_norm: post_norm(),
            rotations,
            settings: Settings {
                head_size,
                shares_heads: key_heads < heads,
                window: config.window(index),
                query_scale: config.score_scale_of(index) / (head_size as f64).sqrt().recip(),
                activation: config.activation,
            },
        }
    }

    /// Runs it on the hidden states of whole texts, `[batch, tokens, width]`.
    ///
    /// # Panics
    ///
    /// For another width, or more tokens than the context that it was made for.
    pub fn forward(&self, hidden: Tensor<3>, calls: Calls) -> Tensor<3> {
        let mixed = self.attend(self.attention_norm.forward(hidden.clone()), calls);
        let hidden = normalized(&self.post_attention_norm, mixed) + hidden;
        let input = self.mlp_norm.forward(hidden.clone());
        let output = match self.mlp() {
            Mlp::Dense { gate, up, down } => {
                let gate = activated(calls.linear(gate, input.clone()), self.settings.activation);
                calls.linear(down, gate * calls.linear(up, input))
            }
            Mlp::Sparse { router, experts } => {
                experts.forward(input.clone(), calls.linear(router, input))
            }
        };
        normalized(&self.post_mlp_norm, output) + hidden
    }

    /// The layers that can take a scale of the next layers' input, as AWQ's, at no cost.
    pub fn folds(&self) -> Vec<Fold> {
        let mut folds = vec![Fold::new("attention_norm", &["query", "key", "value"])];
        if !self.settings.shares_heads {
            folds.push(Fold::new("value", &["output"]));
        }
        folds.extend(match self.mlp() {
            Mlp::Dense { .. } => {
                vec![Fold::new("mlp_norm", &["gate", "up"]), Fold::new("up", &["down"])]
            }
            Mlp::Sparse { .. } => {
                vec![Fold::new("mlp_norm", &["router", "experts.gate", "experts.up"])]
            }
        });
        folds
    }

    pub(super) fn mlp(&self) -> Mlp<'_> {
        match self {
            Self { router: Some(router), experts: Some(experts), .. } => {
                Mlp::Sparse { router, experts }
            }
            Self { gate: Some(gate), up: Some(up), down: Some(down), .. } => {
                Mlp::Dense { gate, up, down }
            }
            _ => panic!("a block needs `gate`, `up` and `down`, or `router` and `experts`"),
        }
    }

    pub(super) fn norms(&mut self) -> impl Iterator<Item = &mut RmsNorm> {
        let others = [
            &mut self.query_norm,
            &mut self.key_norm,
            &mut self.post_attention_norm,
            &mut self.post_mlp_norm,
        ];
        [&mut self.attention_norm, &mut self.mlp_norm]
            .into_iter()
            .chain(others.into_iter().flatten())
    }

    fn attend(&self, input: Tensor<3>, calls: Calls) -> Tensor<3> {
        let ([batch, tokens, _], device) = (input.dims(), input.device());
        let Settings { head_size: size, window, query_scale, .. } = self.settings;
        let [query, key, value] = [&self.query, &self.key, &self.value].map(|layer| {
            let projected = calls.linear(layer, input.clone());
            let heads = projected.dims()[2] / size;
            projected.reshape([batch, tokens, heads, size])
        });
        let query = self.rotations.apply(normalized(&self.query_norm, query));
        let query = if query_scale == 1.0 { query } else { query * query_scale };
        let key = self.rotations.apply(normalized(&self.key_norm, key));
        let [query, key, value] = [query, key, value].map(|heads| heads.swap_dims(1, 2));
        let (heads, key_heads) = (query.dims()[1], key.dims()[1]);
        let [key, value] = [key, value].map(|states| {
            let copies = states.unsqueeze_dim::<5>(2).repeat_dim(2, heads / key_heads);
            copies.reshape([batch, heads, tokens, size])
        });
        let too_far = window.filter(|&window| window < tokens).map(|window| {
            let mask = (0..tokens * tokens).map(|at| at % tokens + window <= at / tokens);
            let mask = TensorData::new(mask.collect(), [1, 1, tokens, tokens]);
            Tensor::<4, Bool>::from_data(mask, &device).expand([batch, heads, tokens, tokens])
        });
        let options = AttentionModuleOptions { is_causal: true, ..Default::default() };
        let mixed = attention(query, key, value, too_far, None, options).swap_dims(1, 2);
        calls.linear(&self.output, mixed.reshape([batch, tokens, heads * size]))
    }
}
