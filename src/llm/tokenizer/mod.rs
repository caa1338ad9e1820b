//! Text to tokens and back, by the `tokenizers` library.

mod gguf;
mod special;
mod template;

use std::{fmt, path::Path};

pub(super) use self::special::SpecialTokens;
pub use self::template::Message;
use super::{Pretrained, pretrained::blame};
use crate::{Error, Result, files};

/// Chat models end a turn with these, and their settings often name only the end of a text.
pub(super) const USUAL_ENDS: [&str; 7] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
];

/// A model's own tokenizer and chat template.
///
/// ```no_run
/// use burn_cubequant::llm::{Message, Pretrained};
///
/// let tokenizer = Pretrained::open("model.gguf")?.tokenizer()?;
/// assert_eq!(tokenizer.decode(&tokenizer.encode("Hello there")?)?, "Hello there");
/// let prompt = tokenizer.chat(&[Message::user("Why is the sky blue?")])?;
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Clone)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    special: SpecialTokens,
    bos: Option<u32>,
}

/// Reads a text file as editors save it: in UTF-8 or UTF-16, with LF or CRLF.
///
/// # Errors
///
/// [`Error::File`].
pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    Ok(files::read_text(path).map_err(|error| error.of_file(path))?.replace("\r\n", "\n"))
}

fn failed(error: tokenizers::Error) -> Error {
    Error::syntax("tokenizer", error)
}

impl Pretrained {
    /// Reads its tokenizer and chat template.
    ///
    /// # Errors
    ///
    /// [`Error::File`] if it has no tokenizer, or one that is damaged or not implemented.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let file = &self.described;
        let parsed = self.parse_side_file("tokenizer.json", |text| text.parse().map_err(failed))?;
        let (inner, special) = match parsed {
            Some(inner) => (inner, self.special_tokens()?),
            None if file.metadata(gguf::MODEL).is_some() => {
                gguf::read(file).map_err(|error| blame(file, error))?
            }
            None => {
                let expected = "a tokenizer.json, or GGUF's `tokenizer.ggml` keys";
                return Err(blame(file, Error::malformed("the tokenizer", expected, "neither")));
            }
        };
        Tokenizer::new(inner, special).map_err(|error| blame(file, error))
    }
}

impl Tokenizer {
    fn new(mut inner: tokenizers::Tokenizer, mut special: SpecialTokens) -> Result<Self> {
        inner.with_padding(None).with_truncation(None).map_err(failed)?;
        let named = special.bos.as_ref().and_then(|token| inner.token_to_id(token));
        let bos = match special.adds_bos {
            Some(adds_bos) => named.filter(|_| adds_bos),
            None => {
                let [plain, wrapped] = [false, true].map(|wraps| inner.encode_fast("a", wraps));
                let [plain, wrapped] = [plain.map_err(failed)?, wrapped.map_err(failed)?];
                wrapped.get_ids().first().copied().filter(|id| Some(id) != plain.get_ids().first())
            }
        };
        let ends = USUAL_ENDS.into_iter().chain(special.eos.as_deref());
        special.ends.extend(Vec::from_iter(ends.filter_map(|token| inner.token_to_id(token))));
        Ok(Self { inner, special, bos })
    }

    /// The tokens of a text, with no BOS token added. A special token's name becomes that token.
    ///
    /// # Errors
    ///
    /// [`Error::Syntax`] if the tokenizer fails.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(failed)?.get_ids().to_vec())
    }

    /// The text of these tokens, without the special ones.
    ///
    /// # Errors
    ///
    /// [`Error::Syntax`] if the tokenizer fails.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(failed)
    }

    /// Decodes a token at a time. It gives nothing while a character is incomplete.
    pub(super) fn stream(&self) -> impl FnMut(u32) -> Result<Option<String>> {
        /// After this many tokens, bytes that make no character are given up on.
        const PATIENCE: usize = 8;
        // Tokens are decoded after the last ones, which decide whether a first space is kept. The
        // library's own stream fails on bytes that are not UTF-8, which a model can always draw.
        let (mut before, mut pending) = (Vec::new(), Vec::new());
        move |token| {
            pending.push(token);
            let both = self.decode(&[&before[..], &pending].concat())?;
            let piece = match both.strip_prefix(&self.decode(&before)?) {
                Some(piece) => piece.to_owned(),
                None => self.decode(&pending)?,
            };
            let is_broken = both.ends_with(char::REPLACEMENT_CHARACTER);
            if piece.is_empty() || is_broken && pending.len() < PATIENCE {
                return Ok(None);
            }
            let done = std::mem::take(&mut pending);
            if !is_broken {
                before = done;
            }
            Ok(Some(piece))
        }
    }

    /// The token that the model expects at the start of a text, if any.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// Whether this token ends a text or a turn.
    pub fn is_end(&self, token: u32) -> bool {
        self.special.ends.contains(&token)
    }

    /// The tokens of a conversation in the model's chat template, up to the start of its reply.
    ///
    /// # Errors
    ///
    /// [`Error::Malformed`] if the model has no template, and [`Error::Syntax`] if that fails or
    /// refuses the messages.
    pub fn chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        self.encode(&template::render(&self.special, messages)?)
    }

    /// Whether the model has a chat template. A base model may not.
    pub fn has_template(&self) -> bool {
        self.special.template.is_some()
    }

    /// Cuts a text into whole windows of `size` tokens, as `llama-perplexity` does. The BOS token
    /// takes the first place of each, and a special token's name is plain text.
    ///
    /// # Errors
    ///
    /// [`Error::Setting`] for a size of 0, and [`Error::Syntax`] if the tokenizer fails.
    pub fn windows(&self, text: &str, size: usize) -> Result<Vec<Vec<u32>>> {
        if size == 0 {
            return Err(Error::setting("a window", "at least one token", "0".into()));
        }
        let mut plain = self.inner.clone();
        plain.set_encode_special_tokens(true);
        let encoding = plain.encode_fast(text, false).map_err(failed)?;
        let tokens = [self.bos.as_slice(), encoding.get_ids()].concat();
        let window = |tokens: &[u32]| [&[self.bos.unwrap_or(tokens[0])], &tokens[1..]].concat();
        Ok(tokens.chunks_exact(size).map(window).collect())
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("bos", &self.bos).finish_non_exhaustive()
    }
}
