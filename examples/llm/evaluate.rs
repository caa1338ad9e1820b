//! Perplexity and KL divergence, under the protocol in `docs/quality.md`.

use anyhow::{Result, ensure};
use burn::{prelude::*, tensor::activation::log_softmax};

use crate::llama::{Cache, Calls, Llama};

pub const WINDOW: usize = 512;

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
        let [expected, actual] = [float, packed].map(|model| {
            let hidden = model.forward(window.clone(), &mut Cache::default(), calls);
            log_softmax(model.logits(hidden.slice(s![.., ..WINDOW - 1]), calls), 2)
        });
        let targets = window.slice(s![.., 1..]).unsqueeze_dim::<3>(2);
        let loss =
            |log_probabilities: &Tensor<3>| -log_probabilities.clone().gather(2, targets.clone());
        let (float_loss, loss) = (loss(&expected), loss(&actual));
        let kl = ((expected.clone() - actual) * expected.exp()).sum_dim(2);
        for (mean, by_token) in means.iter_mut().zip([float_loss, loss, kl]) {
            *mean += by_token.mean().try_into_scalar::<f64>()? / windows as f64;
        }
    }
    eprintln!();
    Ok(Quality { float_perplexity: means[0].exp(), perplexity: means[1].exp(), kl: means[2] })
}
