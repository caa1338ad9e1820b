//! Tokenizers in GGUF. The kinds of token are 1 for normal, 2 unknown, 3 control, 4 user-defined,
//! 5 unused and 6 a byte.

use burn_cubequant::{Checkpoint, Result, llm::Export};
use serde_json::{Value, json};

use super::tiny_model::{self, VOCABULARY, added};
use crate::files::{Scratch, assert_says};

const QWEN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The `tokenizer.` keys, without that prefix and `ggml.`.
fn keys(tokenizer: &Value, files: &[(&str, Value)]) -> Result<Value> {
    let scratch = Scratch::new();
    for (name, content) in files {
        scratch.write(&format!("source/{name}"), content.to_string());
    }
    let model = tiny_model::write(&scratch, "llama", tokenizer);
    Export::new(&model, scratch.path("m.gguf"))?.save(model.weights(), |_| {})?;
    let file = Checkpoint::open(scratch.path("m.gguf"))?;
    let keys = file.all_metadata().filter_map(|(key, value)| {
        Some((key.strip_prefix("tokenizer.")?.trim_start_matches("ggml.").to_owned(), json!(value)))
    });
    Ok(Value::Object(keys.collect()))
}

fn start(list: &Value, count: usize) -> Value {
    assert_eq!(list.as_array().unwrap().len(), VOCABULARY);
    list.as_array().unwrap()[..count].into()
}

fn splitting_by(pattern: &str, ignores_merges: bool) -> Value {
    let mut tokenizer = tiny_model::tokenizer();
    let parts = &mut tokenizer["pre_tokenizer"]["pretokenizers"];
    parts[0] = json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    parts[1]["use_regex"] = false.into();
    tokenizer["model"]["ignore_merges"] = ignores_merges.into();
    tokenizer
}

fn sentence_piece() -> Value {
    let pieces = ["<unk>", "<s>", "a", "</s>", "▁", "▁a", "▁▁"].map(String::from).into_iter();
    let pieces = pieces.chain((0..256).map(|byte| format!("<0x{byte:02X}>")));
    let bos = |name: &str| json!({ name: { "id": if name == "Sequence" { "A" } else { "<s>" }, "type_id": 0 } });
    json!({
        "added_tokens": [
            added(0, "<unk>", true), added(1, "<s>", true), added(3, "</s>", true), added(6, "▁▁", false),
        ],
        "normalizer": { "type": "Replace", "pattern": { "String": " " }, "content": "▁" },
        "post_processor": {
            "type": "TemplateProcessing", "single": [bos("SpecialToken"), bos("Sequence")], "pair": [],
            "special_tokens": { "<s>": { "id": "<s>", "ids": [1], "tokens": ["<s>"] } },
        },
        "model": {
            "type": "BPE", "unk_token": "<unk>", "byte_fallback": true, "merges": ["▁ ▁", "▁ a"],
            "vocab": Value::from_iter(pieces.zip(0..)),
        },
    })
}

#[test]
fn a_byte_level_vocabulary_has_a_token_for_each_row() {
    let mut tokenizer = tiny_model::tokenizer();
    let more = [added(4, "<think>", false), added(5, "<|fim|>", false)];
    tokenizer["added_tokens"].as_array_mut().unwrap().extend(more);
    let config = json!({ "eos_token": "<|end|>", "chat_template": "{{ messages }}" });
    let ends = json!({ "eos_token_id": [5, 3] });
    let keys =
        keys(&tokenizer, &[("tokenizer_config.json", config), ("generation_config.json", ends)])
            .unwrap();
    let tokens = json!(["a", "b", "ab", "<|end|>", "<think>", "<|fim|>", "[PAD6]"]);
    assert_eq!(start(&keys["tokens"], 7), tokens);
    assert_eq!(start(&keys["token_type"], 7), json!([1, 1, 1, 3, 4, 3, 5]));
    let names = [
        "model",
        "pre",
        "merges",
        "add_bos_token",
        "eos_token_id",
        "eot_token_id",
        "chat_template",
    ];
    let expected = json!(["gpt2", "smollm", ["a b"], false, 3, 5, "{{ messages }}"]);
    assert_eq!(json!(names.map(|name| &keys[name])), expected);
}

#[test]
fn the_pre_tokenizer_is_named_by_its_patterns() {
    let llama = QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|");
    for (pattern, ignores_merges, name) in
        [(QWEN, false, "qwen2"), (&llama, true, "llama-bpe"), (&llama, false, "dbrx")]
    {
        assert_eq!(keys(&splitting_by(pattern, ignores_merges), &[]).unwrap()["pre"], name);
    }
}

#[test]
fn sentence_pieces_are_scored_in_the_order_of_their_merges() {
    let mut tokenizer = sentence_piece();
    let found = keys(&tokenizer, &[]).unwrap();
    assert_eq!(start(&found["token_type"], 8), json!([2, 3, 1, 3, 1, 1, 1, 6]));
    let score = |id: usize| found["scores"][id].as_f64().unwrap();
    assert!(score(6) > score(5) && score(5) > score(2));
    let names = ["model", "add_space_prefix", "add_bos_token", "bos_token_id", "unknown_token_id"];
    assert_eq!(json!(names.map(|name| &found[name])), json!(["llama", false, true, 1, 0]));

    tokenizer["normalizer"] = Value::Null;
    tokenizer["pre_tokenizer"] = json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false });
    assert_eq!(keys(&tokenizer, &[]).unwrap()["add_space_prefix"], true);
}

#[test]
fn a_tokenizer_that_llama_cpp_would_get_wrong_is_refused() {
    let (mut lowercase, mut beyond, mut no_bytes) =
        (tiny_model::tokenizer(), tiny_model::tokenizer(), sentence_piece());
    lowercase["normalizer"] = json!({ "type": "Lowercase" });
    beyond["model"]["vocab"]["c"] = 999.into();
    no_bytes["model"]["vocab"].as_object_mut().unwrap().remove("<0xFF>");
    let unigram = json!({ "model": { "type": "Unigram", "vocab": [["a", 0.0]] } });
    for (tokenizer, says) in [
        (splitting_by("[a-z]+", false), "[a-z]+"),
        (lowercase, "Lowercase"),
        (beyond, "999"),
        (no_bytes, "<0xFF>"),
        (unigram, "BPE"),
    ] {
        assert_says(keys(&tokenizer, &[]).unwrap_err(), &["the tokenizer", says]);
    }
}
