//! Qwen3: Llama with a norm on each head of the queries and the keys.

use super::{Architecture, qwen2};

pub static QWEN3: Architecture = Architecture {
    name: "qwen3",
    gguf_name: "qwen3",
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
        "head_dim": 128, "max_position_embeddings": 32768,
        "sliding_window": 4096, "max_window_layers": 28
    }"#,
    options: &["attention_bias"],
    slides: qwen2::slides,
    has_head_norms: true,
    ..Architecture::PLAIN
};
