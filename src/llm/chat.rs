//! A conversation with a model.

use std::ops::ControlFlow;

use super::{Generator, Message, Sampler, Tokenizer};
use crate::{Error, Result, burn_shims::readback::wait};

/// Why a reply ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The model ended it.
    Finished,
    /// It reached the most tokens that were asked for.
    Limit,
    /// The context has no more room.
    ContextFull,
    /// The caller stopped it.
    Stopped,
}

/// What a model said.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// Its text.
    pub text: String,
    /// Its tokens, without the one that ended it.
    pub tokens: Vec<u32>,
    /// Why it ended.
    pub ending: Ending,
    /// How many old messages were dropped to make room for it.
    pub forgotten: usize,
}

/// A conversation. Each turn feeds the model only the tokens that its cache lacks.
///
/// ```no_run
/// use std::ops::ControlFlow;
///
/// use burn::prelude::*;
/// use burn_cubequant::llm::*;
///
/// let model = Pretrained::open("model.gguf")?;
/// let decoder = Decoder::new(model.load(2048, &Device::flex())?)?;
/// let generator = Generator::new(decoder, &CacheSchemes::default())?;
/// let mut chat = Chat::new(generator, model.tokenizer()?, Sampler::new(model.sampling()?, 7)?);
/// chat.reply("Why is the sky blue?", 200, |text| ControlFlow::Continue(print!("{text}")))?;
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Debug)]
pub struct Chat {
    /// The turns so far, which you may edit. Put a system message first.
    pub messages: Vec<Message>,
    generator: Generator,
    tokenizer: Tokenizer,
    sampler: Sampler,
    /// The tokens in the generator's cache.
    cached: Vec<u32>,
}

impl Chat {
    /// A conversation with no messages.
    pub fn new(generator: Generator, tokenizer: Tokenizer, sampler: Sampler) -> Self {
        Self { messages: Vec::new(), generator, tokenizer, sampler, cached: Vec::new() }
    }

    /// Answers the user's message in up to `limit` tokens, and adds both to the conversation.
    /// `on_text` gets each piece as it comes, and may stop the reply.
    ///
    /// If less than a quarter of the context would be left for the reply, the oldest turns are
    /// dropped. A system message stays.
    ///
    /// # Errors
    ///
    /// [`Error::Malformed`] for a message that alone fills the context, and those of
    /// [`Tokenizer::chat`] and [`Generator::logits`]. The conversation is then unchanged.
    pub fn reply(
        &mut self,
        message: &str,
        limit: usize,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Reply> {
        wait(self.reply_async(message, limit, async |text| on_text(text)))
    }

    /// The same without blocking, as a browser needs. If it is dropped unfinished, the conversation
    /// is unchanged.
    ///
    /// # Errors
    ///
    /// Those of [`reply`](Self::reply).
    pub async fn reply_async(
        &mut self,
        message: &str,
        limit: usize,
        on_text: impl AsyncFnMut(&str) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let mut messages = [&self.messages[..], &[Message::user(message)]].concat();
        let capacity = self.generator.cache.capacity();
        let first = messages.iter().take_while(|message| message.role == "system").count();
        let (mut prompt, mut forgotten) = (self.tokenizer.chat(&messages)?, 0);
        while prompt.len() + limit.min(capacity / 4) > capacity && first + 1 < messages.len() {
            let replies = messages[first + 1..].iter().take_while(|next| next.role != "user");
            forgotten += messages.drain(first..=first + replies.count()).len();
            prompt = self.tokenizer.chat(&messages)?;
        }
        let reply = self.generate(prompt, &[], limit, on_text).await?;
        messages.push(Message::assistant(&reply.text));
        self.messages = messages;
        Ok(Reply { forgotten, ..reply })
    }

    /// Continues a text with no template, as a base model does. It is no part of the conversation.
    ///
    /// # Errors
    ///
    /// [`Error::Malformed`] for a text that fills the context, and those of [`Generator::logits`].
    pub fn complete(
        &mut self,
        text: &str,
        limit: usize,
        mut on_text: impl FnMut(&str) -> ControlFlow<()>,
    ) -> Result<Reply> {
        wait(self.complete_async(text, limit, async |text| on_text(text)))
    }

    /// The same without blocking, as a browser needs.
    ///
    /// # Errors
    ///
    /// Those of [`complete`](Self::complete).
    pub async fn complete_async(
        &mut self,
        text: &str,
        limit: usize,
        on_text: impl AsyncFnMut(&str) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let tokens = self.tokenizer.encode(text)?;
        let bos = self.tokenizer.bos().filter(|bos| tokens.first() != Some(bos));
        self.generate([bos.as_slice(), &tokens].concat(), &tokens, limit, on_text).await
    }

    /// The reply is decoded as the continuation of `before`, so that its first space is kept.
    async fn generate(
        &mut self,
        mut text: Vec<u32>,
        before: &[u32],
        limit: usize,
        mut on_text: impl AsyncFnMut(&str) -> ControlFlow<()>,
    ) -> Result<Reply> {
        let Self { generator, tokenizer, sampler, cached, .. } = self;
        let capacity = generator.cache.capacity();
        if text.len() > capacity {
            let expected = format!("at most the context's {capacity} tokens");
            return Err(Error::malformed("the prompt", expected, text.len().to_string()));
        }
        // The last token is always fed, for its logits.
        let shared = cached.iter().zip(&text).take_while(|(old, new)| old == new).count();
        cached.truncate(shared.min(text.len().saturating_sub(1)));
        generator.cache.truncate(0, cached.len())?;

        let mut stream = tokenizer.stream();
        before.iter().try_for_each(|&token| stream(token).map(drop))?;
        let (start, mut said) = (text.len(), String::new());
        let ending = loop {
            if text.len() - start == limit {
                break Ending::Limit;
            }
            if text.len() > capacity {
                break Ending::ContextFull;
            }
            let logits = generator.logits_async(&text[cached.len()..]).await?;
            cached.extend(&text[cached.len()..]);
            let token = sampler.choose(&logits, &text)?;
            if tokenizer.is_end(token) {
                break Ending::Finished;
            }
            text.push(token);
            let Some(piece) = stream(token)? else { continue };
            said += &piece;
            if on_text(&piece).await.is_break() {
                break Ending::Stopped;
            }
        };
        Ok(Reply { text: said, tokens: text.split_off(start), ending, forgotten: 0 })
    }
}
