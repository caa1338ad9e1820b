//! Greedy generation, timed.

use std::time::Instant;

use anyhow::{Result, anyhow};
use burn::prelude::*;

use crate::{
    llama::{Cache, Calls, Llama},
    pretrained::Pretrained,
};

pub struct Generation {
    pub text: String,
    pub prompt_tokens_per_second: f64,
    pub tokens_per_second: f64,
}

/// Always makes `count` tokens, so that two models do the same work, but cuts the text at its end.
pub fn generate(
    model: &Llama,
    pretrained: &Pretrained,
    prompt: &[u32],
    count: usize,
    calls: Calls,
) -> Result<Generation> {
    let input = Tensor::<1, Int>::from_data(prompt, &model.devices()[0]).unsqueeze();

    let run = |count: usize| -> Result<_> {
        let (mut cache, mut input, mut tokens) = (Cache::default(), input.clone(), Vec::new());
        let mut times = vec![Instant::now()];
        for _ in 0..count {
            let last = model.forward(input, &mut cache, calls).slice(s![.., -1]);
            input = model.logits(last, calls).argmax(2).squeeze_dim(2);
            tokens.push(input.clone().try_into_scalar::<u32>()?);
            times.push(Instant::now());
        }
        Ok((tokens, times))
    };
    // The first steps compile and tune kernels.
    run(2)?;
    let (mut tokens, times) = run(count)?;
    let mut steps: Vec<_> =
        times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64()).collect();
    let first = steps.remove(0);
    steps.sort_by(f64::total_cmp);

    let end = pretrained.tokenizer.token_to_id("<|im_end|>");
    tokens.truncate(tokens.iter().position(|&token| Some(token) == end).unwrap_or(count));
    Ok(Generation {
        text: pretrained.tokenizer.decode(&tokens, true).map_err(|error| anyhow!(error))?,
        prompt_tokens_per_second: prompt.len() as f64 / first,
        // The median, because a growing cache makes Burn tune again now and then.
        tokens_per_second: 1.0 / steps[steps.len() / 2],
    })
}
