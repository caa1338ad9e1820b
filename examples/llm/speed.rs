//! Timing a model's answer to a question.

use std::time::Instant;

use anyhow::Result;
use burn_cubequant::llm::{CacheSchemes, Decoder, Generator, Model, Tokenizer};

/// A shape's first call compiles its kernels, and its second records them.
const WARM_UPS: usize = 2;

pub struct Answer {
    pub text: String,
    pub first_token_at: Instant,
    pub prompt_tokens_per_second: f64,
    pub tokens_per_second: f64,
    pub cache_bytes: usize,
    pub is_replayed: bool,
}

/// Always makes `count` tokens, so that two models do the same work, but cuts the text at its end.
pub fn answer(
    model: Model,
    tokenizer: &Tokenizer,
    prompt: &[u32],
    count: usize,
    schemes: &CacheSchemes,
) -> Result<Answer> {
    let mut generator = Generator::new(Decoder::new(model)?, schemes)?;
    let mut first_token_at = None;
    for _ in 0..WARM_UPS {
        generator.prompt(prompt)?;
        first_token_at.get_or_insert_with(Instant::now);
        generator.step()?;
        generator.cache.clear();
    }

    let start = Instant::now();
    let mut tokens = vec![generator.prompt(prompt)?];
    let (prompt_time, start) = (start.elapsed(), Instant::now());
    for _ in 1..count {
        tokens.push(generator.step()?);
    }
    let time = start.elapsed();

    tokens.truncate(tokens.iter().position(|&token| tokenizer.is_end(token)).unwrap_or(count));
    Ok(Answer {
        text: tokenizer.decode(&tokens)?,
        first_token_at: first_token_at.unwrap_or(start),
        prompt_tokens_per_second: prompt.len() as f64 / prompt_time.as_secs_f64(),
        tokens_per_second: (count - 1) as f64 / time.as_secs_f64(),
        cache_bytes: generator.cache.bytes(),
        is_replayed: generator.replays() > 0,
    })
}
