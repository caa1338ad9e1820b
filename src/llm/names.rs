//! What files call a model's parameters.

use super::config::Config;
use crate::NameMap;

/// A block's layers: ours, Hugging Face's and llama.cpp's.
const IN_A_BLOCK: [[&str; 3]; 17] = [
    ["attention_norm", "input_layernorm", "attn_norm"],
    ["query", "self_attn.q_proj", "attn_q"],
    ["key", "self_attn.k_proj", "attn_k"],
    ["value", "self_attn.v_proj", "attn_v"],
    ["output", "self_attn.o_proj", "attn_output"],
    ["query_norm", "self_attn.q_norm", "attn_q_norm"],
    ["key_norm", "self_attn.k_norm", "attn_k_norm"],
    ["post_attention_norm", "post_attention_layernorm", "post_attention_norm"],
    ["mlp_norm", "post_attention_layernorm", "ffn_norm"],
    ["gate", "mlp.gate_proj", "ffn_gate"],
    ["up", "mlp.up_proj", "ffn_up"],
    ["down", "mlp.down_proj", "ffn_down"],
    ["router", "mlp.gate", "ffn_gate_inp"],
    ["experts.gate", "mlp.experts.gate_proj.weight", "ffn_gate_exps.weight"],
    ["experts.up", "mlp.experts.up_proj.weight", "ffn_up_exps.weight"],
    ["experts.down", "mlp.experts.down_proj.weight", "ffn_down_exps.weight"],
    ["post_mlp_norm", "post_feedforward_layernorm", "post_ffw_norm"],
];

const AT_THE_TOP: [[&str; 3]; 5] = [
    ["gamma", "weight", "weight"],
    ["embedding", "model.embed_tokens", "token_embd"],
    ["layers", "model.layers", "blk"],
    ["norm", "model.norm", "output_norm"],
    ["head", "lm_head", "output"],
];

/// Whose names a file has. Each is its column of the tables.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Naming {
    HuggingFace = 1,
    Gguf = 2,
}

impl Naming {
    /// `start`, and then the renames from a model's paths to this naming.
    pub fn after(self, start: NameMap, config: &Config) -> NameMap {
        let column = self as usize;
        let rows = config.architecture.names.iter().chain(&IN_A_BLOCK);
        let names = rows.fold(start, |names, row| {
            names.rename(&format!("layers.*.{}", row[0]), &format!("layers.*.{}", row[column]))
        });
        AT_THE_TOP.iter().fold(names, |names, row| names.rename(row[0], row[column]))
    }
}

impl Config {
    /// From the paths of a model to llama.cpp's names. It is public for the benchmarks.
    #[doc(hidden)]
    pub fn gguf_names(&self) -> NameMap {
        Naming::Gguf.after(NameMap::new(), self)
    }
}

/// The path of each parameter of a model, in order.
pub(super) fn paths(config: &Config) -> Vec<String> {
    let mut paths = vec!["embedding.weight".to_owned()];
    let (architecture, biases) = (config.architecture, config.biases);
    for block in 0..config.blocks {
        let is_sparse = config.experts_of(block).is_some();
        for [layer, ..] in IN_A_BLOCK {
            let linear = |has_bias| &[".weight", ".bias"][..1 + usize::from(has_bias)];
            let (is_there, fields) = match layer {
                "query" | "key" | "value" => (true, linear(biases.inputs)),
                "output" => (true, linear(biases.output)),
                "gate" | "up" | "down" => (!is_sparse, linear(biases.mlp)),
                "router" => (is_sparse, linear(false)),
                "attention_norm" | "mlp_norm" => (true, &[".gamma"][..]),
                "query_norm" | "key_norm" => (architecture.has_head_norms, &[".gamma"][..]),
                "post_attention_norm" | "post_mlp_norm" => {
                    (architecture.has_post_norms, &[".gamma"][..])
                }
                _ => (is_sparse, &[""][..]),
            };
            let fields = fields.iter().filter(|_| is_there);
            paths.extend(fields.map(|field| format!("layers.{block}.{layer}{field}")));
        }
    }
    paths.push("norm.gamma".into());
    paths.extend((!config.is_tied).then(|| "head.weight".into()));
    paths
}
