//! The keys of a GGUF file that say how a text starts and ends, and how a chat is laid out.

use serde_json::Value;

use super::text_splitting::parts;
use crate::{
    Error, Result,
    files::Keys,
    llm::{Pretrained, tokenizer::USUAL_ENDS},
};

/// `tokens` are the vocabulary's texts, and `post_processor` is that of `tokenizer.json`.
pub(super) fn add_special_keys(
    source: &Pretrained,
    tokens: &[&str],
    post_processor: &Value,
    keys: &mut Keys,
    notes: &mut Vec<String>,
) -> Result<()> {
    let (special, config) = (source.special_tokens()?, source.side_fields("config.json")?);
    let settings = source.side_fields("tokenizer_config.json")?;
    let id = |text: &str| tokens.iter().position(|token| *token == text);
    let in_config =
        |key| Some(config.0.get(key)?.as_u64()? as usize).filter(|&id| id < tokens.len());
    let in_settings = |key| {
        let token = settings.0.get(key)?;
        id(token.as_str().or(token["content"].as_str())?)
    };
    let first = parts(post_processor)
        .into_iter()
        .find_map(|part| id(part["single"][0]["SpecialToken"]["id"].as_str()?));
    let adds_bos = special.adds_bos.unwrap_or(first.is_some());
    let bos = first.or(special.bos.as_deref().and_then(id)).or(in_config("bos_token_id"));

    let mut ends = Vec::from_iter(special.ends.iter().map(|&id| id as usize));
    ends.retain(|&id| id < tokens.len());
    // Without one, llama.cpp would stop at whichever token has the id that it assumes.
    let Some(eos) = special.eos.as_deref().and_then(id).or(ends.first().copied()) else {
        let expected =
            "an `eos_token` in tokenizer_config.json, or an `eos_token_id` in config.json";
        return Err(Error::malformed("the tokenizer", expected, "neither"));
    };
    // llama.cpp knows the usual ones by their texts, and has two keys for others.
    ends.retain(|&id| id != eos && !USUAL_ENDS.contains(&tokens[id]));
    ends.sort_unstable();
    ends.dedup();
    notes.extend(ends.iter().skip(2).map(|&id| {
        format!(
            "GGUF has no key left for the end token `{}`, so llama.cpp may not stop there",
            tokens[id]
        )
    }));

    for (name, id) in [
        ("bos", bos),
        ("eos", Some(eos)),
        ("eot", ends.first().copied()),
        ("eom", ends.get(1).copied()),
        ("unknown", in_settings("unk_token")),
        ("padding", in_settings("pad_token").or(in_config("pad_token_id"))),
    ] {
        id.into_iter()
            .for_each(|id| keys.set(&format!("tokenizer.ggml.{name}_token_id"), id as u32));
    }
    keys.set("tokenizer.ggml.add_bos_token", adds_bos && bos.is_some());
    keys.set("tokenizer.ggml.add_eos_token", settings.is_on("add_eos_token")?);
    keys.set("tokenizer.ggml.clean_spaces", settings.is_on("clean_up_tokenization_spaces")?);
    special.template.into_iter().for_each(|template| keys.set("tokenizer.chat_template", template));
    Ok(())
}
