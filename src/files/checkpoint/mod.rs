//! Named tensors and metadata, whichever file they came from or go to.

mod convert;
mod inputs;
mod merge;
mod open;
mod rearrange;
#[cfg(feature = "llm")]
mod resolve;
mod roles;
mod save;

use std::{
    fmt,
    io::{Read, Seek},
    path::Path,
};

use burn::{
    module::Module,
    tensor::{Device, FloatDType},
};

pub use self::save::Saved;
#[cfg(feature = "llm")]
pub use self::{
    resolve::{Translated, resolve},
    save::save,
};
use crate::{
    Error, Mix, Recipe, Rejected, Result,
    files::{
        disk::{Region, abandon_saves, checked_elements},
        formats::{
            gguf::{MixModel, architecture},
            huggingface::is_side_file,
            plan::SaveProgress,
        },
        metadata::Metadata,
        model::{NameMap, load_model, model_contents},
        tensors::{Contents, Decoder, Entry, Stored, TensorInfo},
    },
};

/// Named tensors, packed or not, and metadata.
///
/// A checkpoint is lazy. Each tensor stays in its file or on its device until it is read or saved,
/// and is quantized or decoded only then.
///
/// ```
/// use burn::prelude::*;
/// use burn_cubequant::{Checkpoint, Stored, prelude::*};
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("weights.gguf");
/// let mut floats = Checkpoint::new();
/// floats.insert("w", Stored::Plain(TensorData::ones::<f32, _>([2, 32])))?;
/// floats.quantize(&Recipe::new("q4_0".parse()?), &Device::flex())?.save(&path)?;
///
/// let file = Checkpoint::open(&path)?;
/// assert_eq!(file.info("w")?.bytes, 2 * 18);
/// assert_eq!(*file.decoder("w")?.read(0..2)?, [1.0, 1.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
pub struct Checkpoint(pub(crate) Contents);

impl Checkpoint {
    /// A checkpoint with no tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Maps a safetensors or GGUF file, or a model's folder, and reads its headers. Quantized layers
    /// of compressed-tensors, GPTQ, AWQ, MLX and bitsandbytes become packed tensors. The linear layers
    /// of a file of Burn's store get their outputs first.
    ///
    /// No program may change the files in place while the checkpoint lives.
    ///
    /// # Errors
    ///
    /// [`Error::File`], with what is wrong inside it. That includes a quantization setting that is
    /// not implemented, an unknown tensor beside a quantized one, and a missing shard.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        open::open(path).map(Self).map_err(|error| error.of_file(path))
    }

    /// Reads the header of one safetensors or GGUF file, and keeps `reader` for the rest. Each tensor
    /// is read when it is needed and dropped after, so the file is never whole in memory.
    ///
    /// This is how a browser loads a model. Elsewhere [`open`](Self::open) is faster.
    ///
    /// ```
    /// # use burn_cubequant::{Checkpoint, Stored};
    /// # let folder = tempfile::tempdir()?;
    /// # let (path, mut saved) = (folder.path().join("ids.safetensors"), Checkpoint::new());
    /// # saved.insert("ids", Stored::Plain([3i64, 5].into()))?;
    /// # saved.save(&path)?;
    /// let bytes: Vec<u8> = std::fs::read(path)?;
    /// let file = Checkpoint::from_reader(std::io::Cursor::new(bytes))?;
    /// assert_eq!(file.info("ids")?.shape, [2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Io`] from the reader, and what is wrong with the file. That includes one that needs
    /// others beside it, such as a part of a split file, or GPTQ's weights without their config.
    pub fn from_reader(reader: impl Read + Seek + Send + 'static) -> Result<Self> {
        open::read(&Region::of_reader(reader)?).map(Self)
    }

    /// A model's parameters, with its packed weights as they are. Each stays on its device until it
    /// is read or saved.
    ///
    /// # Errors
    ///
    /// [`Error::Weight`] for one that is prepared for training and not converted, and
    /// [`Error::Tensor`] for two that get one name.
    pub fn from_model(model: &impl Module, names: &NameMap) -> Result<Self> {
        model_contents(model, names).map(Self)
    }

    /// Fills a model that is fresh from its `init`, on the model's device. A packed tensor goes into
    /// its layer or its [`Weight`](crate::Weight) packed, one at a time. So does one that was saved
    /// packed from a bare parameter, and a stack of experts. Any other parameter gets floats.
    ///
    /// A `Linear` takes a tensor of `[outputs, inputs]`. A norm's `gamma` and `beta` may also be named
    /// `weight` and `bias`.
    ///
    /// A file of Burn's store loads with or without `BurnToPyTorchAdapter`. If it has only square
    /// weights and no norm, its metadata `format` must say which: `pt` with it, `burn` without.
    ///
    /// # Errors
    ///
    /// The model comes back in [`Error::MissingTensor`], [`Error::UnusedTensors`], an
    /// [`Error::Tensor`] for one that has the wrong shape, or is unreadable or too large for the device, or an
    /// [`Error::Weight`] for one that is quantized already. [`Error::File`] wraps them if the
    /// checkpoint was opened.
    pub fn load<M: Module>(&self, model: M, names: &NameMap) -> Result<M, Rejected<M>> {
        load_model(&self.0, model.clone(), names).map_err(|error| {
            let error = self.0.path.iter().fold(error, |error, path| error.of_file(path));
            Rejected::new(error, model)
        })
    }

    /// Its tensors, in the order of the file.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = TensorInfo> {
        self.0.entries.iter().map(Entry::info)
    }

    /// Describes the tensor of this name.
    ///
    /// # Errors
    ///
    /// [`Error::MissingTensor`].
    pub fn info(&self, name: &str) -> Result<TensorInfo> {
        self.0.entry(name).map(Entry::info)
    }

    /// Reads a tensor as it is stored. Floats of 8 bits, which Burn lacks, come as `f32`.
    ///
    /// # Errors
    ///
    /// [`Error::MissingTensor`], and [`Error::Tensor`] for a type that is not implemented or a scale
    /// that is not finite.
    pub fn read(&self, name: &str) -> Result<Stored> {
        self.0.entry(name)?.read().map_err(|error| error.of_tensor(name))
    }

    /// Opens a tensor for reading as floats, a range at a time.
    ///
    /// # Errors
    ///
    /// Those of [`read`](Self::read).
    pub fn decoder(&self, name: &str) -> Result<Decoder> {
        self.0.entry(name)?.decoder().map_err(|error| error.of_tensor(name))
    }

    /// Adds a tensor.
    ///
    /// # Errors
    ///
    /// [`Error::Tensor`] for a name that is taken, and for a tensor that no file could hold.
    pub fn insert(&mut self, name: &str, tensor: Stored) -> Result<()> {
        let checked = |entry: Entry| checked_elements(&entry.shape).map(|_| entry);
        let entry = Entry::stored(name, tensor).and_then(checked);
        self.0.push(entry.map_err(|error| error.of_tensor(name))?)
    }

    /// Puts the tensors of `other` in the places of those with the same names. Nothing is read.
    ///
    /// ```
    /// use burn_cubequant::{Checkpoint, Stored};
    ///
    /// let (mut model, mut part) = (Checkpoint::new(), Checkpoint::new());
    /// model.insert("gain", Stored::Plain([1f32, 1.].into()))?;
    /// part.insert("gain", Stored::Plain([2f32, 3.].into()))?;
    /// model.update(&part)?;
    /// assert_eq!(*model.decoder("gain")?.read(0..2)?, [2.0, 3.0]);
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::MissingTensor`], and [`Error::Tensor`] for another shape. Then nothing has changed.
    pub fn update(&mut self, other: &Self) -> Result<()> {
        rearrange::update(&mut self.0, &other.0)
    }

    /// The recipe of one of llama.cpp's mixes, for a GGUF model of any architecture.
    ///
    /// ```no_run
    /// let floats = burn_cubequant::Checkpoint::open("model-f16.gguf")?;
    /// let recipe = floats.mix("q4_k_m".parse()?)?;
    /// floats.quantize(&recipe, &burn::tensor::Device::flex())?.save("model-q4_k_m.gguf")?;
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Setting`] for a checkpoint that has no `general.architecture`.
    pub fn mix(&self, mix: Mix) -> Result<Recipe> {
        let Ok(Some(architecture)) = architecture(&self.0) else {
            let expected = "a GGUF model, or a language model of a known architecture";
            return Err(Error::setting("a mix", expected, "other tensors; name a scheme".into()));
        };
        let tensors = Vec::from_iter(self.0.entries.iter().map(|entry| (&entry.name[..], entry)));
        mix.recipe(&MixModel::of_gguf(architecture, &self.0.metadata), &self.0, &tensors)
    }

    /// The value of a key of the metadata.
    pub fn metadata(&self, key: &str) -> Option<&Metadata> {
        self.0.metadata.get(key)
    }

    /// Every key and value, in the order of the file.
    pub fn all_metadata(&self) -> impl ExactSizeIterator<Item = (&str, &Metadata)> {
        self.0.metadata.0.iter().map(|(key, value)| (&key[..], value))
    }

    /// Adds a key, or gives it another value.
    pub fn set_metadata(&mut self, key: &str, value: impl Into<Metadata>) {
        self.0.metadata.set(key, value);
    }

    /// The recipe that it was quantized by, if it was quantized by a single, known one.
    pub fn recipe(&self) -> Option<&Recipe> {
        self.0.recipe.as_ref()
    }

    /// Gives every float tensor of two or more axes the scheme that the recipe has for its name.
    /// The first axis is the outputs, and the last the inputs. A last axis of under 32 is taken for
    /// a convolution's, whose inputs are all axes but the first. Other tensors stay as they are.
    ///
    /// For a rule's [`LayerKind`](crate::LayerKind), a matrix is an embedding if its name says so, as
    /// `embed_tokens`, `token_embd` and `wte` do, and else linear. Three axes make experts if the
    /// name has `experts` or `_exps`, and other tensors are convolutions. A [`Role`](crate::Role) from
    /// the recipe or from a saved model overrides all of this.
    ///
    /// # Errors
    ///
    /// [`Error::UnmatchedRule`], [`Error::Setting`] for a recipe with activations or training, or
    /// for a quantized checkpoint in which nothing would change, and
    /// [`Error::Tensor`] for a scheme that does not suit a tensor or its ties. A value that is not
    /// finite is found only when its tensor is read or saved.
    pub fn quantize(mut self, recipe: &Recipe, device: &Device) -> Result<Self> {
        convert::quantize(&mut self.0, recipe, device).map(|()| self)
    }

    /// Gives every weight in `dtype`, with its adapter added to it. Integers, booleans and the state
    /// of activation quantizers stay as they are.
    ///
    /// # Errors
    ///
    /// [`Error::Tensor`] for a type that is not implemented. A value past the range of `dtype` is
    /// found only when its tensor is read or saved.
    pub fn dequantize(mut self, dtype: FloatDType) -> Result<Self> {
        convert::dequantize(&mut self.0, dtype).map(|()| self)
    }

    /// Leaves out the tensors whose names match a [pattern](crate::Layers).
    ///
    /// # Errors
    ///
    /// [`Error::UnmatchedRule`].
    pub fn without(mut self, pattern: &str) -> Result<Self> {
        rearrange::without(&mut self.0, pattern).map(|()| self)
    }

    /// Transposes the matrices that match a [pattern](crate::Layers), for a file whose linear layers
    /// are `[inputs, outputs]`, as GPT-2's are. Their biases stay as they are.
    ///
    /// # Errors
    ///
    /// [`Error::UnmatchedRule`], and [`Error::Tensor`] for a matrix that is packed.
    pub fn transposed(mut self, pattern: &str) -> Result<Self> {
        rearrange::transposed(&mut self.0, pattern).map(|()| self)
    }

    /// Cuts each tensor of a layer into equal parts along its outputs, as for a query, a key and a
    /// value that are stored as one. `layer` is one part of a dotted name, and each of `parts` takes
    /// its place.
    ///
    /// ```
    /// use burn_cubequant::{Checkpoint, Stored};
    ///
    /// let mut fused = Checkpoint::new();
    /// fused.insert("qk.weight", Stored::Plain([[1f32, 2.], [3., 4.]].into()))?;
    /// assert_eq!(fused.split("qk", &["query", "key"])?.info("key.weight")?.shape, [1, 2]);
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::UnmatchedRule`], and [`Error::Tensor`] for outputs that do not divide so, a name
    /// that is taken, or a packed tensor that is reordered or transformed.
    pub fn split(mut self, layer: &str, parts: &[&str]) -> Result<Self> {
        rearrange::split(&mut self.0, layer, parts).map(|()| self)
    }

    /// Joins the tensors of a numbered list along a new first axis, as for a Hugging Face model's
    /// experts. `list` is the part of a dotted name before the number, which is dropped. Packed
    /// matrices stay packed.
    ///
    /// ```
    /// use burn_cubequant::{Checkpoint, Stored};
    ///
    /// let mut file = Checkpoint::new();
    /// file.insert("experts.0.up.weight", Stored::Plain([[1f32, 2.]].into()))?;
    /// file.insert("experts.1.up.weight", Stored::Plain([[3f32, 4.]].into()))?;
    /// assert_eq!(file.stacked("experts")?.info("experts.up.weight")?.shape, [2, 1, 2]);
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::UnmatchedRule`], [`Error::MissingTensor`] for a gap in the numbers, and
    /// [`Error::Tensor`] for a name that is taken, or a tensor whose shape or type differs from the
    /// first one's. That is also for packed ones that cannot share a matrix: act-order and
    /// transformed ones, and those with blocks that would span two experts.
    pub fn stacked(mut self, list: &str) -> Result<Self> {
        rearrange::stack(&mut self.0, list).map(|()| self)
    }

    /// Writes our own file if `path` ends in `.safetensors`, GGUF version 3 if in `.gguf`, and a
    /// compressed-tensors folder if it is a folder, ends in a separator or has no extension.
    ///
    /// A file at `path` is replaced once the new one is complete, unless this checkpoint reads from
    /// it. In a folder nothing is replaced. See [`save_over`](Self::save_over) for both. Memory holds
    /// at most one tensor.
    ///
    /// # Errors
    ///
    /// [`Error::Tensor`] for one that cannot be read or that the format cannot hold. [`Error::File`]
    /// for another extension, a folder whose files are in the way, or a failed write; its cause is
    /// [`Error::ReplacesInput`] if `path` leads to a file that the checkpoint was opened from.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<Saved> {
        self.save_with_progress(path, |_| {})
    }

    /// [`save`](Self::save), calling `on_progress` after each chunk that is written.
    ///
    /// # Errors
    ///
    /// Those of `save`.
    pub fn save_with_progress(
        &self,
        path: impl AsRef<Path>,
        mut on_progress: impl FnMut(SaveProgress<'_>) + Send,
    ) -> Result<Saved> {
        save::save(&self.0, path.as_ref(), false, &mut on_progress)
    }

    /// [`save_with_progress`](Self::save_with_progress) that may also replace the files of a folder,
    /// or the single file that the checkpoint was opened from. In a folder it removes the shards,
    /// the index and the quantization settings of the old weights.
    ///
    /// ```no_run
    /// let mut file = burn_cubequant::Checkpoint::open("model.gguf")?;
    /// file.set_metadata("general.name", "mine");
    /// file.save_over("model.gguf", |now| eprintln!("{} of {} bytes", now.written, now.total))?;
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of `save`. The files of a model's folder, and the shards, that the checkpoint was opened
    /// from are still refused.
    pub fn save_over(
        &self,
        path: impl AsRef<Path>,
        mut on_progress: impl FnMut(SaveProgress<'_>) + Send,
    ) -> Result<Saved> {
        save::save(&self.0, path.as_ref(), true, &mut on_progress)
    }

    /// For the command: refuses an `output` that would replace any file of `inputs`.
    #[doc(hidden)]
    pub fn check_keeps(&self, inputs: &[&Path], output: &Path) -> Result<()> {
        inputs::check_keeps(&self.0, inputs, output)
    }

    /// For the command: whether saving a folder copies the source's file at this relative path.
    #[doc(hidden)]
    pub fn is_side_file(path: &Path) -> bool {
        is_side_file(path)
    }

    /// For the command: removes what every save has written so far, and exits with `code`.
    #[doc(hidden)]
    pub fn abandon_saves(code: i32) -> ! {
        abandon_saves(code)
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.tensors()).finish()
    }
}
