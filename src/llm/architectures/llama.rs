//! Llama 1 to 3, and the many models that have its `model_type`.

use super::Architecture;

pub static LLAMA: Architecture = Architecture {
    name: "llama",
    gguf_name: "llama",
    defaults: r#"{
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048
    }"#,
    options: &["attention_bias", "mlp_bias"],
    gguf_permutes_rotary: true,
    gguf_has_rope_factors: true,
    ..Architecture::PLAIN
};
