//! Mistral: Llama with a sliding window in every block. llama.cpp runs it as Llama.

use super::Architecture;

pub static MISTRAL: Architecture = Architecture {
    name: "mistral",
    gguf_name: "llama",
    defaults: r#"{
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        "max_position_embeddings": 131072, "sliding_window": 4096
    }"#,
    slides: |_, _| Ok(true),
    gguf_permutes_rotary: true,
    gguf_has_rope_factors: true,
    ..Architecture::PLAIN
};
