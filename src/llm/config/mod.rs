//! A model's sizes and options, from `config.json` or from GGUF's metadata.

mod gguf;
mod json;
mod rope;

use cubequant::{Activation, RotaryPairs};

pub(super) use self::{gguf::ROPE_TENSORS, rope::Rope};
use super::{architectures::Architecture, fields::Fields};
use crate::Result;

/// The sizes and options of a language model.
#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    /// Its family.
    pub architecture: &'static Architecture,
    /// The rows of its embedding.
    pub vocabulary: usize,
    /// The values of a hidden state.
    pub width: usize,
    /// The width inside an MLP that has no experts.
    pub inner: usize,
    /// Its depth.
    pub blocks: usize,
    /// Its query heads.
    pub heads: usize,
    /// Its key heads, which are as many as its value heads.
    pub key_heads: usize,
    /// The values of each head.
    pub head_size: usize,
    /// The most tokens that it takes.
    pub max_context: usize,
    /// Whether the embedding serves as the output head.
    pub is_tied: bool,
    /// Its mixtures of experts, if it has any.
    pub experts: Option<ExpertsConfig>,
    pub(crate) epsilon: f64,
    pub(crate) activation: Activation,
    pub(crate) biases: Biases,
    /// Multiplies attention's scores.
    pub(crate) score_scale: f64,
    /// Logits are squashed to within this.
    pub(crate) logit_cap: Option<f64>,
    /// Each block's sliding window.
    pub(crate) windows: Vec<Option<usize>>,
    pub(super) rope: Rope,
    /// For the blocks that have a window, if theirs differs.
    pub(super) local_rope: Option<Rope>,
    pub(crate) pairs: RotaryPairs,
}

/// The sizes of a mixture of experts.
#[derive(Debug, Clone, PartialEq)]
pub struct ExpertsConfig {
    /// The experts of a block.
    pub count: usize,
    /// How many of them a token goes to.
    pub chosen: usize,
    /// The width inside one.
    pub inner: usize,
    /// Whether the chosen experts' shares are scaled to sum to 1.
    pub(crate) normalizes: bool,
    /// The blocks that have a plain MLP instead.
    pub(crate) dense_blocks: Vec<usize>,
}

/// Which linear layers have a bias.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Biases {
    /// The queries, keys and values.
    pub inputs: bool,
    pub output: bool,
    pub mlp: bool,
}

impl Config {
    /// Reads the text of a `config.json`, as transformers 4 or 5 saves it.
    ///
    /// ```
    /// let config = burn_cubequant::llm::Config::from_json(r#"{"model_type": "mistral"}"#)?;
    /// assert_eq!((config.heads, config.key_heads), (32, 8));
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Syntax`](crate::Error::Syntax), and [`Error::Malformed`](crate::Error::Malformed)
    /// with the name of an architecture or option that is not implemented, or of a bad size.
    pub fn from_json(text: &str) -> Result<Self> {
        json::read(Fields::parse(text)?)
    }

    /// What the embedding's rows are multiplied by.
    pub(super) fn embedding_scale(&self) -> f64 {
        if self.architecture.scales_embedding { (self.width as f64).sqrt() } else { 1.0 }
    }

    pub(super) fn window(&self, block: usize) -> Option<usize> {
        self.windows.get(block).copied().flatten()
    }

    pub(super) fn experts_of(&self, block: usize) -> Option<&ExpertsConfig> {
        self.experts.as_ref().filter(|experts| !experts.dense_blocks.contains(&block))
    }

    /// Its one or two rotary embeddings.
    pub(super) fn ropes(&self) -> impl Iterator<Item = &Rope> {
        [&self.rope].into_iter().chain(&self.local_rope)
    }

    /// Which of [`ropes`](Self::ropes) a block has.
    pub(super) fn rope_index(&self, block: usize) -> usize {
        usize::from(self.local_rope.is_some() && self.window(block).is_some())
    }

    /// A rotary embedding's factor scales both queries and keys.
    pub(super) fn score_scale_of(&self, block: usize) -> f64 {
        let rope = self.ropes().nth(self.rope_index(block)).unwrap_or(&self.rope);
        self.score_scale * rope.attention_factor.powi(2)
    }
}
