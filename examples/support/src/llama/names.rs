//! What files call the model's parameters.

use burn_cubequant::NameMap;

/// Ours, Hugging Face's and llama.cpp's.
const NAMES: [[&str; 3]; 14] = [
    ["gamma", "weight", "weight"],
    ["embedding", "model.embed_tokens", "token_embd"],
    ["layers", "model.layers", "blk"],
    ["attention_norm", "input_layernorm", "attn_norm"],
    ["query", "self_attn.q_proj", "attn_q"],
    ["key", "self_attn.k_proj", "attn_k"],
    ["value", "self_attn.v_proj", "attn_v"],
    ["output", "self_attn.o_proj", "attn_output"],
    ["mlp_norm", "post_attention_layernorm", "ffn_norm"],
    ["gate", "mlp.gate_proj", "ffn_gate"],
    ["up", "mlp.up_proj", "ffn_up"],
    ["down", "mlp.down_proj", "ffn_down"],
    ["norm", "model.norm", "output_norm"],
    ["head", "lm_head", "output"],
];

fn column(index: usize) -> NameMap {
    NAMES.iter().fold(NameMap::new(), |names, row| names.rename(row[0], row[index]))
}

pub fn hugging_face() -> NameMap {
    column(1)
}

pub fn gguf() -> NameMap {
    column(2)
}
