//! A random Hugging Face model of one block, in a folder.

use burn::prelude::*;
use burn_cubequant::{Checkpoint, Stored, cubequant::testing, llm::Pretrained};
use serde_json::{Value, json};

use crate::files::Scratch;

pub const WIDTH: usize = 64;
pub const VOCABULARY: usize = 272;
pub const BLOCK: &str = "model.layers.0";

/// A byte-level tokenizer of SmolLM2's kind.
pub fn tokenizer() -> Value {
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true });
    json!({
        "added_tokens": [added(3, "<|end|>", true)],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{ "type": "Digits", "individual_digits": true }, bytes],
        },
        "model": { "type": "BPE", "vocab": { "a": 0, "b": 1, "ab": 2, "<|end|>": 3 }, "merges": [["a", "b"]] },
    })
}

pub fn added(id: usize, content: &str, special: bool) -> Value {
    json!({
        "id": id, "content": content, "special": special,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}

/// Writes a `llama` or a `qwen3_moe` to `source`. It has 8 heads of 8 values, 2 of them for keys, and 2 experts if any.
pub fn write(scratch: &Scratch, model_type: &str, tokenizer: &Value) -> Pretrained {
    let mut config = json!({
        "model_type": model_type, "vocab_size": VOCABULARY, "hidden_size": WIDTH,
        "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 8,
        "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 32,
        "tie_word_embeddings": true, "eos_token_id": 3,
    });
    let mut shapes = vec![("self_attn.o_proj.weight".to_owned(), vec![WIDTH, WIDTH])];
    let mut add = |name: &str, shape: &[usize]| shapes.push((name.into(), shape.into()));
    for (layer, rows) in [("q", WIDTH), ("k", 16), ("v", 16)] {
        add(&format!("self_attn.{layer}_proj.weight"), &[rows, WIDTH]);
    }
    let mut mlps = vec!["mlp"];
    match model_type {
        "llama" => {
            config["attention_bias"] = true.into();
            for (layer, rows) in [("q", WIDTH), ("k", 16), ("v", 16), ("o", WIDTH)] {
                add(&format!("self_attn.{layer}_proj.bias"), &[rows]);
            }
        }
        _ => {
            let sizes =
                [("num_experts", 2), ("num_experts_per_tok", 1), ("moe_intermediate_size", 96)];
            sizes.into_iter().for_each(|(key, size)| config[key] = size.into());
            config["norm_topk_prob"] = true.into();
            add("mlp.gate.weight", &[2, WIDTH]);
            add("self_attn.q_norm.weight", &[8]);
            add("self_attn.k_norm.weight", &[8]);
            mlps = vec!["mlp.experts.0", "mlp.experts.1"];
        }
    }
    add("input_layernorm.weight", &[WIDTH]);
    add("post_attention_layernorm.weight", &[WIDTH]);
    for mlp in mlps {
        for (layer, shape) in [("gate", [96, WIDTH]), ("up", [96, WIDTH]), ("down", [WIDTH, 96])] {
            add(&format!("{mlp}.{layer}_proj.weight"), &shape);
        }
    }
    let ends = [("model.embed_tokens", vec![VOCABULARY, WIDTH]), ("model.norm", vec![WIDTH])];
    let in_block = shapes.into_iter().map(|(name, shape)| (format!("{BLOCK}.{name}"), shape));
    let all = in_block.chain(ends.map(|(name, shape)| (format!("{name}.weight"), shape)));
    let mut weights = Checkpoint::new();
    for ((name, shape), seed) in all.zip(0..) {
        let values = testing::random(seed, shape.iter().product());
        weights.insert(&name, Stored::Plain(TensorData::new(values, shape))).unwrap();
    }
    scratch.write("source/config.json", config.to_string());
    scratch.write("source/tokenizer.json", tokenizer.to_string());
    weights.save(scratch.path("source/model.safetensors")).unwrap();
    Pretrained::open(scratch.path("source")).unwrap()
}
