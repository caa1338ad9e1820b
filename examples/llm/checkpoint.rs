//! A Hugging Face checkpoint, from a folder or from the hub.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use burn::prelude::*;
use tokenizers::Tokenizer;

use crate::{
    hub::find,
    llama::{Llama, LlamaConfig},
    weights::Weights,
};

pub struct Checkpoint {
    config: LlamaConfig,
    pub tokenizer: Tokenizer,
    weights: PathBuf,
}

/// Reads a text file as editors save it: with or without a byte-order mark, LF or CRLF.
pub fn read_text(path: &Path) -> Result<String> {
    let text =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

impl Checkpoint {
    pub fn open(model: &str) -> Result<Self> {
        let config: serde_json::Value =
            serde_json::from_str(&read_text(&find(model, "config.json")?)?)
                .context("config.json is not JSON")?;
        ensure!(
            config["model_type"] == "llama",
            "expected a llama model, got {}",
            config["model_type"]
        );
        for option in ["rope_scaling", "attention_bias", "mlp_bias"] {
            let is_off = config[option].is_null() || config[option] == false;
            ensure!(is_off, "this example has no `{option}`, which config.json sets");
        }
        let tokenizer = read_text(&find(model, "tokenizer.json")?)?.parse();
        Ok(Self {
            config: serde_json::from_value(config).context("config.json is incomplete")?,
            tokenizer: tokenizer.map_err(|error| anyhow!("tokenizer.json: {error}"))?,
            weights: find(model, "model.safetensors")?,
        })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode_fast(text, false).map_err(|error| anyhow!(error))?;
        Ok(encoding.get_ids().to_vec())
    }

    pub fn encode_question(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(&format!("<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"))
    }

    /// Builds the model in `f32`, for texts of up to `context` tokens.
    pub fn load(&self, context: usize, device: &Device) -> Result<Llama> {
        let longest = self.config.max_position_embeddings;
        ensure!(context <= longest, "the model takes {longest} tokens, and {context} are needed");
        let config = LlamaConfig { max_position_embeddings: context, ..self.config.clone() };
        let weights = Weights::open(&self.weights, device)?;
        Llama::new(&config, &|name, shape| weights.get(name, shape))
    }
}
