//! Calibrating a language model on a text, one block at a time, from its file to another.
//!
//! The text goes forward through the float model, and each block's inputs are kept on disk. A random
//! gradient of the KL divergence then goes backward. On its way, each block gets the Hessians of its
//! layers' inputs and outputs, and is folded and rounded.

mod budget;
mod ends;
mod folds;
mod layer;
mod probe;
mod run;
mod stages;
mod states;
mod sweep;
mod weights;
mod work_folder;

use std::hash::{DefaultHasher, Hash, Hasher};

use burn::tensor::{Device, FloatDType};
use rayon::prelude::*;

use self::{
    budget::Choices,
    run::{Run, end_names},
    stages::{Pass, Stage},
    weights::Weights,
    work_folder::WorkFolder,
};
use super::{Export, Pretrained};
use crate::{Checkpoint, Error, OutputFormat, Recipe, Result, Saved, Scheme, StepProgress};

/// The tokens in a window, unless the model takes fewer.
const WINDOW: usize = 512;
/// By default there are this many tokens for each input of the widest layer,
const TOKENS_AN_INPUT: usize = 16;
/// within these numbers of windows.
const USUAL_WINDOWS: [usize; 2] = [32, 128];

/// How [`TextCalibration`] rounds. Both methods scale each layer's inputs through the norm or the
/// layer before it, and search for each block's scale.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum TextMethod {
    /// YAQA: rounds for the least KL divergence of the whole model, by a Hessian of each layer's
    /// inputs and one of its outputs. It takes a forward and a backward pass.
    #[default]
    Yaqa,
    /// GPTQ: rounds for the least error in each layer's own output. It takes only a forward pass,
    /// and keeps the inputs of only one block on disk.
    Gptq,
}

/// Quantizes a language model from its file, calibrated on a text.
///
/// Memory holds one block, its Hessians, and the hidden states of the text. All else is in a folder
/// beside the output, such as `model.gguf.unfinished`, which goes when the output is complete. A run
/// that was interrupted resumes from there, with the same result.
///
/// ```no_run
/// use burn::tensor::Device;
/// use burn_cubequant::llm::{Export, Pretrained, TextCalibration, read_text};
///
/// let model = Pretrained::open("SmolLM2-135M-Instruct")?;
/// let (export, recipe) = (Export::new(&model, "model.gguf")?, model.mix("q4_k_m".parse()?)?);
/// let text = read_text("text.txt")?;
/// TextCalibration::new(&text).quantize(&export, &recipe, &Device::flex(), |_| {})?;
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct TextCalibration<'a> {
    text: &'a str,
    windows: Option<usize>,
    method: TextMethod,
    bits: Option<f64>,
}

impl<'a> TextCalibration<'a> {
    /// The text should be like what the model will read.
    pub fn new(text: &'a str) -> Self {
        Self { text, windows: None, method: TextMethod::default(), bits: None }
    }

    /// The most windows of 512 tokens to read, which are spread evenly over the text. The default
    /// is from 32 to 128, by the width of the model.
    pub fn windows(self, windows: usize) -> Self {
        Self { windows: Some(windows), ..self }
    }

    /// The default is [`TextMethod::Yaqa`].
    pub fn method(self, method: TextMethod) -> Self {
        Self { method, ..self }
    }

    /// Chooses a scheme for each weight that the recipe packs, among [those that the output can
    /// hold](Export::schemes). They get at most this many bits on average, scales included. In a
    /// folder, the head stays in floats.
    pub fn bits(self, bits: f64) -> Self {
        Self { bits: Some(bits), ..self }
    }

    /// Writes the export's model at the recipe's schemes. `on_progress` is told of the whole run's
    /// work, in a unit that is about even in time.
    ///
    /// # Errors
    ///
    /// Before the work starts: those of [`Export::plan`], [`Error::Budget`], and [`Error::Setting`]
    /// for a recipe with steps, a model that is quantized already, a text of under one window, or a
    /// budget with [`TextMethod::Gptq`]. [`Error::File`] is for an unfinished run of another model,
    /// text or options, unless the export may [overwrite](Export::overwrite) it.
    ///
    /// Later: [`Error::NonFiniteActivations`], and those of [`Export::save`].
    pub fn quantize(
        &self,
        export: &Export,
        recipe: &Recipe,
        device: &Device,
        mut on_progress: impl FnMut(StepProgress<'_>) + Send,
    ) -> Result<Saved> {
        self.check(recipe)?;
        let (source, device) = (export.source(), &device.clone().without_autodiff());
        let recipe = self.for_output(recipe, export);
        let mut planned = export.plan(&recipe, device)?;
        let mut weights = Weights::new(export, &planned)?;
        if let Some(bits) = self.bits {
            let used = source.gguf_names()?;
            let is_measured = |name: &str| {
                weights.schemes.contains_key(name) && used.iter().any(|(used, _)| used == name)
            };
            let choices = Choices::new(bits, export, &planned, is_measured)?;
            weights.budget = Some((bits, choices));
        }
        let windows = self.cut(source)?;
        let options = (self.method, self.bits, &weights.schemes, export.format(), device);
        let fingerprint = fingerprint(source, &windows, &format!("{options:?}"))?;
        let mut run = Run {
            source,
            floats: source.with_weights(source.weights().clone().dequantize(FloatDType::F32)?)?,
            windows,
            weights,
            method: self.method,
            folder: WorkFolder::open(export.path(), &fingerprint, export.may_overwrite())?,
            device,
        };
        let total = self.go_through(&mut run, &mut on_progress)?;
        if self.bits.is_some() {
            // So that the notes, and the recipe that the file keeps, tell of what was chosen.
            let rules = run.weights.schemes.iter();
            let with = |recipe: Recipe, (name, scheme): (&String, &Scheme)| {
                recipe.with(&name[..], scheme.literally())
            };
            planned = export.plan(&rules.fold(recipe, with), device)?;
        }
        run.update(&mut planned)?;
        let saving = StepProgress { stage: "saving", done: total, total };
        let saved = export.save(&planned, |_| on_progress(saving))?;
        drop(planned);
        run.folder.remove();
        Ok(saved)
    }

    fn check(&self, recipe: &Recipe) -> Result<()> {
        if let Some(step) = recipe.steps.first() {
            let expected = "a recipe of schemes alone, as it chooses its own steps";
            return Err(Error::setting("calibration", expected, format!("`{}`", step.name())));
        }
        if self.bits.is_some() && self.method == TextMethod::Gptq {
            let expected = "the method `yaqa`, whose gradients compare the layers";
            return Err(Error::setting("a budget", expected, "`gptq`".into()));
        }
        let error = Error::setting("windows", "at least one", "0".into());
        if self.windows == Some(0) { Err(error) } else { Ok(()) }
    }

    /// A folder holds a packed head only in the scheme that most layers have, which a budget does
    /// not know until it has chosen.
    fn for_output(&self, recipe: &Recipe, export: &Export) -> Recipe {
        let [_, head] = end_names(export.source());
        match head.filter(|_| self.bits.is_some() && export.format() == OutputFormat::Folder) {
            Some(head) => recipe.clone().skip(&head[..]),
            None => recipe.clone(),
        }
    }

    fn cut(&self, source: &Pretrained) -> Result<Vec<Vec<u32>>> {
        let config = source.config();
        let size = WINDOW.min(config.max_context);
        let all = source.tokenizer()?.windows(self.text, size)?;
        if all.is_empty() {
            let (expected, actual) =
                ("a text of one window or more", format!("under {size} tokens"));
            return Err(Error::setting("calibration", expected, actual));
        }
        if let Some(id) = all.iter().flatten().find(|&&id| id as usize >= config.vocabulary) {
            return Err(Error::setting("a token", "one that the embedding has", id.to_string()));
        }
        let usual = (TOKENS_AN_INPUT * config.inner.max(config.width)).div_ceil(WINDOW);
        let count = self.windows.unwrap_or(usual.clamp(USUAL_WINDOWS[0], USUAL_WINDOWS[1]));
        let count = count.min(all.len());
        Ok((0..count).map(|at| all[at * all.len() / count].clone()).collect())
    }

    /// Carries out the stages that are not done, and returns the work of all.
    fn go_through(
        &self,
        run: &mut Run<'_>,
        on_progress: &mut dyn FnMut(StepProgress<'_>),
    ) -> Result<usize> {
        let config = run.source.config();
        let stages = Stage::all(config.blocks, self.method, self.bits.is_some());
        let work = |stage: &Stage| stage.work(config, self.method);
        let total = stages.iter().map(|stage| work(stage) * run.windows_of(*stage).len()).sum();
        let mut done = 0;
        for (index, &stage) in stages.iter().enumerate() {
            if run.folder.is_done(index) {
                done += work(&stage) * run.windows_of(stage).len();
            } else {
                let name = stage.describe(config.blocks);
                let mut advance = |windows: usize| {
                    done += work(&stage) * windows;
                    on_progress(StepProgress { stage: &name, done, total });
                };
                advance(0);
                run.carry_out(stage, &mut advance)?;
                run.folder.mark_done(index)?;
            }
            run.tidy_after(stage);
            if stage == Stage::Ends(Pass::Survey) {
                run.choose_schemes()?;
            }
        }
        Ok(total)
    }
}

/// Differs for runs whose results could differ.
fn fingerprint(source: &Pretrained, windows: &[Vec<u32>], options: &str) -> Result<String> {
    let weights = source.weights();
    let names = Vec::from_iter(weights.tensors().map(|tensor| tensor.name));
    let tensors = names.par_iter().map(|name| hash_of_values(weights, name));
    let tensors = tensors.collect::<Result<Vec<_>>>()?;
    let mut hasher = DefaultHasher::new();
    (&names, tensors, format!("{:?}", source.config()), windows, options).hash(&mut hasher);
    Ok(format!("{} {:016x}\n", env!("CARGO_PKG_VERSION"), hasher.finish()))
}

fn hash_of_values(weights: &Checkpoint, name: &str) -> Result<u64> {
    let (values, mut hasher) = (weights.decoder(name)?, DefaultHasher::new());
    let (count, size) = (values.elements(), values.piece_len());
    for start in (0..count).step_by(size) {
        hasher.write(bytemuck::cast_slice(&values.read(start..count.min(start + size))?));
    }
    Ok(hasher.finish())
}
