//! Perplexity and KL divergence, under the protocol in `docs/quality.md`.

use anyhow::{Result, ensure};
use burn::{prelude::*, tensor::activation::log_softmax};

use crate::llama::{Cache, Calls, Llama};

pub const WINDOW: usize = 512;
/// The positions scored at a time. Burn tunes the head's matmul by running it hundreds of times.
const SCORED: usize = 32;

#[derive(serde::Serialize)]
pub struct Quality {
    pub float_perplexity: f64,
    pub perplexity: f64,
    pub kl: f64,
}

pub fn evaluate(
    float: &Llama,
    packed: &Llama,
    tokens: &[u32],
    windows: usize,
    first_scored: usize,
    calls: Calls,
) -> Result<Quality> {
    let (found, device) = (tokens.len() / WINDOW, &float.devices()[0]);
    ensure!(
        found >= windows,
        "expected text for {windows} windows of {WINDOW} tokens, got {found}; see --windows"
    );
    let mut means = [0.0; 3];
    for (index, window) in tokens.chunks(WINDOW).take(windows).enumerate() {
        eprint!("\rwindow {} of {windows}", index + 1);
        let window = Tensor::<1, Int>::from_data(window, device).unsqueeze::<2>();
        let hidden = [float, packed]
            .map(|model| (model, model.forward(window.clone(), &mut Cache::default(), calls)));
        let mut sums = Tensor::<3>::zeros([1, 1, 3], device);
        for start in (first_scored..WINDOW - 1).step_by(SCORED) {
            let end = (start + SCORED).min(WINDOW - 1);
            let [expected, actual] = hidden.clone().map(|(model, hidden)| {
                log_softmax(model.logits(hidden.slice(s![.., start..end]), calls), 2)
            });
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
