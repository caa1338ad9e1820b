//! From the options to a quantized model.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burn_cubequant::{
    BlockCall, Budget, Error, Report,
    llm::{Calls, Model, Tokenizer, read_text},
    prelude::*,
};
use clap::builder::RangedU64ValueParser;
use example_support::method::Method;

use crate::evaluate::WINDOW;

/// Enough to rank the layers.
const BUDGET_WINDOWS: usize = 16;

#[derive(clap::Args)]
pub struct Methods {
    /// How weights are rounded. awq, gptq and best need --calibrate.
    #[arg(long, default_value = "rtn", ignore_case = true)]
    method: Method,
    /// A text to calibrate on.
    #[arg(
        long,
        value_name = "FILE",
        required_if_eq_any = [("method", "awq"), ("method", "gptq"), ("method", "best")]
    )]
    calibrate: Option<PathBuf>,
    /// How many of its windows of 512 tokens to use.
    #[arg(long, default_value_t = 64, value_parser = RangedU64ValueParser::<usize>::new().range(1..=2048))]
    calibration_windows: usize,
    /// Calibrate one block at a time, toward its own output, in memory that does not grow with depth.
    #[arg(long, requires = "calibrate")]
    by_blocks: bool,
    /// Choose each weight's scheme, for this many bits a weight in the blocks.
    #[arg(long, value_name = "BITS")]
    budget: Option<f64>,
    /// Follow this TOML or JSON recipe instead.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["method", "scheme", "embedding_scheme"])]
    recipe: Option<PathBuf>,
    /// Write the recipe, with the schemes that --budget chose, to this JSON file before following it.
    #[arg(long, value_name = "FILE")]
    save_recipe: Option<PathBuf>,
}

impl Methods {
    /// What the blocks get, in a few words.
    pub fn describe(&self, scheme: &str) -> String {
        let size = self.budget.map_or(scheme.into(), |bits| format!("{bits} bits"));
        match (&self.recipe, self.method) {
            (Some(path), _) => path.display().to_string(),
            (_, Method::Rtn) => size,
            (_, method) => format!("{size} by {method:?}").to_lowercase(),
        }
    }

    /// The tokens that the model must take at once.
    pub fn context(&self) -> usize {
        self.calibrate.as_ref().map_or(0, |_| WINDOW)
    }

    pub fn quantize(
        &self,
        model: Model,
        schemes: &Recipe,
        embedding: Option<Scheme>,
        tokenizer: &Tokenizer,
        calls: Calls,
    ) -> Result<(Model, Report)> {
        let windows = self.windows(tokenizer, &model.devices()[0])?;
        let data = |count| {
            (!windows.is_empty()).then(|| calibration(&windows[..windows.len().min(count)], calls))
        };
        let mut recipe = match &self.recipe {
            Some(path) => Recipe::from_file(path)?,
            None if matches!(self.method, Method::Awq) => {
                // AWQ's scales go into the layer before, so that the model costs no more to run.
                let recipe = self.method.added_to(schemes.clone());
                model.folds().into_iter().fold(recipe, Recipe::fold).folded_only()
            }
            None => self.method.added_to(schemes.clone()),
        };
        if let Some(bits) = self.budget {
            // The embedding is counted apart.
            let blocks = recipe.skip(LayerKind::Embedding);
            let chosen =
                Budget::bits(bits).recipe(&model, &blocks, data(BUDGET_WINDOWS).as_ref())?;
            recipe = embedding
                .into_iter()
                .fold(chosen, |recipe, scheme| recipe.with(LayerKind::Embedding, scheme));
        }
        if let Some(path) = &self.save_recipe {
            let text = serde_json::to_string_pretty(&recipe)?;
            std::fs::write(path, text).with_context(|| path.display().to_string())?;
        }
        let data = if self.by_blocks {
            Some(by_blocks(&model, &windows, calls))
        } else {
            data(usize::MAX)
        };
        let quantized = match data {
            Some(calibration) => model.quantize_calibrated(&recipe, &calibration),
            None => model.quantize(&recipe),
        };
        Ok(quantized.map_err(Error::from)?)
    }

    fn windows(&self, tokenizer: &Tokenizer, device: &Device) -> Result<Vec<Tensor<2, Int>>> {
        let Some(path) = &self.calibrate else { return Ok(Vec::new()) };
        let tokens = tokenizer.encode(&read_text(path)?)?;
        ensure!(!tokens.is_empty(), "{}: expected text to calibrate on, got none", path.display());
        let windows = tokens.chunks(WINDOW).take(self.calibration_windows);
        Ok(windows.map(|ids| Tensor::<1, Int>::from_data(ids, device).unsqueeze()).collect())
    }
}

fn calibration(windows: &[Tensor<2, Int>], calls: Calls) -> Calibration<'static, Model> {
    let run = move |model: &Model, window| model.logits(model.forward(window, calls), calls);
    Calibration::new(windows.to_vec(), run)
}

fn by_blocks(
    model: &Model,
    windows: &[Tensor<2, Int>],
    calls: Calls,
) -> Calibration<'static, Model> {
    let inputs = windows.iter().map(|window| model.embed(window.clone(), calls));
    let run = move |model: &Model, call: BlockCall, hidden| {
        model.layers[call.block].forward(hidden, calls)
    };
    let names = (0..model.layers.len()).map(|index| format!("layers.{index}"));
    Calibration::by_blocks(names, inputs, run)
}
