//! What sets each architecture apart, as data. A further one is a file here and an entry in `ALL`.

mod gemma3;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod qwen3_moe;

use std::fmt;

use super::fields::Fields;
use crate::{Error, Result};

static ALL: [&Architecture; 6] = [
    &llama::LLAMA,
    &mistral::MISTRAL,
    &qwen2::QWEN2,
    &qwen3::QWEN3,
    &qwen3_moe::QWEN3_MOE,
    &gemma3::GEMMA3,
];

/// A family of decoder-only models, such as Llama.
pub struct Architecture {
    /// The `model_type` of its `config.json`.
    pub name: &'static str,
    /// The `general.architecture` of its GGUF files.
    pub gguf_name: &'static str,
    /// The `model_type` of a model that has this one as its `text_config`.
    pub(crate) multimodal_name: Option<&'static str>,
    /// What transformers assumes where `config.json` is silent, as JSON.
    pub(crate) defaults: &'static str,
    /// The options that it reads, of those that not every architecture has.
    pub(crate) options: &'static [&'static str],
    /// Whether this block attends through a sliding window.
    pub(crate) slides: fn(&Fields, usize) -> Result<bool>,
    /// Whether its queries, keys and values have a bias, whatever `config.json` says.
    pub(crate) has_input_biases: bool,
    /// Whether each head of the queries and the keys is normalized.
    pub(crate) has_head_norms: bool,
    /// Whether the outputs of attention and of the MLP are normalized.
    pub(crate) has_post_norms: bool,
    /// Whether the embedding is multiplied by the root of the width.
    pub(crate) scales_embedding: bool,
    /// A norm's gain is this plus what Hugging Face stores. GGUF stores the sum.
    pub(crate) norm_offset: f32,
    /// A block's layers that it names its own way: ours, Hugging Face's and llama.cpp's.
    pub(crate) names: &'static [[&'static str; 3]],
    /// Whether GGUF reorders each query and key head, so that a rotary pair's rows are neighbours.
    pub(crate) gguf_permutes_rotary: bool,
    /// Whether llama.cpp reads a divisor for each rotary frequency.
    pub(crate) gguf_has_rope_factors: bool,
    /// Sets the fields that llama.cpp has built in, and so does not store.
    pub(crate) gguf_implies: fn(&mut Fields) -> Result<()>,
}

impl Architecture {
    /// What an architecture is unless it says otherwise.
    const PLAIN: Self = Self {
        name: "",
        gguf_name: "",
        multimodal_name: None,
        defaults: "{}",
        options: &[],
        slides: |_, _| Ok(false),
        has_input_biases: false,
        has_head_norms: false,
        has_post_norms: false,
        scales_embedding: false,
        norm_offset: 0.0,
        names: &[],
        gguf_permutes_rotary: false,
        gguf_has_rope_factors: false,
        gguf_implies: |_| Ok(()),
    };

    pub(crate) fn of_model_type(name: &str) -> Result<&'static Self> {
        let has_name = |known: &&Self| known.name == name || known.multimodal_name == Some(name);
        ALL.into_iter().find(has_name).ok_or_else(|| unknown("model_type", name, |all| all.name))
    }

    pub(crate) fn of_gguf_name(name: &str) -> Result<&'static Self> {
        let found = ALL.into_iter().find(|known| known.gguf_name == name);
        found.ok_or_else(|| unknown("general.architecture", name, |all| all.gguf_name))
    }
}

fn unknown(key: &str, name: &str, name_of: fn(&Architecture) -> &'static str) -> Error {
    let mut names = Vec::from(ALL.map(name_of));
    names.dedup();
    Error::malformed(key, format!("one of {}", names.join(", ")), format!("`{name}`"))
}

impl PartialEq for Architecture {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Debug for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
