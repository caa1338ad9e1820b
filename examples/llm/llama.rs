//! A Llama-style decoder, of stock Burn layers.

use anyhow::{Result, ensure};
use burn::{
    module::Param,
    nn::{Embedding, Linear, RmsNorm},
    prelude::*,
    tensor::{
        activation::silu,
        module::{attention, linear},
        ops::AttentionModuleOptions,
    },
};
use burn_cubequant::prelude::*;

/// The fields of a checkpoint's `config.json` that the model needs.
#[derive(Debug, Clone, serde::Deserialize)]
pub struct LlamaConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f64,
    pub rope_theta: f64,
    #[serde(default)]
    pub tie_word_embeddings: bool,
}

/// Gives a checkpoint's tensor by name, as a matrix of the expected shape.
pub type Weights<'a> = &'a dyn Fn(&str, [usize; 2]) -> Result<Tensor<2>>;

/// How the layers are called.
#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Calls {
    /// Burn's own `forward`, which runs packed on every backend but Flex.
    Stock,
    /// `qforward`, which runs packed on all of them.
    Explicit,
}

impl Calls {
    fn linear(self, layer: &Linear, input: Tensor<3>) -> Tensor<3> {
        if self == Self::Stock { layer.forward(input) } else { layer.qforward(input) }
    }
}

#[derive(Module, Debug)]
pub struct Llama {
    embedding: Embedding,
    layers: Vec<Block>,
    norm: RmsNorm,
    /// `None` where the embedding serves as the head.
    head: Option<Linear>,
    /// `[position, 2, head size]`: the cosines, then the sines with the sign of their partner.
    rotations: Tensor<3>,
}

#[derive(Module, Debug)]
struct Block {
    attention_norm: RmsNorm,
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

/// The keys and values so far, for each layer.
#[derive(Clone, Default)]
pub struct Cache {
    pub position: usize,
    pub layers: Vec<Option<[Tensor<4>; 2]>>,
}

impl Llama {
    pub fn new(config: &LlamaConfig, weights: Weights<'_>) -> Result<Self> {
        let (width, inner, vocabulary) =
            (config.hidden_size, config.intermediate_size, config.vocab_size);
        let (heads, shared_heads) = (config.num_attention_heads, config.num_key_value_heads);
        ensure!(
            width > 0 && width.is_multiple_of(2 * heads) && heads.is_multiple_of(shared_heads),
            "{heads} heads in {shared_heads} groups do not divide a width of {width}"
        );
        let shared_width = width / heads * shared_heads;
        let linear = |name: &str, inputs, outputs| -> Result<Linear> {
            let weight = weights(&format!("{name}.weight"), [outputs, inputs])?.transpose();
            // Each backend gets its faster layout. Flex would copy a transposed weight on every
            // call, so flattening does that once.
            let is_flex = weight.device().identity().is_none();
            let weight =
                if is_flex { weight.flatten::<1>(0, 1).reshape([inputs, outputs]) } else { weight };
            Ok(Linear { weight: Param::from_tensor(weight), bias: None })
        };
        let norm = |name: &str| -> Result<RmsNorm> {
            let gamma = weights(&format!("{name}.weight"), [1, width])?.squeeze_dim(0);
            Ok(RmsNorm { gamma: Param::from_tensor(gamma), epsilon: config.rms_norm_eps })
        };
        let block = |index| {
            let name = |part| format!("model.layers.{index}.{part}");
            Ok(Block {
                attention_norm: norm(&name("input_layernorm"))?,
                query: linear(&name("self_attn.q_proj"), width, width)?,
                key: linear(&name("self_attn.k_proj"), width, shared_width)?,
                value: linear(&name("self_attn.v_proj"), width, shared_width)?,
                output: linear(&name("self_attn.o_proj"), width, width)?,
                mlp_norm: norm(&name("post_attention_layernorm"))?,
                gate: linear(&name("mlp.gate_proj"), width, inner)?,
                up: linear(&name("mlp.up_proj"), width, inner)?,
                down: linear(&name("mlp.down_proj"), inner, width)?,
            })
        };
        let table = weights("model.embed_tokens.weight", [vocabulary, width])?;
        let head = (!config.tie_word_embeddings).then(|| linear("lm_head", width, vocabulary));
        Ok(Self {
            rotations: Tensor::from_data(rotations(config), (&table.device(), table.dtype())),
            embedding: Embedding { weight: Param::from_tensor(table) },
            layers: (0..config.num_hidden_layers).map(block).collect::<Result<_>>()?,
            norm: norm("model.norm")?,
            head: head.transpose()?,
        })
    }

    /// The last hidden states, `[1, tokens, width]`. After its first call a cache takes one token
    /// at a time.
    pub fn forward(&self, tokens: Tensor<2, Int>, cache: &mut Cache, calls: Calls) -> Tensor<3> {
        let ([_, count], [_, _, head_size]) = (tokens.dims(), self.rotations.dims());
        let rotation = [0, 1].map(|part| {
            let rows =
                self.rotations.clone().slice(s![cache.position..cache.position + count, part]);
            rows.reshape([1, count, 1, head_size])
        });
        cache.position += count;
        cache.layers.resize(self.layers.len(), None);
        let mut hidden = match calls {
            Calls::Stock => self.embedding.forward(tokens),
            Calls::Explicit => self.embedding.qforward(tokens),
        };
        for (block, past) in self.layers.iter().zip(&mut cache.layers) {
            hidden = block.attend(hidden.clone(), &rotation, past, calls) + hidden;
            hidden = block.feed_forward(hidden.clone(), calls) + hidden;
        }
        self.norm.forward(hidden)
    }

    pub fn logits(&self, hidden: Tensor<3>, calls: Calls) -> Tensor<3> {
        match (&self.head, calls) {
            (Some(head), _) => calls.linear(head, hidden),
            (None, Calls::Stock) => linear(hidden, self.embedding.weight.val().transpose(), None),
            (None, Calls::Explicit) => self.embedding.qlogits(hidden),
        }
    }
}

fn rotations(config: &LlamaConfig) -> TensorData {
    let half = config.hidden_size / config.num_attention_heads / 2;
    let frequencies: Vec<_> =
        (0..half).map(|i| config.rope_theta.powf(-(i as f64) / half as f64)).collect();
    let parts: [fn(f64) -> f64; 4] = [f64::cos, f64::cos, |angle| -angle.sin(), f64::sin];
    let mut table = Vec::new();
    for position in 0..config.max_position_embeddings {
        for part in parts {
            table.extend(
                frequencies.iter().map(|frequency| part(position as f64 * frequency) as f32),
            );
        }
    }
    TensorData::new(table, [config.max_position_embeddings, 2, 2 * half])
}

impl Block {
    fn attend(
        &self,
        input: Tensor<3>,
        [cos, sin]: &[Tensor<4>; 2],
        past: &mut Option<[Tensor<4>; 2]>,
        calls: Calls,
    ) -> Tensor<3> {
        let ([_, count, width], size) = (input.dims(), cos.dims()[3]);
        let input = self.attention_norm.forward(input);
        let [query, key, value] = [&self.query, &self.key, &self.value].map(|layer| {
            let projected = calls.linear(layer, input.clone());
            let heads = projected.dims()[2] / size;
            projected.reshape([1, count, heads, size])
        });
        let rotate = |heads: Tensor<4>| {
            let halves = heads.clone().chunk(2, 3).into_iter().rev().collect();
            heads * cos.clone() + Tensor::cat(halves, 3) * sin.clone()
        };
        let [query, mut key, mut value] =
            [rotate(query), rotate(key), value].map(|heads| heads.swap_dims(1, 2));
        if let Some([keys, values]) = past.take() {
            (key, value) = (Tensor::cat(vec![keys, key], 2), Tensor::cat(vec![values, value], 2));
        }
        *past = Some([key.clone(), value.clone()]);

        let (heads, shared) = (width / size, key.dims()[1]);
        let options = AttentionModuleOptions { is_causal: count > 1, ..Default::default() };
        let mixed = if count == 1 {
            // One token needs no mask, so the heads that share their keys can pass as positions.
            let query = query.reshape([1, shared, heads / shared, size]);
            attention(query, key, value, None, None, options)
        } else {
            let [key, value] = [key, value].map(|states| {
                let copies = states.unsqueeze_dim::<5>(2).repeat_dim(2, heads / shared);
                copies.reshape([1, heads, count, size])
            });
            attention(query, key, value, None, None, options).swap_dims(1, 2)
        };
        calls.linear(&self.output, mixed.reshape([1, count, width]))
    }

    fn feed_forward(&self, input: Tensor<3>, calls: Calls) -> Tensor<3> {
        let input = self.mlp_norm.forward(input);
        let (gate, up) = (calls.linear(&self.gate, input.clone()), calls.linear(&self.up, input));
        calls.linear(&self.down, silu(gate) * up)
    }
}
