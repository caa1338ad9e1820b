//! `quantize`: from its options to a recipe, and to the way that suits the input.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result};
use burn::tensor::Device;
use burn_cubequant::{
    Checkpoint, Mix, OutputFormat, Recipe, Scheme, Step,
    llm::{Pretrained, TextCalibration, TextMethod, read_text},
};
use clap::{ArgGroup, ValueEnum};

use crate::{
    convert::{Input, Output},
    print::LongBar,
};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("schemes").required(true).multiple(true))]
pub struct Options {
    input: PathBuf,
    /// Such as uint4-g32, int8-channel, nf4-g64, mxfp4, q4_0, or a mix of llama.cpp's such as q4_k_m.
    #[arg(long, group = "schemes", conflicts_with_all = ["recipe", "bits"])]
    scheme: Option<Choice>,
    /// Give the scheme also to the embeddings, heads and thin convolutions that it would ruin.
    #[arg(long, conflicts_with_all = ["recipe", "bits"])]
    uniform: bool,
    /// A TOML or JSON file with a default scheme and rules.
    #[arg(long, value_name = "FILE", group = "schemes")]
    recipe: Option<PathBuf>,
    /// Choose each weight's scheme, for this many bits a weight on average.
    #[arg(long, group = "schemes", requires = "calibrate")]
    bits: Option<f64>,
    /// Round a language model for the least change in its predictions on this text.
    #[arg(long, value_name = "TEXT")]
    calibrate: Option<PathBuf>,
    /// The most windows of 512 tokens to calibrate on [default: 32 to 128, by the model's width].
    #[arg(long, requires = "calibrate")]
    windows: Option<NonZeroUsize>,
    /// How to calibrate [default: yaqa].
    #[arg(long, requires = "calibrate", ignore_case = true)]
    method: Option<Method>,
    /// Steps that need no data, separated by commas.
    #[arg(long, value_delimiter = ',', conflicts_with = "calibrate", ignore_case = true)]
    steps: Vec<FreeStep>,
    #[command(flatten)]
    output: Output,
}

#[derive(Clone)]
enum Choice {
    Scheme(Scheme),
    Mix(Mix),
}

impl FromStr for Choice {
    type Err = <Scheme as FromStr>::Err;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let mix = |error| name.parse().map(Self::Mix).map_err(|_| error);
        name.parse().map(Self::Scheme).or_else(mix)
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Method {
    /// For the least KL divergence of the whole model.
    Yaqa,
    /// For the least error of each layer: faster, with little on disk, but less accurate.
    Gptq,
}

#[derive(Clone, Copy, ValueEnum)]
enum FreeStep {
    /// Clip each block to its least squared error.
    Mse,
    /// Optimize the offsets.
    Hqq,
    /// Rotate each linear layer's inputs at run time. Only a .safetensors file holds that.
    Hadamard,
}

pub fn run(options: &Options, device: &Device) -> Result<()> {
    let output = &options.output;
    let others = Vec::from_iter(options.recipe.iter().chain(&options.calibrate).map(Path::new));
    let from_file = options.recipe.as_ref().map(Recipe::from_file).transpose()?;
    let text = options.calibrate.as_ref().map(read_text).transpose()?;
    let input = Input::open(&options.input, &others, output)?;
    let Some(text) = text else { return without_data(options, &input, from_file, device) };
    let model =
        Pretrained::new(input.weights.clone()).context("`--calibrate` needs a language model")?;
    let export = output.export(&model)?;
    let recipe = options.recipe(from_file, &input.weights, Some(&model))?;
    let mut bar = LongBar::new();
    let saved = options.calibration(&text).quantize(&export, &recipe, device, move |now| {
        bar.show(now.stage, now.done as u64, now.total as u64);
    })?;
    output.report(&input, &saved, None)
}

fn without_data(
    options: &Options,
    input: &Input,
    from_file: Option<Recipe>,
    device: &Device,
) -> Result<()> {
    let (output, model) = (&options.output, input.language_model(&options.output)?);
    let recipe = options.recipe(from_file, &input.weights, model.as_ref())?;
    recipe.check_for_file()?;
    let source = model.as_ref().map_or(&input.weights, Pretrained::weights);
    let export = model.as_ref().map(|model| output.export(model)).transpose()?;
    let weights = match &export {
        Some(export) => export.plan(&recipe, device)?,
        None => source.clone().quantize(&recipe, device)?,
    };
    let pairs = source.tensors().zip(weights.tensors());
    let copied =
        pairs.filter(|(old, new)| old.scheme.is_some() && old.scheme == new.scheme).count();
    let note = (copied > 0).then(|| format!("{copied} tensors were quantized already and are copied; dequantize first to change them"));
    output.report(input, &output.save(&weights, export.as_ref())?, note)
}

impl Options {
    pub fn calibrates(&self) -> bool {
        self.calibrate.is_some()
    }

    fn recipe(
        &self,
        from_file: Option<Recipe>,
        weights: &Checkpoint,
        model: Option<&Pretrained>,
    ) -> Result<Recipe> {
        let recipe = match (self.scheme.clone(), from_file) {
            (Some(Choice::Scheme(scheme)), _) if self.uniform => Recipe::uniform(scheme),
            (Some(Choice::Scheme(scheme)), _) => Recipe::new(scheme),
            (Some(Choice::Mix(mix)), _) => {
                anyhow::ensure!(
                    !self.uniform,
                    "`--uniform` is for one scheme, and `{mix}` is a mix"
                );
                let mix = if self.calibrate.is_some() { mix.calibrated() } else { mix };
                model.map_or_else(|| weights.mix(mix), |model| model.mix(mix))?
            }
            (None, Some(recipe)) => recipe,
            // A budget leaves this only to the weights that the output gives no choice.
            (None, None) => match OutputFormat::of(&self.output.path)? {
                OutputFormat::Gguf => Recipe::new("q4_0".parse()?),
                _ => Recipe::new("uint4-g32".parse()?),
            },
        };
        Ok(self.steps.iter().fold(recipe, |recipe, step| match step {
            FreeStep::Mse => recipe.step(Step::Mse),
            FreeStep::Hqq => recipe.step(Step::Hqq),
            FreeStep::Hadamard => recipe.step(Step::Hadamard),
        }))
    }

    fn calibration<'a>(&self, text: &'a str) -> TextCalibration<'a> {
        let calibration = TextCalibration::new(text).method(match self.method {
            None | Some(Method::Yaqa) => TextMethod::Yaqa,
            Some(Method::Gptq) => TextMethod::Gptq,
        });
        let calibration = self.bits.into_iter().fold(calibration, TextCalibration::bits);
        self.windows.map(NonZeroUsize::get).into_iter().fold(calibration, TextCalibration::windows)
    }
}
