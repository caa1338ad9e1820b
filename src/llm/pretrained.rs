//! A trained model in a folder or a file: its config, its tokenizer and its mapped weights.

use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
};

use burn::{nn::RmsNorm, prelude::*, tensor::DType};

use super::{
    block::Block,
    config::{Config, ROPE_TENSORS},
    model::{Model, blocks},
    names::{Naming, paths},
};
use crate::{Checkpoint, Error, Metadata, NameMap, Result, error::listed, files, layer::leaf_like};

/// The files of a Hugging Face model that [`Pretrained`] reads beside the weights, if they exist.
pub const SIDE_FILES: [&str; 7] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
];

/// A trained language model, whose weights stay in their files until they are loaded.
///
/// ```no_run
/// use burn::prelude::*;
/// use burn_cubequant::llm::Pretrained;
///
/// let pretrained = Pretrained::open("model.gguf")?;
/// let model = pretrained.load(2048, &Device::flex())?;
/// assert_eq!(model.layers.len(), pretrained.config().blocks);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Pretrained {
    config: Config,
    weights: Checkpoint,
    /// What has the config and the tokenizer: in its metadata, or in its folder.
    pub(super) described: Checkpoint,
}

fn is_gguf(file: &Checkpoint) -> bool {
    file.metadata("general.architecture").is_some() || file.0.find("token_embd.weight").is_some()
}

impl Pretrained {
    /// Opens a Hugging Face folder, quantized or not, a GGUF file, or a safetensors file that was
    /// [described](Self::describe).
    ///
    /// # Errors
    ///
    /// Those of [`Checkpoint::open`] and of [`new`](Self::new).
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::new(Checkpoint::open(path)?)
    }

    /// The same for a checkpoint that is open already.
    ///
    /// # Errors
    ///
    /// [`Error::File`] around those of [`Config::from_json`], and around a weight that is missing
    /// or that the architecture has no place for.
    pub fn new(weights: Checkpoint) -> Result<Self> {
        let config = if is_gguf(&weights) {
            Config::from_gguf(&weights).map_err(|error| blame(&weights, error))
        } else {
            let expected = "a model's folder, a GGUF file or a file of `cubequant quantize`";
            let lacking = Error::malformed("the model", expected, "weights with no config.json");
            parse_side_file(&weights, "config.json", Config::from_json)?
                .ok_or_else(|| blame(&weights, lacking))
        };
        Self { config: config?, described: weights.clone(), weights }.checked()
    }

    /// The same model and tokenizer with other weights, such as quantized ones that were saved alone.
    ///
    /// # Errors
    ///
    /// Those of [`new`](Self::new).
    pub fn with_weights(&self, weights: Checkpoint) -> Result<Self> {
        let config = match is_gguf(&weights) {
            true if weights.metadata("general.architecture").is_some() => {
                Config::from_gguf(&weights).map_err(|error| blame(&weights, error))?
            }
            is_gguf if is_gguf == self.is_gguf() => self.config.clone(),
            _ => Self::new(weights.clone())?.config,
        };
        Self { config, weights, described: self.described.clone() }.checked()
    }

    /// Stacks its experts, and checks that the file has the architecture's weights and no others.
    fn checked(mut self) -> Result<Self> {
        let has_list = self.weights.tensors().any(|tensor| tensor.name.contains(".experts.0."));
        if has_list && self.config.experts.is_some() {
            let stacked = self.weights.clone().stacked("experts");
            self.weights = stacked.map_err(|error| blame(&self.weights, error))?;
        }
        let names = self.names();
        let name = |path: &str| names.file_name(path).unwrap_or_default();
        let mut known = HashSet::from([name("head.weight")]);
        for path in paths(&self.config) {
            let found = self.weights.info(&name(&path));
            known.insert(found.map_err(|error| blame(&self.weights, error))?.name);
        }
        // Others are buffers, scales of activations, or another tower of a multimodal model.
        let is_stray = |name: &String| {
            let is_text = self.is_gguf() || name.starts_with(self.root());
            let is_weight = name.ends_with(".weight") || name.ends_with(".bias");
            is_text && is_weight && !known.contains(name) && !ROPE_TENSORS.contains(&&**name)
        };
        let stray = Vec::from_iter(self.weights.tensors().map(|info| info.name).filter(is_stray));
        if stray.is_empty() {
            return self.with_one_head(&name("embedding.weight"), &name("head.weight"));
        }
        let expected = format!("those of its `{}` config", self.config.architecture.name);
        Err(blame(&self.weights, Error::malformed("its weights", expected, listed("also", &stray))))
    }

    /// Some tied models, such as the small Qwen3s, store a head too. A copy of the embedding would
    /// only take room. Any other head is used, as llama.cpp and transformers 5 use it.
    fn with_one_head(mut self, embedding: &str, head: &str) -> Result<Self> {
        /// Training a head changes all its rows, so its start tells.
        const COMPARED: usize = 1 << 16;
        if !self.config.is_tied || self.weights.0.find(head).is_none() {
            return Ok(self);
        }
        let start = |name| {
            let values = self.weights.decoder(name)?;
            values.read(0..values.elements().min(COMPARED)).map(|start| start.into_owned())
        };
        match start(embedding)? == start(head)? {
            true => self.weights = self.weights.without(head)?,
            false => self.config.is_tied = false,
        }
        Ok(self)
    }

    /// Its sizes.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Its tensors as the file has them, but with Hugging Face's experts [stacked](Checkpoint::stacked),
    /// and without a tied head's copy of the embedding.
    pub fn weights(&self) -> &Checkpoint {
        &self.weights
    }

    /// Whether its tensors have llama.cpp's names and conventions.
    pub fn is_gguf(&self) -> bool {
        is_gguf(&self.weights)
    }

    /// What Hugging Face's name for the text model starts with.
    fn root(&self) -> &'static str {
        let roots = ["language_model.model", "model.language_model"];
        let has =
            |root: &&str| self.weights.0.find(&format!("{root}.embed_tokens.weight")).is_some();
        roots.into_iter().find(has).unwrap_or("model")
    }

    /// From the paths of a [`Model`] to the names in [`weights`](Self::weights).
    pub fn names(&self) -> NameMap {
        self.names_after(NameMap::new())
    }

    /// The same for the paths of one [`Block`].
    pub fn block_names(&self, index: usize) -> NameMap {
        self.names_after(NameMap::new().rename("", &format!("layers.{index}")))
    }

    fn names_after(&self, start: NameMap) -> NameMap {
        if self.is_gguf() {
            return Naming::Gguf.after(start, &self.config);
        }
        let mut names = Naming::HuggingFace.after(start, &self.config).rename("model", self.root());
        if self.root() == "language_model.model" {
            names = names.rename("lm_head", "language_model.lm_head");
        }
        // MLX's name for stacked experts.
        let is_mlx = self.config.experts.is_some()
            && self.weights.tensors().any(|tensor| tensor.name.contains(".switch_mlp."));
        if is_mlx { names.rename("experts", "switch_mlp") } else { names }
    }

    /// Each parameter's name in [`weights`](Self::weights), and in GGUF.
    pub(crate) fn gguf_names(&self) -> Result<Vec<(String, String)>> {
        let maps = [self.names(), self.config.gguf_names()];
        let pair = |path: String| {
            let [own, gguf] = maps.each_ref().map(|map| map.file_name(&path).unwrap_or_default());
            Ok((self.weights.info(&own)?.name, gguf))
        };
        paths(&self.config).into_iter().map(pair).collect()
    }

    /// The text of one of [`SIDE_FILES`], if the model has it. A GGUF file has none.
    ///
    /// # Errors
    ///
    /// [`Error::File`] for one that cannot be read.
    pub fn side_file(&self, name: &str) -> Result<Option<String>> {
        self.parse_side_file(name, |text| Ok(text.into()))
    }

    pub(super) fn parse_side_file<T>(
        &self,
        name: &str,
        parse: impl FnOnce(&str) -> Result<T>,
    ) -> Result<Option<T>> {
        parse_side_file(&self.described, name, parse)
    }

    /// Puts the config, the tokenizer and the chat template into a checkpoint's metadata, so that
    /// the safetensors file that it is saved to opens by itself.
    ///
    /// # Errors
    ///
    /// [`Error::File`] for one of them that cannot be read.
    pub fn describe(&self, output: &mut Checkpoint) -> Result<()> {
        let mut keys = BTreeMap::<&str, Metadata>::new();
        for file in [&self.described, &self.weights].into_iter().filter(|file| is_gguf(file)) {
            keys.extend(file.all_metadata().map(|(key, value)| (key, value.clone())));
        }
        for name in SIDE_FILES {
            keys.extend(self.side_file(name)?.map(|text| (name, text.into())));
        }
        keys.into_iter().for_each(|(key, value)| output.set_metadata(key, value));
        for name in ROPE_TENSORS {
            if self.weights.0.find(name).is_some() && output.0.find(name).is_none() {
                output.insert(name, self.weights.read(name)?)?;
            }
        }
        Ok(())
    }

    /// The whole model, for texts of up to `context` tokens. Packed weights stay packed, and the
    /// others become `f32`.
    ///
    /// # Errors
    ///
    /// Those of [`Model::new`] and of [`Checkpoint::load`].
    pub fn load(&self, context: usize, device: &Device) -> Result<Model> {
        self.fill(Model::new(&self.config, context, device, DType::F32)?)
    }

    /// A model with no blocks: the embedding, the last norm and the head.
    ///
    /// # Errors
    ///
    /// Those of [`load`](Self::load).
    pub fn load_ends(&self, context: usize, device: &Device) -> Result<Model> {
        let mut model = Model::new(&self.config, context, device, DType::F32)?;
        model.layers.clear();
        self.fill(model)
    }

    /// One block alone, so that a model need not fit in memory.
    ///
    /// # Errors
    ///
    /// Those of [`load`](Self::load). A block that the model lacks is a missing tensor.
    pub fn load_block(&self, index: usize, context: usize, device: &Device) -> Result<Block> {
        let empty = blocks(&self.config, index..index + 1, context, device, DType::F32)?.remove(0);
        let mut block = self.weights.load(empty, &self.block_names(index).allow_unused())?;
        offset_gains(block.norms(), self.norm_offset());
        Ok(block)
    }

    fn fill(&self, empty: Model) -> Result<Model> {
        let mut model = self.weights.load(empty, &self.names().allow_unused())?;
        offset_gains(model.norms(), self.norm_offset());
        Ok(model)
    }

    /// The parameters of a model that it loaded, under the names and conventions of its own file.
    ///
    /// # Errors
    ///
    /// Those of [`Checkpoint::from_model`].
    pub fn checkpoint(&self, model: &Model) -> Result<Checkpoint> {
        let mut model = model.clone();
        offset_gains(model.norms(), -self.norm_offset());
        Checkpoint::from_model(&model, &self.names())
    }

    pub(super) fn norm_offset(&self) -> f32 {
        if self.is_gguf() { 0.0 } else { self.config.architecture.norm_offset }
    }
}

fn offset_gains<'a>(norms: impl Iterator<Item = &'a mut RmsNorm>, offset: f32) {
    for norm in norms.filter(|_| offset != 0.0) {
        let gain = leaf_like(norm.gamma.val().without_autodiff() + offset, &norm.gamma);
        norm.gamma = norm.gamma.clone().map(|_| gain);
    }
}

/// Names the file in an error.
pub(super) fn blame(file: &Checkpoint, error: Error) -> Error {
    file.0.path.iter().fold(error, |error, path| error.of_file(path))
}

fn parse_side_file<T>(
    file: &Checkpoint,
    name: &str,
    parse: impl FnOnce(&str) -> Result<T>,
) -> Result<Option<T>> {
    let path = file.0.folder.as_ref().map(|folder| folder.join(name));
    if let Some(path) = path.filter(|path| path.exists()) {
        let parsed = files::read_text(&path).and_then(|text| parse(&text));
        return parsed.map(Some).map_err(|error| error.of_file(&path));
    }
    let text = file.metadata(name).and_then(Metadata::as_str);
    text.map(|text| parse(&text)).transpose().map_err(|error| blame(file, error))
}
