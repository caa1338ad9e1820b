//! The `tokenizer.json` that tokenizes as llama.cpp does with a GGUF file's keys.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::{SpecialTokens, failed};
use crate::{
    Checkpoint, Error, Metadata, Result,
    llm::{fields::Fields, pre_tokenizers::PreTokenizer},
};

pub const MODEL: &str = "tokenizer.ggml.model";
const PRE: &str = "tokenizer.ggml.pre";
const TOKENS: &str = "tokenizer.ggml.tokens";
const TYPES: &str = "tokenizer.ggml.token_type";
const SCORES: &str = "tokenizer.ggml.scores";

/// Values of llama.cpp's `llama_token_type`.
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;

/// SentencePiece's sign for a space.
const SPACE: &str = "\u{2581}";

pub fn read(file: &Checkpoint) -> Result<(tokenizers::Tokenizer, SpecialTokens)> {
    let own = file.all_metadata().filter(|(key, _)| key.starts_with("tokenizer."));
    let entry = |(key, value): (&str, &Metadata)| (key.to_owned(), json!(value));
    let keys = &Fields(own.map(entry).collect());
    let kind: String = keys.require(MODEL)?;
    if !["gpt2", "llama"].contains(&&*kind) {
        return Err(Error::malformed(MODEL, "gpt2 or llama", format!("`{kind}`")));
    }
    let tokens: Vec<String> = keys.require(TOKENS)?;
    let token = |name: &str| -> Result<Option<String>> {
        let id = keys.get::<usize>(&format!("tokenizer.ggml.{name}_token_id"))?;
        Ok(id.and_then(|id| tokens.get(id).cloned()))
    };
    // Of tokens with one text, the first is kept.
    let ids: HashMap<_, _> =
        tokens.iter().enumerate().rev().map(|(id, text)| (&**text, id)).collect();
    let (mut description, adds_bos) = if kind == "gpt2" {
        byte_level(keys)?
    } else {
        (sentence_piece(keys, &tokens, &ids)?, true)
    };
    description["model"]["type"] = "BPE".into();
    description["model"]["vocab"] = json!(ids);
    let types: Vec<i32> = keys.get(TYPES)?.unwrap_or_default();
    if let Some((text, _)) = tokens.iter().zip(&types).find(|(_, kind)| **kind == UNKNOWN) {
        description["model"]["unk_token"] = json!(text);
    }
    let added = tokens
        .iter()
        .zip(types)
        .filter(|(_, kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
    description["added_tokens"] = Value::from_iter(added.map(|(text, kind)| {
        json!({
            "id": ids[&**text], "content": text, "special": kind != USER_DEFINED,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    }));
    let mut ends = Vec::new();
    for name in ["eos", "eot", "eom"] {
        ends.extend(keys.get::<u32>(&format!("tokenizer.ggml.{name}_token_id"))?);
    }
    let usual = |id: usize| tokens.get(id).filter(|_| kind == "llama").cloned();
    let special = SpecialTokens {
        bos: token("bos")?.or_else(|| usual(1)),
        eos: token("eos")?.or_else(|| usual(2)),
        adds_bos: keys.get("tokenizer.ggml.add_bos_token")?.or(Some(adds_bos)),
        ends,
        template: keys.get("tokenizer.chat_template")?,
    };
    Ok((description.to_string().parse().map_err(failed)?, special))
}

/// GPT-2's kind of tokenizer, and whether it starts a text with BOS unless the file says.
fn byte_level(keys: &Fields) -> Result<(Value, bool)> {
    let name = keys.get::<String>(PRE)?.unwrap_or("default".into());
    let Some(pre) = PreTokenizer::named(&name) else {
        return Err(Error::malformed(PRE, "one that is implemented", format!("`{name}`")));
    };
    let bytes = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
    });
    let split = |pattern| json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false });
    let steps = Vec::from_iter(pre.patterns.iter().map(split).chain([bytes.clone()]));
    let merges: Vec<String> = keys.require("tokenizer.ggml.merges")?;
    let composes = keys.is_on("tokenizer.ggml.normalizer.nfc")?;
    let description = json!({
        "normalizer": composes.then(|| json!({ "type": "NFC" })),
        "pre_tokenizer": { "type": "Sequence", "pretokenizers": steps },
        "model": { "merges": merges, "ignore_merges": pre.ignores_merges },
        "decoder": bytes,
    });
    Ok((description, pre.adds_bos))
}

/// SentencePiece merges first the pair whose token has the highest score. So each way to cut a
/// token into two others is a merge, in the order of the scores.
fn sentence_piece(keys: &Fields, tokens: &[String], ids: &HashMap<&str, usize>) -> Result<Value> {
    let scores: Vec<f32> = keys.get(SCORES)?.unwrap_or_else(|| vec![0.0; tokens.len()]);
    if scores.len() != tokens.len() {
        let expected = format!("one for each of {} tokens", tokens.len());
        return Err(Error::malformed(SCORES, expected, scores.len().to_string()));
    }
    let mut ranked = Vec::from_iter(tokens.iter().zip(scores));
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let cuts = ranked.iter().flat_map(|(text, _)| {
        text.char_indices().skip(1).map(|(at, _)| [&text[..at], &text[at..]])
    });
    let merges =
        Vec::from_iter(cuts.filter(|parts| parts.iter().all(|part| ids.contains_key(part))));
    let replace =
        |old, new| json!({ "type": "Replace", "pattern": { "String": old }, "content": new });
    let mut normalizers = vec![replace(" ", SPACE)];
    let mut decoders =
        vec![replace(SPACE, " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
    if keys.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true) {
        normalizers.push(json!({ "type": "Prepend", "prepend": SPACE }));
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    Ok(json!({
        "normalizer": { "type": "Sequence", "normalizers": normalizers },
        "model": { "merges": merges, "byte_fallback": true },
        "decoder": { "type": "Sequence", "decoders": decoders },
    }))
}
