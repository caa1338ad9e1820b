//! Named tensors and metadata, whichever file they came from or go to.

use std::{
    collections::HashMap,
    fmt,
    path::{Path, PathBuf},
};

use super::{
    Decoder, Metadata, Stored, TensorInfo, checked_elements, entry::Entry, gguf::Keys, open::open,
};
use crate::{Error, Recipe, Result, error::nearest};

/// Named tensors, packed or not, and metadata.
///
/// It holds no values of a file or a model: each tensor is read, and quantized or decoded if that
/// was asked, when it is needed.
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
pub struct Checkpoint {
    pub(super) entries: Vec<Entry>,
    places: HashMap<String, usize>,
    pub(super) metadata: Keys,
    pub(super) recipe: Option<Recipe>,
    /// Each tensor that the default scheme spared, with its own scheme and the reason.
    pub(super) spared: Vec<(String, cubequant::Scheme, &'static str)>,
    /// Whether a model that loads it takes its float types.
    pub(super) keeps_types: bool,
    /// What was opened, for errors.
    path: Option<PathBuf>,
    /// Where its `config.json` and its tokenizer are.
    pub(super) folder: Option<PathBuf>,
}

impl Checkpoint {
    /// One with no tensors.
    pub fn new() -> Self {
        Self::default()
    }

    /// Maps a safetensors or GGUF file, or a model's folder, and reads its headers. Quantized layers
    /// of compressed-tensors, GPTQ, AWQ, MLX and bitsandbytes become packed tensors. The linear layers
    /// of a file of Burn's store get their outputs first.
    ///
    /// No program may change the files in place while the checkpoint lives. Saving over them is safe.
    ///
    /// # Errors
    ///
    /// [`Error::File`], with what is wrong inside it. That includes a quantization setting that is
    /// not implemented, an unknown tensor beside a quantized one, and a missing shard.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Ok(Self { path: Some(path.into()), ..open(path).map_err(|error| error.of_file(path))? })
    }

    /// Its tensors, in the order of the file.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = TensorInfo> {
        self.entries.iter().map(Entry::info)
    }

    /// One of them.
    ///
    /// # Errors
    ///
    /// [`Error::MissingTensor`].
    pub fn info(&self, name: &str) -> Result<TensorInfo> {
        self.entry(name).map(Entry::info)
    }

    /// Reads a tensor as it is stored. Floats of 8 bits, which Burn lacks, come as `f32`.
    ///
    /// # Errors
    ///
    /// [`Error::MissingTensor`], and [`Error::Tensor`] for a type that is not implemented or a scale
    /// that is not finite.
    pub fn read(&self, name: &str) -> Result<Stored> {
        self.entry(name)?.read().map_err(|error| error.of_tensor(name))
    }

    /// Readies a tensor for reading as floats.
    ///
    /// # Errors
    ///
    /// Those of [`read`](Self::read).
    pub fn decoder(&self, name: &str) -> Result<Decoder> {
        Decoder::new(self.entry(name)?).map_err(|error| error.of_tensor(name))
    }

    /// Adds a tensor.
    ///
    /// # Errors
    ///
    /// [`Error::Tensor`] for a name that is taken, and for a tensor that no file could hold.
    pub fn insert(&mut self, name: &str, tensor: Stored) -> Result<()> {
        let checked = |entry: Entry| checked_elements(&entry.shape).map(|_| entry);
        let entry = Entry::stored(name, tensor).and_then(checked);
        self.push(entry.map_err(|error| error.of_tensor(name))?)
    }

    /// The value of a key of the metadata.
    pub fn metadata(&self, key: &str) -> Option<&Metadata> {
        self.all_metadata().find(|own| own.0 == key).map(|own| own.1)
    }

    /// Every key and value, in the order of the file.
    pub fn all_metadata(&self) -> impl ExactSizeIterator<Item = (&str, &Metadata)> {
        self.metadata.iter().map(|(key, value)| (&key[..], value))
    }

    /// Adds a key, or gives it another value.
    pub fn set_metadata(&mut self, key: &str, value: impl Into<Metadata>) {
        match self.metadata.iter_mut().find(|own| own.0 == key) {
            Some(own) => own.1 = value.into(),
            None => self.metadata.push((key.into(), value.into())),
        }
    }

    /// The recipe that it was quantized by, if that is known and was only one.
    pub fn recipe(&self) -> Option<&Recipe> {
        self.recipe.as_ref()
    }

    pub(super) fn push(&mut self, entry: Entry) -> Result<()> {
        if self.places.contains_key(&entry.name) {
            return Err(Error::duplicate(&entry.name));
        }
        self.places.insert(entry.name.clone(), self.entries.len());
        self.entries.push(entry);
        Ok(())
    }

    pub(super) fn take_entries(&mut self) -> Vec<Entry> {
        self.places.clear();
        std::mem::take(&mut self.entries)
    }

    pub(super) fn find(&self, name: &str) -> Option<&Entry> {
        self.places.get(name).map(|&place| &self.entries[place])
    }

    pub(super) fn place(&self, name: &str) -> Result<usize> {
        self.places.get(name).copied().ok_or_else(|| {
            let nearest = nearest(name, self.entries.iter().map(|entry| &entry.name[..]));
            Error::MissingTensor { name: name.into(), nearest }
        })
    }

    pub(super) fn entry(&self, name: &str) -> Result<&Entry> {
        self.place(name).map(|place| &self.entries[place])
    }

    /// Names the file that an error is about.
    pub(super) fn locate(&self, error: Error) -> Error {
        self.path.iter().fold(error, |error, path| error.of_file(path))
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.tensors()).finish()
    }
}
