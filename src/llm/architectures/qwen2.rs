//! Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values.

use super::{Architecture, Fields};
use crate::Result;

pub static QWEN2: Architecture = Architecture {
    name: "qwen2",
    gguf_name: "qwen2",
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28
    }"#,
    slides,
    has_input_biases: true,
    ..Architecture::PLAIN
};

pub fn slides(fields: &Fields, block: usize) -> Result<bool> {
    let is_late = block >= fields.require::<usize>("max_window_layers")?;
    Ok(fields.is_on("use_sliding_window")? && fields.listed_as_sliding(block)?.unwrap_or(is_late))
}
