//! A Llama-style model of stock Burn layers, as it is loaded, calibrated and saved.

use anyhow::{Result, ensure};
use burn::{
    nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig},
    prelude::*,
    tensor::{
        DType,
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
    /// Whether the two values that rotate together are neighbours, as llama.cpp has them, and not
    /// half a head apart.
    #[serde(skip)]
    pub has_adjacent_pairs: bool,
}

impl LlamaConfig {
    /// SmolLM2-135M's shape, for texts of up to `context` tokens.
    pub fn smollm2_135m(context: usize) -> Self {
        Self {
            vocab_size: 49_152,
            hidden_size: 576,
            intermediate_size: 1536,
            num_hidden_layers: 30,
            num_attention_heads: 9,
            num_key_value_heads: 3,
            tie_word_embeddings: true,
            ..Self::llama3_8b(context)
        }
    }

    /// Llama 3 8B's.
    pub fn llama3_8b(context: usize) -> Self {
        Self {
            vocab_size: 128_256,
            hidden_size: 4096,
            intermediate_size: 14_336,
            num_hidden_layers: 32,
            num_attention_heads: 32,
            num_key_value_heads: 8,
            max_position_embeddings: context,
            rms_norm_eps: 1e-5,
            rope_theta: 5e5,
            tie_word_embeddings: false,
            has_adjacent_pairs: false,
        }
    }

    pub fn head_size(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }
}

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
    pub embedding: Embedding,
    pub layers: Vec<Block>,
    pub norm: RmsNorm,
    /// `None` where the embedding serves as the head.
    pub head: Option<Linear>,
    /// `[position, 2, head size]`: the cosines, then the sines with the sign of their partner.
    rotations: Tensor<3>,
    #[module(skip)]
    pub config: LlamaConfig,
}

#[derive(Module, Debug)]
pub struct Block {
    pub attention_norm: RmsNorm,
    pub query: Linear,
    pub key: Linear,
    pub value: Linear,
    pub output: Linear,
    pub mlp_norm: RmsNorm,
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
}

impl Llama {
    /// No weight is made until it is loaded or read.
    pub fn new(config: &LlamaConfig, device: &Device, dtype: DType) -> Result<Self> {
        let (width, inner, vocabulary) =
            (config.hidden_size, config.intermediate_size, config.vocab_size);
        let (heads, shared_heads) = (config.num_attention_heads, config.num_key_value_heads);
        ensure!(
            width > 0 && width.is_multiple_of(2 * heads) && heads.is_multiple_of(shared_heads),
            "{heads} heads in {shared_heads} groups do not divide a width of {width}"
        );
        let shared_width = width / heads * shared_heads;
        let linear =
            |inputs, outputs| LinearConfig::new(inputs, outputs).with_bias(false).init(device);
        let norm = || RmsNormConfig::new(width).with_epsilon(config.rms_norm_eps).init(device);
        let block = |_| Block {
            attention_norm: norm(),
            query: linear(width, width),
            key: linear(width, shared_width),
            value: linear(width, shared_width),
            output: linear(width, width),
            mlp_norm: norm(),
            gate: linear(width, inner),
            up: linear(width, inner),
            down: linear(inner, width),
        };
        Ok(Self {
            embedding: EmbeddingConfig::new(vocabulary, width).init(device),
            layers: (0..config.num_hidden_layers).map(block).collect(),
            norm: norm(),
            head: (!config.tie_word_embeddings).then(|| linear(width, vocabulary)),
            rotations: Tensor::from_data(rotations(config), (device, dtype)),
            config: config.clone(),
        })
    }

    /// The last hidden states of a whole text, `[1, tokens, width]`.
    pub fn forward(&self, tokens: Tensor<2, Int>, calls: Calls) -> Tensor<3> {
        let rotate = self.rotation(tokens.dims()[1]);
        let mut hidden = self.embed(tokens, calls);
        for block in &self.layers {
            hidden = block.forward(hidden, &rotate, self.config.head_size(), calls);
        }
        self.norm.forward(hidden)
    }

    pub fn embed(&self, tokens: Tensor<2, Int>, calls: Calls) -> Tensor<3> {
        match calls {
            Calls::Stock => self.embedding.forward(tokens),
            Calls::Explicit => self.embedding.qforward(tokens),
        }
    }

    /// What each block's layers are named under.
    pub fn block_names(&self) -> impl Iterator<Item = String> + use<> {
        (0..self.layers.len()).map(|index| format!("layers.{index}"))
    }

    /// One block alone, on a whole text.
    pub fn block(&self, index: usize, hidden: Tensor<3>, calls: Calls) -> Tensor<3> {
        let rotate = self.rotation(hidden.dims()[1]);
        self.layers[index].forward(hidden, &rotate, self.config.head_size(), calls)
    }

    /// Applies the rotary embedding to the heads of the first `count` tokens.
    fn rotation(&self, count: usize) -> impl Fn(Tensor<4>) -> Tensor<4> {
        let [cos, sin] = [0, 1].map(|part| {
            let rows = self.rotations.clone().slice(s![..count, part]);
            rows.reshape([1, count, 1, self.rotations.dims()[2]])
        });
        move |heads| heads.clone() * cos.clone() + self.partners(heads) * sin.clone()
    }

    /// Swaps the two values of each pair that rotates together.
    fn partners(&self, heads: Tensor<4>) -> Tensor<4> {
        let (shape @ [_, count, ..], is_adjacent) = (heads.dims(), self.config.has_adjacent_pairs);
        let pairs = if is_adjacent { heads.reshape([1, count as i32, -1, 2]) } else { heads };
        let swapped = Tensor::cat(pairs.chunk(2, 3).into_iter().rev().collect(), 3);
        if is_adjacent { swapped.reshape(shape) } else { swapped }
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
    let half = config.head_size() / 2;
    let mut table = Vec::new();
    for position in 0..config.max_position_embeddings {
        let sines_and_cosines = (0..2 * half).map(|at| {
            let (pair, side) =
                if config.has_adjacent_pairs { (at / 2, at % 2) } else { (at % half, at / half) };
            let angle = position as f64 * config.rope_theta.powf(-(pair as f64) / half as f64);
            (angle.cos() as f32, if side == 0 { -angle.sin() } else { angle.sin() } as f32)
        });
        let (cosines, sines): (Vec<_>, Vec<_>) = sines_and_cosines.unzip();
        table.extend(cosines.into_iter().chain(sines));
    }
    TensorData::new(table, [config.max_position_embeddings, 2, 2 * half])
}

impl Block {
    fn forward(
        &self,
        input: Tensor<3>,
        rotate: &impl Fn(Tensor<4>) -> Tensor<4>,
        head_size: usize,
        calls: Calls,
    ) -> Tensor<3> {
        let hidden = self.attend(input.clone(), rotate, head_size, calls) + input;
        self.feed_forward(hidden.clone(), calls) + hidden
    }

    fn attend(
        &self,
        input: Tensor<3>,
        rotate: &impl Fn(Tensor<4>) -> Tensor<4>,
        size: usize,
        calls: Calls,
    ) -> Tensor<3> {
        let [_, count, width] = input.dims();
        let input = self.attention_norm.forward(input);
        let [query, key, value] = [&self.query, &self.key, &self.value].map(|layer| {
            let projected = calls.linear(layer, input.clone());
            let heads = projected.dims()[2] / size;
            projected.reshape([1, count, heads, size])
        });
        let [query, key, value] =
            [rotate(query), rotate(key), value].map(|heads| heads.swap_dims(1, 2));
        let (heads, shared) = (width / size, key.dims()[1]);
        let [key, value] = [key, value].map(|states| {
            let copies = states.unsqueeze_dim::<5>(2).repeat_dim(2, heads / shared);
            copies.reshape([1, heads, count, size])
        });
        let options = AttentionModuleOptions { is_causal: true, ..Default::default() };
        let mixed = attention(query, key, value, None, None, options).swap_dims(1, 2);
        calls.linear(&self.output, mixed.reshape([1, count, width]))
    }

    fn feed_forward(&self, input: Tensor<3>, calls: Calls) -> Tensor<3> {
        let input = self.mlp_norm.forward(input);
        let (gate, up) = (calls.linear(&self.gate, input.clone()), calls.linear(&self.up, input));
        calls.linear(&self.down, silu(gate) * up)
    }
}
