//! A model in stock layers, as it is loaded, calibrated and saved.

use std::ops::Range;

use burn::{
    nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, RmsNorm, RmsNormConfig},
    prelude::*,
    tensor::{DType, module::linear},
};

use super::{
    block::{Block, Calls},
    config::Config,
    rotations::Rotations,
};
use crate::{Error, Fold, PackedEmbedding, Result};

/// What a [`Rotary`](crate::Rotary) takes.
const MAX_CONTEXT: usize = 1 << 22;

/// A language model in Burn's stock layers, which runs whole texts and has gradients.
///
/// Quantize it as any other module. To generate text, turn it into a [`Decoder`](super::Decoder).
///
/// ```
/// use burn::{prelude::*, tensor::DType};
/// use burn_cubequant::llm::{Calls, Config, Model};
///
/// let config = Config::from_json(r#"{
///     "model_type": "llama", "vocab_size": 100, "hidden_size": 64, "intermediate_size": 128,
///     "num_hidden_layers": 2, "num_attention_heads": 2
/// }"#)?;
/// let device = Device::flex();
/// let model = Model::new(&config, 16, &device, DType::F32)?;
/// let hidden = model.forward(Tensor::from_data([[5, 17, 42]], &device), Calls::Explicit);
/// assert_eq!(model.logits(hidden, Calls::Explicit).dims(), [1, 3, 100]);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Module, Debug)]
pub struct Model {
    /// A row for each token.
    pub embedding: Embedding,
    /// Its blocks.
    pub layers: Vec<Block>,
    /// The norm after the last block.
    pub norm: RmsNorm,
    /// `None` where the embedding serves as the head.
    pub head: Option<Linear>,
    #[module(skip)]
    config: Config,
    context: usize,
}

/// Some blocks of a model, with no weight made yet.
pub(super) fn blocks(
    config: &Config,
    indices: Range<usize>,
    context: usize,
    device: &Device,
    dtype: DType,
) -> Result<Vec<Block>> {
    let longest = config.max_context.min(MAX_CONTEXT);
    if !(1..=longest).contains(&context) {
        let expected = format!("1 to {longest} tokens, which the model takes");
        return Err(Error::malformed("the context", expected, context.to_string()));
    }
    let tables = config.ropes().map(|rope| Rotations::new(rope, config, context, device, dtype));
    let tables = Vec::from_iter(tables);
    let block = |index| Block::new(config, index, tables[config.rope_index(index)].clone(), device);
    Ok(indices.map(block).collect())
}

/// What the first block gets for these rows of the embedding.
pub(super) fn scaled_embedding(config: &Config, rows: Tensor<3>) -> Tensor<3> {
    if config.architecture.scales_embedding { rows * config.embedding_scale() } else { rows }
}

pub(super) fn capped_logits(config: &Config, logits: Tensor<3>) -> Tensor<3> {
    config.logit_cap.into_iter().fold(logits, |logits, cap| (logits / cap).tanh() * cap)
}

impl Model {
    /// A model for texts of up to `context` tokens, whose activations are of `dtype`. Its weights
    /// are random, and none is made until it is loaded or read.
    ///
    /// # Errors
    ///
    /// [`Error::Malformed`] for a context of 0, or one past [`Config::max_context`].
    pub fn new(config: &Config, context: usize, device: &Device, dtype: DType) -> Result<Self> {
        let (width, vocabulary) = (config.width, config.vocabulary);
        let head = || LinearConfig::new(width, vocabulary).with_bias(false).init(device);
        Ok(Self {
            layers: blocks(config, 0..config.blocks, context, device, dtype)?,
            embedding: EmbeddingConfig::new(vocabulary, width).init(device),
            norm: RmsNormConfig::new(width).with_epsilon(config.epsilon).init(device),
            head: (!config.is_tied).then(head),
            config: config.clone(),
            context,
        })
    }

    /// Its sizes.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The most tokens that it was made for.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The first block's input for `[batch, tokens]`.
    pub fn embed(&self, tokens: Tensor<2, Int>, calls: Calls) -> Tensor<3> {
        let rows = match calls {
            Calls::Stock => self.embedding.forward(tokens),
            Calls::Explicit => self.embedding.qforward(tokens),
        };
        scaled_embedding(&self.config, rows)
    }

    /// The hidden states of whole texts after the last norm, `[batch, tokens, width]`.
    ///
    /// # Panics
    ///
    /// For more tokens than its context.
    pub fn forward(&self, tokens: Tensor<2, Int>, calls: Calls) -> Tensor<3> {
        let hidden = self.embed(tokens, calls);
        let hidden = self.layers.iter().fold(hidden, |hidden, block| block.forward(hidden, calls));
        self.norm.forward(hidden)
    }

    /// The next token's logits for each hidden state of [`forward`](Self::forward).
    pub fn logits(&self, hidden: Tensor<3>, calls: Calls) -> Tensor<3> {
        let logits = match (&self.head, calls) {
            (Some(head), _) => calls.linear(head, hidden),
            (None, Calls::Stock) => linear(hidden, self.embedding.weight.val().transpose(), None),
            (None, Calls::Explicit) => self.embedding.qlogits(hidden),
        };
        capped_logits(&self.config, logits)
    }

    /// The [folds](Block::folds) of all its blocks, for a recipe.
    pub fn folds(&self) -> Vec<Fold> {
        let mut each = Vec::from_iter(self.layers.iter().map(Block::folds));
        if each.windows(2).all(|pair| pair[0] == pair[1]) {
            return each.pop().unwrap_or_default();
        }
        let within = |index: usize, Fold { into, layers }| {
            let path = |name: &String| format!("layers.{index}.{name}");
            Fold { into: path(&into), layers: layers.iter().map(path).collect() }
        };
        let blocks = each.into_iter().enumerate();
        blocks.flat_map(|(at, folds)| folds.into_iter().map(move |fold| within(at, fold))).collect()
    }

    pub(super) fn norms(&mut self) -> impl Iterator<Item = &mut RmsNorm> {
        self.layers.iter_mut().flat_map(Block::norms).chain([&mut self.norm])
    }
}
