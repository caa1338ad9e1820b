//! Measuring a language model on a text, by the protocol of `llama-perplexity`.

use std::{num::NonZeroUsize, path::PathBuf};

use anyhow::{Result, ensure};
use burn::tensor::Device;
use burn_cubequant::{
    llm::{CacheSchemes, Decoder, Generator, Pretrained, Quality, Runner, perplexity, read_text},
    prelude::*,
};
use clap::builder::RangedU64ValueParser;
use serde_json::json;

use crate::{fetch::open_model, print};

const USUAL_CONTEXT: usize = 512;

#[derive(clap::Args)]
pub struct Options {
    /// A GGUF file, a file that `quantize` wrote, a folder, or a name on the Hugging Face hub.
    model: PathBuf,
    /// The text to predict.
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    /// Also measure KL divergence and top-1 agreement against this model, such as the float one.
    #[arg(long, value_name = "MODEL")]
    against: Option<PathBuf>,
    /// The tokens of a window, whose second half is scored [default: 512, or the model's limit].
    #[arg(long, value_name = "TOKENS", value_parser = RangedU64ValueParser::<usize>::new().range(4..))]
    context: Option<usize>,
    /// Use at most this many windows [default: the whole text].
    #[arg(long, value_name = "COUNT", alias = "chunks")]
    windows: Option<NonZeroUsize>,
    /// The scheme of MODEL's cached keys and values, or KEYS/VALUES.
    #[arg(long, value_name = "SCHEME", default_value = "f16")]
    kv_cache: CacheSchemes,
    /// On flex, multiply in floats and do not round the layers' inputs to int8.
    #[arg(long)]
    exact: bool,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options, device: &Device) -> Result<()> {
    let text = read_text(&options.text)?;
    let model = open_model(&options.model)?;
    let reference = options.against.as_deref().map(open_model).transpose()?;
    let limits = reference.iter().chain([&model]).map(|model| model.config().max_context);
    let context = options.context.unwrap_or(limits.fold(USUAL_CONTEXT, usize::min));

    let tokenizer = model.tokenizer()?;
    let mut windows = tokenizer.windows(&text, context)?;
    windows.truncate(options.windows.map_or(usize::MAX, usize::from));
    ensure!(
        !windows.is_empty(),
        "{}: expected a text of at least {context} tokens, got {}; see --context",
        options.text.display(),
        tokenizer.encode(&text)?.len()
    );
    if let Some(reference) = &reference {
        let texts = [tokenizer.decode(&windows[0])?, reference.tokenizer()?.decode(&windows[0])?];
        ensure!(
            texts[0].trim() == texts[1].trim(),
            "--against: expected a model with the same tokens, got one with another vocabulary"
        );
    }

    let generator = |model: &Pretrained, schemes: &CacheSchemes| {
        let model = model.load(context, device)?.set_exact_matmul(options.exact);
        Generator::new(Decoder::new(model)?, schemes)
    };
    let mut model = generator(&model, &options.kv_cache)?;
    let reference = reference.map(|reference| generator(&reference, &CacheSchemes::default()));
    let (mut reference, mut bar) = (reference.transpose()?, print::Bar::new());
    let (label, total) = (format!("of {} windows", windows.len()), windows.len() as u64);
    bar.show(&label, 0, total);
    let quality = perplexity(
        Runner::Cached(&mut model),
        reference.as_mut().map(Runner::Cached),
        &windows,
        context / 2,
        |done| bar.show(&label, done as u64, total),
    )?;
    drop(bar);
    report(&quality, windows.len(), context, options.json)
}

fn report(quality: &Quality, windows: usize, context: usize, as_json: bool) -> Result<()> {
    let tokens = quality.tokens;
    let mut rows = vec![("perplexity", "perplexity", quality.perplexity)];
    if let Some(against) = &quality.against {
        rows.push(("reference_perplexity", "reference's perplexity", against.perplexity));
        rows.push(("kl", "KL divergence", against.kl));
        rows.push(("top1", "top-1 agreement", against.top1));
    }
    if as_json {
        let mut figures = json!({ "tokens": tokens, "windows": windows, "context": context });
        for (key, _, estimate) in rows {
            figures[key] = estimate.mean.into();
            figures[format!("{key}_error")] = estimate.error.into();
        }
        return print::json(&figures);
    }
    for (key, title, estimate) in rows {
        let (mean, error) = (estimate.mean, estimate.error);
        let figure = match key {
            "top1" => format!("{:.1}% \u{b1} {:.1}%", 100.0 * mean, 100.0 * error),
            // Rounding can take it just under zero.
            "kl" => format!("{:.5} \u{b1} {error:.5}", if mean < 0.0 { 0.0 } else { mean }),
            _ => format!("{mean:.3} \u{b1} {error:.3}"),
        };
        print::line(&format!("{title:<24}{figure}"))?;
    }
    Ok(print::line(&format!("{tokens} tokens were scored, in windows of {context}"))?)
}
