//! A Hugging Face model, from a folder or from the hub.

use std::{fs, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use burn::{prelude::*, tensor::DType};
use burn_cubequant::Checkpoint;
use example_support::llama::{Llama, LlamaConfig, names};
use tokenizers::Tokenizer;

pub struct Pretrained {
    config: LlamaConfig,
    pub tokenizer: Tokenizer,
    pub weights: Checkpoint,
}

/// Reads a text file as editors save it: with or without a byte-order mark, LF or CRLF.
pub fn read_text(path: &Path) -> Result<String> {
    let text =
        fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

impl Pretrained {
    pub fn open(model: &str) -> Result<Self> {
        let folder = cubequant_hub::find(model.as_ref(), &["config.json", "tokenizer.json"])?;
        let config: serde_json::Value =
            serde_json::from_str(&read_text(&folder.join("config.json"))?)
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
        let tokenizer = read_text(&folder.join("tokenizer.json"))?.parse();
        Ok(Self {
            config: serde_json::from_value(config).context("config.json is incomplete")?,
            tokenizer: tokenizer.map_err(|error| anyhow!("tokenizer.json: {error}"))?,
            weights: Checkpoint::open(folder)?,
        })
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode_fast(text, false).map_err(|error| anyhow!(error))?;
        Ok(encoding.get_ids().to_vec())
    }

    pub fn encode_question(&self, text: &str) -> Result<Vec<u32>> {
        self.encode(&format!("<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"))
    }

    /// Builds the model from its own weights or from others, for texts of up to `context` tokens.
    pub fn load(&self, weights: &Checkpoint, context: usize, device: &Device) -> Result<Llama> {
        let longest = self.config.max_position_embeddings;
        ensure!(context <= longest, "the model takes {longest} tokens, and {context} are needed");
        let is_gguf = weights.info("token_embd.weight").is_ok();
        let config = LlamaConfig {
            max_position_embeddings: context,
            tie_word_embeddings: self.config.tie_word_embeddings
                && weights.info("output.weight").is_err(),
            has_adjacent_pairs: is_gguf,
            ..self.config.clone()
        };
        let names = if is_gguf { names::gguf() } else { names::hugging_face() };
        // Some files also hold a copy of a tied head, or rotary frequencies.
        let loaded = weights.load(Llama::new(&config, device, DType::F32)?, &names.allow_unused());
        Ok(loaded.map_err(burn_cubequant::Error::from)?)
    }
}
