//! Writing a language model as a file that runs by itself: here, in llama.cpp or in transformers.

mod folder;
mod gguf;
mod special_tokens;
mod text_splitting;
mod vocabulary;

use std::path::{Path, PathBuf};

use burn::tensor::Device;
use cubequant::{Granularity, Mapping, Scheme};

use self::gguf::{ToGguf, decode_other_schemes};
use super::Pretrained;
use crate::{
    Checkpoint, Error, LayerKind, Mix, OutputFormat, Recipe, Result, SaveProgress, Saved, Step,
    files::{MixModel, Translated, may_quantize, resolve, save},
    pipeline::{GROUPS, ggml_schemes, usual_schemes},
};

/// A language model's way to one output. It refuses what that cannot hold before any work starts,
/// and translates names, layouts and the tokenizer as it saves.
///
/// Every tensor has its name in [`Pretrained::weights`], whatever the output calls it.
///
/// ```no_run
/// use burn::tensor::Device;
/// use burn_cubequant::llm::{Export, Pretrained};
///
/// let model = Pretrained::open("SmolLM2-135M-Instruct")?;
/// let export = Export::new(&model, "model.gguf")?;
/// let weights = export.plan(&model.mix("q4_k_m".parse()?)?, &Device::flex())?;
/// export.save(&weights, |_| {})?;
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[must_use]
pub struct Export {
    source: Pretrained,
    path: PathBuf,
    format: OutputFormat,
    overwrite: bool,
    /// Set if the output is GGUF and the source is not.
    to_gguf: Option<ToGguf>,
}

impl Export {
    /// An export to the [format](OutputFormat::of) that `path` names.
    ///
    /// # Errors
    ///
    /// [`Error::File`] for another extension, and for a folder of a GGUF model. For GGUF, also the
    /// error of a setting or a tokenizer that llama.cpp cannot run.
    pub fn new(source: &Pretrained, path: impl AsRef<Path>) -> Result<Self> {
        let (path, format) = (path.as_ref(), OutputFormat::of(&path)?);
        if format == OutputFormat::Folder && source.is_gguf() {
            let actual = "a GGUF model, whose names and tokenizer transformers would not find";
            let error = Error::malformed("a folder's source", "a Hugging Face model", actual);
            return Err(error.of_file(path));
        }
        let is_translated = format == OutputFormat::Gguf && !source.is_gguf();
        let to_gguf = is_translated.then(|| ToGguf::new(source)).transpose()?;
        Ok(Self { source: source.clone(), path: path.into(), format, overwrite: false, to_gguf })
    }

    /// Whether the files of a folder may be replaced, as by [`Checkpoint::save_over`].
    pub fn overwrite(self, overwrite: bool) -> Self {
        Self { overwrite, ..self }
    }

    /// The output's format.
    pub fn format(&self) -> OutputFormat {
        self.format
    }

    #[cfg(feature = "autodiff")]
    pub(super) fn source(&self) -> &Pretrained {
        &self.source
    }

    #[cfg(feature = "autodiff")]
    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    #[cfg(feature = "autodiff")]
    pub(super) fn may_overwrite(&self) -> bool {
        self.overwrite
    }

    /// Checks a recipe against the output, and gives the model's tensors as they will be written.
    /// No weight is read.
    ///
    /// Each tensor has the scheme that the output will have for it, which is not the recipe's where
    /// the format needs a fallback or floats. Steps that need data are checked and not run: pack
    /// those tensors at these schemes, and [`update`](Checkpoint::update) the result with them.
    ///
    /// # Errors
    ///
    /// Those of [`Checkpoint::quantize`], and those of [`Checkpoint::save`] that do not depend on
    /// the values: a scheme or a step that the format cannot hold, and a path that cannot be written.
    pub fn plan(&self, recipe: &Recipe, device: &Device) -> Result<Checkpoint> {
        self.check_steps(recipe)?;
        let mut weights = self.source.weights().clone();
        if self.to_gguf.is_some() {
            decode_other_schemes(&mut weights.0);
        }
        let mut weights = weights.quantize(&without_data(recipe), device)?;
        let translated = self.translated(&weights)?;
        resolve(&mut weights.0, &translated, &self.path, self.overwrite)?;
        Ok(weights)
    }

    /// The schemes that a budget can choose from for one weight. There are none if the format
    /// needs it in floats, or in the same scheme as other weights.
    ///
    /// # Errors
    ///
    /// [`Error::MissingTensor`].
    pub fn schemes(&self, name: &str) -> Result<Vec<Scheme>> {
        let entry = self.source.weights().0.entry(name)?;
        let &[_, .., inputs] = &entry.shape[..] else { return Ok(Vec::new()) };
        let mut usual = usual_schemes(&GROUPS, Mapping::Affine)?;
        match self.format {
            OutputFormat::Safetensors => {}
            OutputFormat::Gguf => {
                let name = self.to_gguf.as_ref().map_or(Some(name), |gguf| gguf.name_of(name));
                let architecture = self.source.config().architecture.gguf_name;
                let is_free = name.is_some_and(|name| may_quantize(name, entry, architecture));
                return if is_free { ggml_schemes(inputs) } else { Ok(Vec::new()) };
            }
            OutputFormat::Folder => usual.retain(|scheme| {
                let is_ragged = matches!(scheme.granularity(), Granularity::Block(group) if inputs % group[0] > 0);
                !is_ragged && entry.layer_kind() == LayerKind::Linear && name.ends_with("_proj.weight")
            }),
        }
        Ok(usual)
    }

    /// Writes the model with these `weights`, which are packed or not, a tensor at a time.
    ///
    /// # Errors
    ///
    /// Those of [`Checkpoint::save`], and [`Error::MissingTensor`] or [`Error::Tensor`] for weights
    /// that are not this model's.
    pub fn save(
        &self,
        weights: &Checkpoint,
        mut on_progress: impl FnMut(SaveProgress<'_>) + Send,
    ) -> Result<Saved> {
        save(&self.translated(weights)?.contents, &self.path, self.overwrite, &mut on_progress)
    }

    /// Only our own file can say that a layer transforms its inputs at run time.
    fn check_steps(&self, recipe: &Recipe) -> Result<()> {
        Step::check_all(&recipe.steps)?;
        let rotation = recipe.steps.iter().find(|step| matches!(step, Step::Hadamard(_)));
        match rotation.or(recipe.scaling_step()) {
            Some(step) if self.format != OutputFormat::Safetensors && !recipe.folded_only => {
                let actual = format!(
                    "`{}` without `folded_only`; a `.safetensors` file holds that",
                    step.name()
                );
                let expected = "none that transforms a layer's inputs at run time";
                Err(Error::setting("the steps for this output", expected, actual))
            }
            _ => Ok(()),
        }
    }

    fn translated(&self, weights: &Checkpoint) -> Result<Translated> {
        let (source, mut weights) = (&self.source.weights().0, weights.clone());
        for entry in &source.entries {
            weights.0.entry(&entry.name)?.check_shape(&entry.shape)?;
        }
        // Wherever the weights came from, the source's files are inputs, and its side files count.
        if weights.0.path != source.path {
            weights.0.files.extend(source.files.iter().cloned());
            (weights.0.path, weights.0.folder) = (source.path.clone(), source.folder.clone());
            if self.source.is_gguf() && weights.0.metadata.0.is_empty() {
                weights.0.metadata = source.metadata.clone();
            }
        }
        match (&self.to_gguf, self.format) {
            (Some(to_gguf), _) => return to_gguf.translate(weights.0),
            (_, OutputFormat::Folder) => return folder::translate(&self.source, weights.0),
            (_, OutputFormat::Safetensors) => self.source.describe(&mut weights)?,
            (_, OutputFormat::Gguf) => {}
        }
        Translated::new(weights.0, |entry| Ok(vec![entry]))
    }
}

/// The part of a recipe that needs neither data nor a model, if it has steps that do.
fn without_data(recipe: &Recipe) -> Recipe {
    let mut recipe = recipe.clone();
    if recipe.steps.iter().any(Step::needs_data) {
        recipe.steps.retain(|step| matches!(step, Step::Mse(_) | Step::Hqq(_)));
        recipe.folds.clear();
    }
    recipe
}

impl Pretrained {
    /// The recipe of one of llama.cpp's mixes, by the names of [`weights`](Self::weights). See
    /// [`Export`] for an example.
    ///
    /// # Errors
    ///
    /// [`Error::MissingTensor`].
    pub fn mix(&self, mix: Mix) -> Result<Recipe> {
        let (config, contents, names) = (self.config(), &self.weights().0, self.gguf_names()?);
        let model = MixModel {
            architecture: config.architecture.gguf_name.into(),
            blocks: config.blocks,
            heads: config.heads,
            key_heads: config.key_heads,
            experts: config.experts.as_ref().map_or(0, |experts| experts.count),
        };
        let tensors = names.iter().map(|(name, in_gguf)| Ok((&in_gguf[..], contents.entry(name)?)));
        mix.recipe(&model, contents, &tensors.collect::<Result<Vec<_>>>()?)
    }
}
