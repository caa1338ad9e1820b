//! How well a model predicts a text, and how closely it follows another model.

use burn::{
    prelude::*,
    tensor::{DType, activation::log_softmax},
};
use serde::Serialize;

use super::{Calls, Generator, Model, generator::token_tensor};
use crate::{Error, Result, burn_shims::readback::ReadBack};

/// The positions scored at a time. Burn tunes the head's matmul by running it hundreds of times.
const SCORED: usize = 32;

/// A way to run a model on a whole window.
#[derive(Debug)]
pub enum Runner<'a> {
    /// Through fused layers and a KV cache, as text is generated. It clears the cache.
    Cached(&'a mut Generator),
    /// Through the stock layers.
    Whole(&'a Model, Calls),
}

impl Runner<'_> {
    fn hidden(&mut self, window: &[u32]) -> Result<Tensor<3>> {
        match self {
            Self::Cached(generator) => {
                generator.cache.clear();
                let states = generator.chunks(window)?.into_iter().map(|chunk| {
                    let step = generator.cache.advance(chunk.dims()[1])?;
                    generator.decoder.hidden(chunk, &step)
                });
                Ok(Tensor::cat(states.collect::<Result<_>>()?, 1))
            }
            Self::Whole(model, calls) => {
                if window.len() > model.context() {
                    let expected = format!("at most the model's {} tokens", model.context());
                    return Err(Error::malformed("a window", expected, window.len().to_string()));
                }
                let device = model.norm.gamma.device();
                Ok(model.forward(token_tensor(window, model.config().vocabulary, &device)?, *calls))
            }
        }
    }

    fn log_probabilities(&self, hidden: Tensor<3>) -> Tensor<3> {
        let logits = match self {
            Self::Cached(generator) => generator.decoder.logits(hidden),
            Self::Whole(model, calls) => model.logits(hidden, *calls),
        };
        log_softmax(logits.cast(DType::F32), 2)
    }
}

/// A mean over tokens.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Estimate {
    /// Its value.
    pub mean: f64,
    /// Its standard error, as if the tokens were independent.
    pub error: f64,
}

impl Estimate {
    fn of(values: &[f64]) -> Self {
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
        Self { mean, error: (squares / count / (count - 1.0).max(1.0)).sqrt() }
    }

    fn exp(self) -> Self {
        Self { mean: self.mean.exp(), error: self.mean.exp() * self.error }
    }
}

/// What [`perplexity`] measured.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Quality {
    /// How many predictions were scored.
    pub tokens: usize,
    /// The model's perplexity.
    pub perplexity: Estimate,
    /// How it compares with the reference, if there was one.
    pub against: Option<Divergence>,
}

/// How far a model's predictions are from a reference's.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Divergence {
    /// The reference's perplexity.
    pub perplexity: Estimate,
    /// The KL divergence `KL(reference || model)`, in nats.
    pub kl: Estimate,
    /// The share of positions at which both have the same likeliest token.
    pub top1: Estimate,
}

/// Scores each window's predictions from position `first_scored` on. `llama-perplexity` starts at
/// half the window. `on_window` gets the number of windows that are done.
///
/// ```no_run
/// use burn::prelude::*;
/// use burn_cubequant::llm::*;
///
/// let pretrained = Pretrained::open("model.gguf")?;
/// let windows = pretrained.tokenizer()?.windows(&read_text("test.txt")?, 512)?;
/// let model = pretrained.load(512, &Device::flex())?;
/// let quality = perplexity(Runner::Whole(&model, Calls::Explicit), None, &windows, 256, |_| {})?;
/// println!("{:.3}", quality.perplexity.mean);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
///
/// # Errors
///
/// [`Error::Setting`] if nothing would be scored or a model gives NaN, [`Error::WrongDevice`] for
/// models on two devices, and those of [`Generator::prompt`] for a window that a model cannot take.
pub fn perplexity(
    mut model: Runner<'_>,
    mut reference: Option<Runner<'_>>,
    windows: &[Vec<u32>],
    first_scored: usize,
    mut on_window: impl FnMut(usize),
) -> Result<Quality> {
    // For each token: the model's loss, the reference's, the divergence and the agreement.
    let mut columns: [Vec<f64>; 4] = Default::default();
    for (index, window) in windows.iter().enumerate() {
        let hidden = model.hidden(window)?;
        let expected = reference.as_mut().map(|reference| reference.hidden(window)).transpose()?;
        if let Some(expected) = &expected {
            crate::ops::check::same_device("the reference", expected.device(), hidden.device())?;
        }
        let (mut rows, last) = (Vec::new(), window.len() - 1);
        for start in (first_scored..last).step_by(SCORED) {
            let end = (start + SCORED).min(last);
            let predict = |runner: &Runner<'_>, hidden: &Tensor<3>| {
                runner.log_probabilities(hidden.clone().slice(s![.., start..end]))
            };
            let expected = reference.as_ref().zip(expected.as_ref());
            let expected = expected.map(|(reference, hidden)| predict(reference, hidden));
            rows.push(scores(predict(&model, &hidden), expected, &window[start + 1..=end]));
        }
        if !rows.is_empty() {
            let rows = Tensor::cat(rows, 1);
            let width = rows.dims()[2];
            let values = rows.read_vec::<f64>()?;
            if values.iter().any(|value| !value.is_finite()) {
                let actual = format!("NaN or an infinity in window {}", index + 1);
                return Err(Error::setting("the logits", "finite values", actual));
            }
            values.into_iter().enumerate().for_each(|(at, value)| columns[at % width].push(value));
        }
        on_window(index + 1);
    }
    let tokens = columns[0].len();
    if tokens == 0 {
        return Err(Error::setting("the windows", "a token to score", "none".into()));
    }
    let [loss, reference_loss, kl, top1] = columns.map(|values| Estimate::of(&values));
    let against = reference.map(|_| Divergence { perplexity: reference_loss.exp(), kl, top1 });
    Ok(Quality { tokens, perplexity: loss.exp(), against })
}

/// `[1, positions, 1]` or, with a reference, `[1, positions, 4]`.
fn scores(actual: Tensor<3>, expected: Option<Tensor<3>>, targets: &[u32]) -> Tensor<3> {
    let targets = TensorData::new(targets.to_vec(), [1, targets.len(), 1]);
    let targets = Tensor::<3, Int>::from_data(targets, &actual.device());
    let loss = |predicted: &Tensor<3>| -predicted.clone().gather(2, targets.clone());
    let Some(expected) = expected else { return loss(&actual) };
    let losses = [loss(&actual), loss(&expected)];
    // A converter may have cut the rows that pad the embedding.
    let shared = actual.dims()[2].min(expected.dims()[2]);
    let [actual, expected] = [actual, expected].map(|all| all.narrow(2, 0, shared));
    let agrees = actual.clone().argmax(2).equal(expected.clone().argmax(2));
    let kl = ((expected.clone() - actual) * expected.exp()).sum_dim(2);
    Tensor::cat(losses.into_iter().chain([kl, agrees.float().cast(DType::F32)]).collect(), 2)
}
