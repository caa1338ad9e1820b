//! Perplexity and KL divergence, under the protocol in `docs/quality.md`.

use anyhow::{Result, ensure};
use burn::{prelude::*, tensor::activation::log_softmax};
use example_support::llama::{CacheSchemes, Calls, Decoder, Llama};

pub const WINDOW: usize = 512;
/// The positions scored at a time. Burn tunes the head's matmul by running it hundreds of times.
const SCORED: usize = 32;

#[derive(serde::Serialize)]
pub struct Quality {
    pub float_perplexity: f64,
    pub perplexity: f64,
    pub kl: f64,
}

/// With `kv_cache`, the packed model attends through such a cache, as it does when it generates.
pub fn evaluate(
    float: &Llama,
    packed: &Llama,
    tokens: &[u32],
    windows: usize,
    first_scored: usize,
    calls: Calls,
    kv_cache: Option<&CacheSchemes>,
) -> Result<Quality> {
    let (found, device) = (tokens.len() / WINDOW, &float.devices()[0]);
    ensure!(
        found >= windows,
        "expected text for {windows} windows of {WINDOW} tokens, got {found}; see --windows"
    );
    let decoder = kv_cache.map(|_| Decoder::new(packed.clone())).transpose()?;
    let cache = kv_cache.zip(decoder.as_ref()).map(|(schemes, decoder)| schemes.cache(decoder));
    let mut cache = cache.transpose()?;
    let mut means = [0.0; 3];
    for (index, window) in tokens.chunks(WINDOW).take(windows).enumerate() {
        eprint!("\rwindow {} of {windows}", index + 1);
        let window = Tensor::<1, Int>::from_data(window, device).unsqueeze::<2>();
        let hidden = match decoder.as_ref().zip(cache.as_mut()) {
            Some((decoder, cache)) => {
                cache.clear();
                decoder.hidden(window.clone(), &cache.advance(WINDOW)?)?
            }
            None => packed.forward(window.clone(), calls),
        };
        let hidden = [float.forward(window.clone(), calls), hidden];
        let mut sums = Tensor::<3>::zeros([1, 1, 3], device);
        for start in (first_scored..WINDOW - 1).step_by(SCORED) {
            let end = (start + SCORED).min(WINDOW - 1);
            let [expected, actual] = hidden.clone().map(|hidden| hidden.slice(s![.., start..end]));
            let actual = match &decoder {
                Some(decoder) => decoder.logits(actual),
                None => packed.logits(actual, calls),
            };
            let [expected, actual] =
                [float.logits(expected, calls), actual].map(|logits| log_softmax(logits, 2));
            let targets = window.clone().slice(s![.., start + 1..end + 1]).unsqueeze_dim::<3>(2);
            let [float_loss, loss] =
                [&expected, &actual].map(|scores| -scores.clone().gather(2, targets.clone()));
            let kl = ((expected.clone() - actual) * expected.exp()).sum_dim(2);
            sums = sums + Tensor::cat(vec![float_loss, loss, kl], 2).sum_dim(1);
        }
        for (mean, sum) in means.iter_mut().zip(sums.try_into_vec_as::<f64>()?) {
            *mean += sum / (windows * (WINDOW - 1 - first_scored)) as f64;
        }
    }
    eprintln!();
    Ok(Quality { float_perplexity: means[0].exp(), perplexity: means[1].exp(), kl: means[2] })
}
