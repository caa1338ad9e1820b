//! What a `tokenizer.json` does to a text before it merges, in the few forms that llama.cpp has.

use serde_json::Value;

use crate::{
    Error, Result,
    llm::pre_tokenizers::{DIGIT, GPT2, PRE_TOKENIZERS, PreTokenizer},
};

/// What SentencePiece writes for a space.
pub(super) const SPACE: &str = "\u{2581}";

pub(super) enum Splitting {
    /// Words by patterns, and then bytes as characters.
    ByteLevel { pre: &'static PreTokenizer, composes: bool },
    /// Characters, with [`SPACE`] for each space.
    SentencePiece { adds_space: bool, splits_words: bool },
}

impl Splitting {
    pub fn new(normalizer: &Value, pre_tokenizer: &Value, ignores_merges: bool) -> Result<Self> {
        let (normalizers, splitters) = (parts(normalizer), parts(pre_tokenizer));
        match splitters.iter().any(|part| part["type"] == "ByteLevel") {
            true => byte_level(&normalizers, &splitters, ignores_merges),
            false => sentence_piece(&[normalizers, splitters].concat()),
        }
    }
}

/// The parts of a normalizer, a pre-tokenizer or a post-processor, with sequences flattened.
pub(super) fn parts(stage: &Value) -> Vec<&Value> {
    let lists = ["normalizers", "pretokenizers", "processors"];
    match lists.iter().find_map(|key| stage[key].as_array()) {
        Some(list) => list.iter().flat_map(parts).collect(),
        None => Vec::from_iter(Some(stage).filter(|stage| !stage.is_null())),
    }
}

fn byte_level(
    normalizers: &[&Value],
    splitters: &[&Value],
    ignores_merges: bool,
) -> Result<Splitting> {
    if let Some(other) = normalizers.iter().find(|part| part["type"] != "NFC") {
        return Err(unknown(other));
    }
    let mut patterns = Vec::new();
    for &part in splitters {
        // Removing all but a pattern's matches is isolating them, as each known one matches every text.
        let keeps_matches = match part["invert"] == true {
            true => part["behavior"] == "Removed" && splitters.len() == 2,
            false => part["behavior"] == "Isolated",
        };
        match (part["type"].as_str(), part["pattern"]["Regex"].as_str()) {
            (Some("ByteLevel"), _) if part["add_prefix_space"] != true => {
                patterns.extend((part["use_regex"] != false).then(|| GPT2.to_owned()));
            }
            (Some("Digits"), _) if part["individual_digits"] == true => patterns.push(DIGIT.into()),
            (Some("Split"), Some(pattern)) if keeps_matches => {
                patterns.push(pattern.replace('\r', r"\r").replace('\n', r"\n"));
            }
            _ => return Err(unknown(part)),
        }
    }
    let known = PRE_TOKENIZERS.iter().filter(|known| known.patterns == patterns);
    let pre = known.min_by_key(|known| known.ignores_merges != ignores_merges);
    let pre = pre.ok_or_else(|| unknown(&patterns.into()))?;
    Ok(Splitting::ByteLevel { pre, composes: !normalizers.is_empty() })
}

fn sentence_piece(parts: &[&Value]) -> Result<Splitting> {
    let (mut has_spaces, mut adds_space, mut splits_words) = (true, false, false);
    for &part in parts {
        let is_of_spaces = part["pattern"]["String"] == " ";
        match part["type"].as_str() {
            Some("Prepend") if part["prepend"] == SPACE => adds_space = true,
            Some("Replace") if is_of_spaces && part["content"] == SPACE => has_spaces = false,
            // Gemma's has this, though no space is left to split at.
            Some("Split") if is_of_spaces && !has_spaces => {}
            Some("Metaspace") if part["replacement"] == SPACE => {
                has_spaces = false;
                adds_space |=
                    part["prepend_scheme"] != "never" && part["add_prefix_space"] != false;
                splits_words = part["split"] != false;
            }
            _ => return Err(unknown(part)),
        }
    }
    match has_spaces {
        true => Err(unknown(&"one that is neither byte-level nor SentencePiece's".into())),
        false => Ok(Splitting::SentencePiece { adds_space, splits_words }),
    }
}

fn unknown(part: &Value) -> Error {
    let actual = String::from_iter(part.to_string().chars().take(300));
    Error::malformed("the tokenizer", "a normalizer and a pre-tokenizer that llama.cpp has", actual)
}
