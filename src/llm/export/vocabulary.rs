//! A Hugging Face tokenizer as the `tokenizer.*` keys of a GGUF file.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::Value;

use super::{
    special_tokens::add_special_keys,
    text_splitting::{SPACE, Splitting},
};
use crate::{Error, Result, files::Keys, llm::Pretrained};

const FILE: &str = "tokenizer.json";
/// The score of a token that no merge makes, which is below every merge's.
const UNMERGED: f32 = -1e9;

#[derive(Deserialize)]
struct TokenizerFile {
    #[serde(default)]
    added_tokens: Vec<Added>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    model: Bpe,
}

#[derive(Deserialize)]
struct Added {
    id: usize,
    content: String,
    #[serde(default)]
    special: bool,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
    #[serde(default)]
    ignore_merges: bool,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Spaced(String),
    Pair([String; 2]),
}

/// llama.cpp's `llama_token_type`.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Normal = 1,
    Unknown,
    Control,
    UserDefined,
    Unused,
    Byte,
}

pub(super) fn tokenizer_keys(source: &Pretrained, notes: &mut Vec<String>) -> Result<Keys> {
    let missing = || refused(format!("a {FILE} with the model, for GGUF to hold"), "none");
    let text = source.side_file(FILE)?.ok_or_else(missing)?;
    let file: TokenizerFile = serde_json::from_str(&text)
        .map_err(|error| refused(format!("a BPE model in {FILE}"), format!("another ({error})")))?;
    let (bpe, mut keys) = (&file.model, Keys::default());
    let marks = [&bpe.continuing_subword_prefix, &bpe.end_of_word_suffix];
    if let Some(mark) = marks.into_iter().flatten().find(|mark| !mark.is_empty()) {
        return Err(refused("tokens with no mark of their place in a word", format!("`{mark}`")));
    }
    let mut tokens = file.tokens(source.config().vocabulary)?;
    match Splitting::new(&file.normalizer, &file.pre_tokenizer, bpe.ignore_merges)? {
        Splitting::ByteLevel { pre, composes } => {
            keys.set("tokenizer.ggml.model", "gpt2");
            keys.set("tokenizer.ggml.pre", pre.names[0]);
            keys.set(
                "tokenizer.ggml.merges",
                Vec::from_iter(bpe.merges.iter().map(|merge| merge.joined(" "))),
            );
            if composes {
                keys.set("tokenizer.ggml.normalizer.nfc", true);
            }
            if pre.ignores_merges != bpe.ignore_merges {
                notes.push(format!(
                    "llama.cpp's pre-tokenizer `{}` has the other `ignore_merges`, so it may cut rare words differently",
                    pre.names[0]
                ));
            }
        }
        Splitting::SentencePiece { adds_space, splits_words } => {
            keys.set("tokenizer.ggml.model", "llama");
            keys.set("tokenizer.ggml.pre", "default");
            keys.set("tokenizer.ggml.add_space_prefix", adds_space);
            keys.set("tokenizer.ggml.scores", bpe.as_sentence_piece(&mut tokens, splits_words)?);
        }
    }
    let mut seen = HashSet::new();
    if let Some((twice, _)) = tokens.iter().find(|(text, _)| !seen.insert(text)) {
        return Err(refused("each token once, as llama.cpp needs", format!("`{twice}` twice")));
    }
    let texts = Vec::from_iter(tokens.iter().map(|(text, _)| &text[..]));
    keys.set("tokenizer.ggml.tokens", texts.clone());
    keys.set(
        "tokenizer.ggml.token_type",
        Vec::from_iter(tokens.iter().map(|&(_, kind)| kind as i32)),
    );
    if let Some(id) = tokens.iter().position(|&(_, kind)| kind == Kind::Unknown) {
        keys.set("tokenizer.ggml.unknown_token_id", id as u32);
    }
    add_special_keys(source, &texts, &file.post_processor, &mut keys, notes)?;
    Ok(keys)
}

impl TokenizerFile {
    /// A token for each row of the embedding, which is often padded.
    fn tokens(&self, rows: usize) -> Result<Vec<(String, Kind)>> {
        let mut tokens = Vec::from_iter((0..rows).map(|id| (format!("[PAD{id}]"), Kind::Unused)));
        for (text, &id) in &self.model.vocab {
            let beyond = || refused(format!("ids below the model's {rows}"), id.to_string());
            *tokens.get_mut(id).ok_or_else(beyond)? = (text.clone(), Kind::Normal);
        }
        // A text model may lack the rows of its family's tokens for images.
        for added in self.added_tokens.iter().filter(|added| added.id < rows) {
            let kind = if added.is_control() { Kind::Control } else { Kind::UserDefined };
            tokens[added.id] = (added.content.clone(), kind);
        }
        Ok(tokens)
    }
}

impl Added {
    /// Models leave some of their markers not special, which llama.cpp expects to be so.
    fn is_control(&self) -> bool {
        let is_within =
            |(start, end)| self.content.starts_with(start) && self.content.ends_with(end);
        self.special
            || [("<|", "|>"), ("<\u{ff5c}", "\u{ff5c}>"), ("<unused", ">")]
                .into_iter()
                .any(is_within)
    }
}

impl Merge {
    fn joined(&self, by: &str) -> String {
        match self {
            Self::Spaced(pair) => pair.replacen(' ', by, 1),
            Self::Pair(pair) => pair.join(by),
        }
    }
}

impl Bpe {
    /// Gives the tokens SentencePiece's kinds, and returns their scores. llama.cpp merges first the
    /// pair whose token has the highest score.
    fn as_sentence_piece(
        &self,
        tokens: &mut [(String, Kind)],
        splits_words: bool,
    ) -> Result<Vec<f32>> {
        let mut scores = vec![UNMERGED; tokens.len()];
        for (rank, merge) in self.merges.iter().enumerate().rev() {
            let text = merge.joined("");
            if splits_words && text.rfind(SPACE).is_some_and(|at| at > 0) {
                return Err(refused(
                    "no merge across the words that it splits",
                    format!("`{text}`"),
                ));
            }
            self.vocab.get(&text).into_iter().for_each(|&id| scores[id] = -(rank as f32));
        }
        for ((text, kind), &score) in tokens.iter_mut().zip(&scores) {
            match *kind {
                _ if self.unk_token.as_deref().unwrap_or("<unk>") == text => *kind = Kind::Unknown,
                // llama.cpp looks for these in the text as it comes, before its spaces are replaced.
                Kind::UserDefined if text.contains(SPACE) && score == UNMERGED => {
                    *text = text.replace(SPACE, " ");
                }
                Kind::UserDefined if text.contains(SPACE) => *kind = Kind::Normal,
                _ => {}
            }
        }
        for byte in 0..=u8::MAX {
            let name = format!("<0x{byte:02X}>");
            match self.vocab.get(&name) {
                Some(&id) => tokens[id].1 = Kind::Byte,
                None if byte.is_ascii()
                    && self.vocab.contains_key(&char::from(byte).to_string()) => {}
                None => {
                    return Err(refused(
                        "a token for each byte, as llama.cpp needs",
                        format!("no `{name}`"),
                    ));
                }
            }
        }
        Ok(scores)
    }
}

fn refused(expected: impl Into<String>, actual: impl Into<String>) -> Error {
    Error::malformed("the tokenizer", expected, actual)
}
