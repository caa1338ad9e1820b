//! Gemma 3's text model. Most blocks attend through a window, with a rotary embedding of their own.

use super::{Architecture, Fields};
use crate::Result;

pub static GEMMA3: Architecture = Architecture {
    name: "gemma3_text",
    gguf_name: "gemma3",
    multimodal_name: Some("gemma3"),
    defaults: r#"{
        "vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216,
        "num_hidden_layers": 26, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": true,
        "hidden_activation": "gelu_pytorch_tanh", "query_pre_attn_scalar": 256,
        "sliding_window": 4096, "sliding_window_pattern": 6,
        "rope_theta": 1000000, "rope_local_base_freq": 10000
    }"#,
    options: &[
        "attention_bias",
        "final_logit_softcapping",
        "hidden_activation",
        "query_pre_attn_scalar",
        "rope_local_base_freq",
    ],
    slides,
    has_head_norms: true,
    has_post_norms: true,
    scales_embedding: true,
    norm_offset: 1.0,
    names: &[["mlp_norm", "pre_feedforward_layernorm", "ffn_norm"]],
    gguf_implies,
    ..Architecture::PLAIN
};

fn slides(fields: &Fields, block: usize) -> Result<bool> {
    match fields.listed_as_sliding(block)? {
        Some(slides) => Ok(slides),
        None => Ok(!(block + 1).is_multiple_of(fields.size("sliding_window_pattern")?)),
    }
}

/// llama.cpp tells the 27B model, whose scores have another scale, by its number of blocks.
fn gguf_implies(fields: &mut Fields) -> Result<()> {
    let scalar = match fields.size("num_hidden_layers")? {
        62 => fields.size("hidden_size")? / fields.size("num_attention_heads")?,
        _ => fields.size("head_dim")?,
    };
    fields.set("query_pre_attn_scalar", scalar);
    Ok(())
}
