//! A model in the form that generates text: fused layers, and attention over a packed KV cache.

use burn::{
    nn::{Embedding, Linear, RmsNorm},
    prelude::*,
};

use super::{
    block::{Block, Mlp},
    config::Config,
    experts::Experts,
    model::{Model, capped_logits, scaled_embedding},
};
use crate::{
    Attention, FusedLinear, KvCacheConfig, KvStep, PackedEmbedding, PackedLinear, Result, Rotary,
};

/// A [`Model`] in fused layers, which attends through a [`KvCache`](crate::KvCache).
///
/// A [`Generator`](super::Generator) holds one with its cache, and has an example.
#[derive(Module, Debug)]
pub struct Decoder {
    embedding: Embedding,
    layers: Vec<FusedBlock>,
    head: FusedLinear,
    rotaries: Vec<Rotary>,
    #[module(skip)]
    config: Config,
    context: usize,
}

#[derive(Module, Debug)]
struct FusedBlock {
    query_key_value: FusedLinear,
    head_norms: Option<HeadNorms>,
    output: Residual,
    dense: Option<(FusedLinear, Residual)>,
    sparse: Option<(RmsNorm, Linear, Experts)>,
}

/// The last layer of a branch, with the norm that follows it in some architectures.
#[derive(Module, Debug)]
struct Residual {
    layer: FusedLinear,
    norm: Option<RmsNorm>,
}

impl Residual {
    fn new(layer: &Linear, norm: Option<&RmsNorm>) -> Result<Self> {
        Ok(Self { layer: FusedLinear::new(&[layer])?, norm: norm.cloned() })
    }

    fn add(&self, input: Tensor<3>, hidden: Tensor<3>) -> Tensor<3> {
        match &self.norm {
            Some(norm) => norm.forward(self.layer.forward(input)) + hidden,
            None => self.layer.forward_add(input, hidden),
        }
    }
}

/// The norms of the query and key heads, in one pass over all heads that leaves the values alone.
#[derive(Module, Debug)]
struct HeadNorms {
    /// `[1, heads, head size]`.
    gains: Tensor<3>,
    /// `[1, heads, 1]`, and true for the value heads.
    is_value: Tensor<3, Bool>,
    epsilon: f64,
}

impl HeadNorms {
    fn new(query: &RmsNorm, key: &RmsNorm, config: &Config) -> Self {
        let (heads, key_heads) = (config.heads, config.key_heads);
        let gains = [(query.gamma.val(), heads), (key.gamma.val(), key_heads)];
        let gains = gains.into_iter().chain([(key.gamma.val().ones_like(), key_heads)]);
        let gains = gains.map(|(gain, count)| gain.unsqueeze::<3>().repeat_dim(1, count));
        let gains = Tensor::cat(gains.collect(), 1).without_autodiff();
        let all = heads + 2 * key_heads;
        let is_value = (0..all).map(|head| head >= heads + key_heads);
        let is_value = TensorData::new(is_value.collect(), [1, all, 1]);
        Self {
            is_value: Tensor::from_data(is_value, &gains.device()),
            gains,
            epsilon: query.epsilon,
        }
    }

    fn forward(&self, projected: Tensor<3>) -> Tensor<3> {
        let (shape @ [batch, tokens, _], [_, heads, size]) = (projected.dims(), self.gains.dims());
        let values = projected.reshape([batch * tokens, heads, size]);
        let lengths = (values.clone().square().mean_dim(2) + self.epsilon).sqrt();
        let is_value = self.is_value.clone().expand(lengths.dims());
        (values / lengths.mask_fill(is_value, 1.0) * self.gains.clone()).reshape(shape)
    }
}

impl FusedBlock {
    fn new(block: Block, config: &Config) -> Result<Self> {
        let Block { attention_norm, query, key, value, output, mlp_norm, .. } = &block;
        let (mut dense, mut sparse) = (None, None);
        match block.mlp() {
            Mlp::Dense { gate, up, down } => {
                let gate_up = FusedLinear::gated(gate, up, config.activation)?;
                let down = Residual::new(down, block.post_mlp_norm.as_ref())?;
                dense = Some((gate_up.with_rms_norm(mlp_norm)?, down));
            }
            Mlp::Sparse { router, experts } => {
                sparse = Some((mlp_norm.clone(), router.clone(), experts.clone()));
            }
        }
        let head_norms = block.query_norm.as_ref().zip(block.key_norm.as_ref());
        Ok(Self {
            query_key_value: FusedLinear::new(&[query, key, value])?
                .with_rms_norm(attention_norm)?,
            head_norms: head_norms.map(|(query, key)| HeadNorms::new(query, key, config)),
            output: Residual::new(output, block.post_attention_norm.as_ref())?,
            dense,
            sparse,
        })
    }

    fn feed_forward(&self, mut hidden: Tensor<3>) -> Tensor<3> {
        if let Some((gate_up, down)) = &self.dense {
            hidden = down.add(gate_up.forward(hidden.clone()), hidden);
        }
        if let Some((norm, router, experts)) = &self.sparse {
            let input = norm.forward(hidden.clone());
            hidden = experts.forward(input.clone(), router.qforward(input)) + hidden;
        }
        hidden
    }
}

impl Decoder {
    /// Fuses a model. Each block's own weights are freed as it is fused.
    ///
    /// # Errors
    ///
    /// Those of [`FusedLinear::new`], and of [`Rotary::from_frequencies`] for a head size that the
    /// cache does not take.
    pub fn new(model: Model) -> Result<Self> {
        let (config, context) = (model.config().clone(), model.context());
        let Model { embedding, layers, norm, head, .. } = model;
        let head = match &head {
            Some(head) => FusedLinear::new(&[head])?,
            None => FusedLinear::tied(&embedding),
        };
        let rotaries = config.ropes().map(|rope| {
            let frequencies = rope.frequencies(config.head_size, context);
            Rotary::from_frequencies(&frequencies, config.pairs, context, &norm.gamma.device())
        });
        let fused = layers.into_iter().map(|block| FusedBlock::new(block, &config));
        Ok(Self {
            rotaries: rotaries.collect::<Result<_>>()?,
            layers: fused.collect::<Result<_>>()?,
            head: head.with_rms_norm(&norm)?,
            embedding,
            config,
            context,
        })
    }

    /// Its sizes.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The cache for one text of the model's context.
    pub fn cache(&self) -> KvCacheConfig {
        let Config { key_heads, head_size, .. } = self.config;
        KvCacheConfig::new(self.layers.len(), key_heads, head_size, self.context)
    }

    /// The last block's output for the step's tokens, `[sequences, tokens, width]`.
    ///
    /// # Errors
    ///
    /// Those of [`KvStep::attend`].
    pub fn hidden(&self, tokens: Tensor<2, Int>, step: &KvStep) -> Result<Tensor<3>> {
        let config = &self.config;
        let mut hidden = scaled_embedding(config, self.embedding.qforward(tokens));
        for (index, block) in self.layers.iter().enumerate() {
            let attention = Attention::new()
                .with_rotary(&self.rotaries[config.rope_index(index)])
                .with_scale(config.score_scale_of(index) as f32);
            let attention =
                config.window(index).into_iter().fold(attention, Attention::with_window);
            let projected = block.query_key_value.forward(hidden.clone());
            let projected =
                block.head_norms.iter().fold(projected, |all, norms| norms.forward(all));
            let mixed = step.attend(index, projected, &attention)?;
            hidden = block.feed_forward(block.output.add(mixed, hidden));
        }
        Ok(hidden)
    }

    /// The next token's logits for each state of [`hidden`](Self::hidden).
    pub fn logits(&self, hidden: Tensor<3>) -> Tensor<3> {
        capped_logits(&self.config, self.head.forward(hidden))
    }
}
