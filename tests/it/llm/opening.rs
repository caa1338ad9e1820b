//! What is read from a model's settings, and what is refused by name.

use burn_cubequant::{Metadata, Stored, llm::Config};
use serde_json::json;

use super::*;

fn with_fields(name: &str, fields: Value) -> Value {
    let mut config = json_file(&format!("{name}/config.json"));
    config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    config
}

#[test]
fn what_is_not_implemented_or_not_possible_is_refused_by_name() {
    let long = json!({ "rope_type": "longrope", "short_factor": [1], "long_factor": [1] });
    for (fields, words) in [
        (json!({ "model_type": "phi3" }), "qwen3_moe, gemma3_text, got `phi3`"),
        (json!({ "model_type": null }), "model_type"),
        (json!({ "hidden_act": "relu2" }), "`relu2`"),
        (json!({ "rope_scaling": { "type": "mrope" } }), "`mrope`"),
        (
            json!({ "rope_scaling": { "type": "linear", "factor": 0 } }),
            "factor: expected a positive",
        ),
        (json!({ "rope_scaling": long }), "short_factor: expected 4 positive numbers"),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        (json!({ "attn_logit_softcapping": 50.0 }), "attn_logit_softcapping"),
        (json!({ "use_bidirectional_attention": true }), "use_bidirectional_attention"),
        (json!({ "num_key_value_heads": 3 }), "a divisor of the 4 query heads"),
        (json!({ "num_attention_heads": 0 }), "num_attention_heads"),
        (json!({ "num_hidden_layers": 1u64 << 40 }), "num_hidden_layers"),
        (json!({ "hidden_size": "wide" }), "`hidden_size`"),
        (json!({ "num_hidden_layers": 3 }), "model.layers.2.input_layernorm.weight"),
        (json!({ "num_hidden_layers": 1 }), "also `model.layers.1."),
        (json!({ "tie_word_embeddings": false }), "lm_head.weight"),
    ] {
        let folder = edited("llama", "config.json", with_fields("llama", fields));
        assert_says(Pretrained::open(folder.path()), words);
    }
    assert_says(Pretrained::open(fixture("llama/model.safetensors")), "no config.json");
    assert_says(open("llama").load(129, &Device::flex()), "1 to 128 tokens");
    assert_says(open("mistral").tokenizer(), "a tokenizer.json");
}

#[test]
fn a_gguf_file_that_is_not_implemented_is_refused_by_name() {
    let changes: [(&str, Metadata, &str); 6] = [
        ("general.architecture", "mamba".into(), "`mamba`"),
        ("llama.expert_count", 8u32.into(), "expert_count"),
        ("llama.rope.dimension_count", 4u32.into(), "rope.dimension_count"),
        ("llama.attention.head_count", vec![4u32, 2].into(), "attention.head_count"),
        ("tokenizer.ggml.model", "rwkv".into(), "`rwkv`"),
        ("tokenizer.ggml.scores", vec![0f32].into(), "one for each of 320 tokens"),
    ];
    for (key, value, words) in changes {
        let mut file = Checkpoint::open(fixture("llama/model.gguf")).unwrap();
        file.set_metadata(key, value);
        assert_says(Pretrained::new(file).and_then(|model| model.tokenizer()), words);
    }
}

#[test]
fn gguf_metadata_is_that_of_the_llama_cpp_converter() {
    for name in ["llama", "qwen3_moe"] {
        let theirs = Checkpoint::open(fixture(name).join("model.gguf")).unwrap();
        let ours = open(name).config().gguf_metadata().unwrap();
        let shared =
            ours.iter().filter_map(|(key, value)| Some((key, value, theirs.metadata(key)?)));
        assert!(
            shared.inspect(|(key, ours, theirs)| assert_eq!(ours, theirs, "{key}")).count() > 9
        );
    }
    let metadata = |name, fields| {
        Config::from_json(&with_fields(name, fields).to_string()).unwrap().gguf_metadata()
    };
    let context = ("llama.context_length".to_owned(), Metadata::from(5u32));
    assert!(metadata("mistral", json!({})).unwrap().contains(&context), "its window is 5");
    assert_says(metadata("llama", json!({ "hidden_act": "gelu" })), "hidden_act");
    assert_says(metadata("qwen3", json!({ "attention_bias": true })), "attention_bias");
    assert_says(metadata("qwen3_moe", json!({ "norm_topk_prob": false })), "norm_topk_prob");
    assert_says(metadata("gemma3_text", json!({ "query_pre_attn_scalar": 9 })), "query_pre_attn");
    let llama3 = json_file("llama/variants.json")["llama3"]["rope_scaling"].clone();
    assert_says(metadata("qwen3", json!({ "rope_scaling": llama3 })), "rope_scaling");
}

#[test]
fn the_text_model_of_a_multimodal_gemma_opens() {
    let config =
        json!({ "model_type": "gemma3", "text_config": json_file("gemma3_text/config.json") });
    let source = open("gemma3_text");
    for root in ["language_model.model.", "model.language_model."] {
        let mut file = Checkpoint::new();
        for tensor in source.weights().tensors() {
            let values = source.weights().read(&tensor.name).unwrap();
            file.insert(&tensor.name.replacen("model.", root, 1), values).unwrap();
        }
        file.insert("model.vision_tower.norm.weight", Stored::Plain([1f32].into())).unwrap();
        file.set_metadata("config.json", config.to_string());
        let model = Pretrained::new(file).unwrap().load(TOKENS, &Device::flex()).unwrap();
        assert_within(
            2e-4,
            &whole_logits(&model, Calls::Stock),
            &expected("gemma3_text", "logits"),
            root,
        );
    }
}

#[test]
fn a_tied_model_drops_a_stored_copy_of_its_embedding_and_uses_any_other_head() {
    for sign in [1.0, -1.0] {
        let mut file = Checkpoint::open(fixture("qwen3")).unwrap();
        let table = file.decoder("model.embed_tokens.weight").unwrap();
        let head = table.read(0..table.elements()).unwrap().iter().map(|x| sign * x).collect();
        let head = TensorData::new::<f32, _>(head, [320, table.elements() / 320]);
        file.insert("lm_head.weight", Stored::Plain(head)).unwrap();
        let opened = Pretrained::new(file).unwrap();
        assert_eq!(opened.weights().info("lm_head.weight").is_ok(), sign < 0.0);
        let logits = whole_logits(&opened.load(TOKENS, &Device::flex()).unwrap(), Calls::Stock);
        let expected = Vec::from_iter(expected("qwen3", "logits").iter().map(|x| sign * x));
        assert_within(2e-4, &logits, &expected, &format!("a head of {sign} times the table"));
    }
}
