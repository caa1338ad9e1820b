//! Perplexity and KL divergence, under the protocol in `docs/quality.md`.

use anyhow::{Context, Result};
use burn_cubequant::llm::{CacheSchemes, Calls, Decoder, Generator, Model, Runner, perplexity};

pub const WINDOW: usize = 512;

#[derive(serde::Serialize)]
pub struct Quality {
    pub float_perplexity: f64,
    pub perplexity: f64,
    pub kl: f64,
}

/// With `kv_cache`, the packed model attends through such a cache, as it does when it generates.
pub fn evaluate(
    float: &Model,
    packed: &Model,
    windows: &[Vec<u32>],
    first_scored: usize,
    calls: Calls,
    kv_cache: Option<&CacheSchemes>,
) -> Result<Quality> {
    let generator = kv_cache.map(|schemes| Generator::new(Decoder::new(packed.clone())?, schemes));
    let mut generator = generator.transpose()?;
    let packed = generator.as_mut().map_or(Runner::Whole(packed, calls), Runner::Cached);
    let on_window = |done| eprint!("\rwindow {done} of {}", windows.len());
    let float = Some(Runner::Whole(float, calls));
    let quality = perplexity(packed, float, windows, first_scored, on_window)?;
    eprintln!();
    let against = quality.against.context("the float model was not measured")?;
    Ok(Quality {
        float_perplexity: against.perplexity.mean,
        perplexity: quality.perplexity.mean,
        kl: against.kl.mean,
    })
}
