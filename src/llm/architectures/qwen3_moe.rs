//! Qwen3 with a mixture of experts in the place of each MLP.

use super::Architecture;

pub static QWEN3_MOE: Architecture = Architecture {
    name: "qwen3_moe",
    gguf_name: "qwen3moe",
    defaults: r#"{
        "vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
        "num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 4,
        "max_position_embeddings": 32768, "sliding_window": 4096,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768
    }"#,
    options: &["attention_bias", "num_experts"],
    slides: |fields, _| fields.is_on("use_sliding_window"),
    has_head_norms: true,
    gguf_implies: |fields| {
        fields.set("norm_topk_prob", true);
        Ok(())
    },
    ..Architecture::PLAIN
};
