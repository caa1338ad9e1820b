//! The model in the form that generates text: fused layers, and attention over a packed KV cache.

use burn::{nn::Embedding, prelude::*};
use burn_cubequant::{
    Activation, Attention, FusedLinear, KvCacheConfig, KvStep, Result, Rotary, RotaryPairs,
    prelude::*,
};

use super::model::{Block, Llama};

#[derive(Module, Debug)]
pub struct Decoder {
    embedding: Embedding,
    layers: Vec<FusedBlock>,
    head: FusedLinear,
    rotary: Rotary,
    #[module(skip)]
    cache: KvCacheConfig,
}

#[derive(Module, Debug)]
struct FusedBlock {
    query_key_value: FusedLinear,
    output: FusedLinear,
    gate_up: FusedLinear,
    down: FusedLinear,
}

impl FusedBlock {
    fn new(block: Block) -> Result<Self> {
        let Block { attention_norm, query, key, value, output, mlp_norm, gate, up, down } = &block;
        Ok(Self {
            query_key_value: FusedLinear::new(&[query, key, value])?
                .with_rms_norm(attention_norm)?,
            output: FusedLinear::new(&[output])?,
            gate_up: FusedLinear::gated(gate, up, Activation::Silu)?.with_rms_norm(mlp_norm)?,
            down: FusedLinear::new(&[down])?,
        })
    }
}

impl Decoder {
    /// Each block's own weights are freed as it is fused.
    pub fn new(model: Llama) -> Result<Self> {
        let Llama { embedding, layers, norm, head, config, .. } = model;
        let (size, context) = (config.head_size(), config.max_position_embeddings);
        let pairs =
            if config.has_adjacent_pairs { RotaryPairs::Adjacent } else { RotaryPairs::Halves };
        let head = match &head {
            Some(head) => FusedLinear::new(&[head])?,
            None => FusedLinear::tied(&embedding),
        };
        Ok(Self {
            cache: KvCacheConfig::new(layers.len(), config.num_key_value_heads, size, context),
            rotary: Rotary::new(size, config.rope_theta, pairs, context, &norm.gamma.device())?,
            layers: layers.into_iter().map(FusedBlock::new).collect::<Result<_>>()?,
            head: head.with_rms_norm(&norm)?,
            embedding,
        })
    }

    /// For one text of the model's context.
    pub fn cache(&self) -> KvCacheConfig {
        self.cache.clone()
    }

    /// The last block's output, `[1, tokens, width]`.
    pub fn hidden(&self, tokens: Tensor<2, Int>, step: &KvStep) -> Result<Tensor<3>> {
        let attention = Attention::new().with_rotary(&self.rotary);
        let mut hidden = self.embedding.qforward(tokens);
        for (index, block) in self.layers.iter().enumerate() {
            let mixed =
                step.attend(index, block.query_key_value.forward(hidden.clone()), &attention)?;
            hidden = block.output.forward_add(mixed, hidden);
            hidden = block.down.forward_add(block.gate_up.forward(hidden.clone()), hidden);
        }
        Ok(hidden)
    }

    pub fn logits(&self, hidden: Tensor<3>) -> Tensor<3> {
        self.head.forward(hidden)
    }

    /// The likeliest token to follow these, as `[1, 1]`.
    pub fn next_token(&self, (tokens, step): (Tensor<2, Int>, KvStep)) -> Result<Tensor<2, Int>> {
        let is_one = tokens.dims()[1] == 1;
        let hidden = self.hidden(tokens, &step)?;
        let last = if is_one { hidden } else { hidden.slice(s![.., -1]) };
        Ok(self.logits(last).argmax(2).squeeze_dim(2))
    }
}
