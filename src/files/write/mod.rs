//! Saving a checkpoint in the format that a path names.

mod compressed;
mod contents;
mod folder;
mod gguf;
mod inputs;
mod output;
mod own;
mod stream;
mod unfinished;

use std::{
    collections::{BTreeMap, HashSet},
    path::Path,
};

use self::stream::{Encoder, Observer, Plan};
use super::{
    Checkpoint,
    entry::{Data, Entry},
    plain,
    safetensors::{self, Part},
};
use crate::{Error, Result, recipe::spared_notes};

/// How far saving has come.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct SaveProgress<'a> {
    /// The tensor that is being written.
    pub tensor: &'a str,
    /// The bytes of tensors so far.
    pub written: u64,
    /// All that there will be.
    pub total: u64,
}

/// What saving did.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Saved {
    /// The size of the file of tensors.
    pub bytes: u64,
    /// A sentence for each kind of tensor that the default scheme spared, and for each thing that
    /// the format could not take as it was asked for.
    pub notes: Vec<String>,
}

impl Checkpoint {
    /// Writes our own file if `path` ends in `.safetensors`, GGUF version 3 if in `.gguf`, and a
    /// compressed-tensors folder if it is a folder, ends in a separator or has no extension.
    ///
    /// An old file at `path` is replaced, and only by a whole new one. In a folder nothing is
    /// replaced; see [`save_over`](Self::save_over). Memory holds at most one tensor.
    ///
    /// # Errors
    ///
    /// [`Error::Tensor`] for one that cannot be read or that the format cannot hold, and
    /// [`Error::File`] for another extension, a folder whose files are in the way, or a failed
    /// write.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<Saved> {
        self.save_with_progress(path, |_| {})
    }

    /// [`save`](Self::save), calling `observer` after each piece.
    ///
    /// # Errors
    ///
    /// Those of `save`.
    pub fn save_with_progress(
        &self,
        path: impl AsRef<Path>,
        mut observer: impl FnMut(SaveProgress<'_>) + Send,
    ) -> Result<Saved> {
        self.write(path.as_ref(), false, &mut observer)
    }

    /// [`save_with_progress`](Self::save_with_progress) that may replace the files of a folder. It
    /// also removes the shards, the index and the quantization settings of the weights that were
    /// there.
    ///
    /// # Errors
    ///
    /// Those of `save`. The folder that the checkpoint was opened from is still refused.
    pub fn save_over(
        &self,
        path: impl AsRef<Path>,
        mut observer: impl FnMut(SaveProgress<'_>) + Send,
    ) -> Result<Saved> {
        self.write(path.as_ref(), true, &mut observer)
    }

    fn write(&self, path: &Path, may_replace: bool, observer: Observer<'_>) -> Result<Saved> {
        let mut notes = Vec::new();
        let is_folder = path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator);
        let extension = path.extension().map(|own| own.to_string_lossy().to_lowercase());
        let plan = match extension.as_deref() {
            Some("safetensors") => own::plan(self, &mut notes)?,
            Some("gguf") => gguf::plan(self, &mut notes)?,
            Some(other) if !is_folder => {
                let expected = "`.safetensors`, `.gguf`, or a folder with a `/` at its end";
                return Err(
                    Error::malformed("its name", expected, format!("`.{other}`")).of_file(path)
                );
            }
            _ => {
                let plan = folder::write(self, path, may_replace, &mut notes, observer)?;
                return Ok(self.saved(&plan, notes));
            }
        };
        unfinished::commit(&[plan.write(path, observer)?], &[])?;
        Ok(self.saved(&plan, notes))
    }

    /// A format may have taken a spared tensor in floats after all, and then says so itself.
    fn saved(&self, plan: &Plan, notes: Vec<String>) -> Saved {
        let packed = plan.tensors.iter().filter(|(entry, _)| entry.layout().is_some());
        let packed: HashSet<_> = packed.map(|(entry, _)| &entry.name).collect();
        let spared = self.spared.iter().filter(|(name, ..)| packed.contains(name));
        let spared =
            spared_notes(spared.map(|(name, scheme, reason)| (&name[..], scheme, *reason)));
        Saved { bytes: plan.length, notes: [spared, notes].concat() }
    }
}

/// A tensor as the formats of others take it: 16-bit floats are a type, not a scheme.
fn for_others(entry: &Entry, format: &str) -> Result<Entry> {
    let extras = &entry.extras;
    let lost = match () {
        () if extras.input.is_some() || extras.output.is_some() => Some("activation quantizers"),
        () if extras.adapter.is_some() => Some("an adapter; merge it first"),
        () if extras.swapped.is_some() => Some("a weight whose axes are swapped"),
        () if entry.is_reordered() => Some("reordered columns"),
        () if entry.transform().is_some() => {
            Some("a transform of its inputs; see `Recipe::folded_only`")
        }
        () => None,
    };
    if let Some(lost) = lost {
        return Err(cannot_hold(format, "a weight and no more", lost));
    }
    let half = entry.layout().and_then(|layout| {
        let types = [::safetensors::Dtype::F16, ::safetensors::Dtype::BF16];
        types.into_iter().find(|&dtype| plain::name(dtype) == layout.scheme().to_string())
    });
    Ok(match half {
        Some(dtype) => {
            unquantized(entry).unwrap_or(entry).derived(|source| Data::Decoded { source, dtype })
        }
        None => entry.clone(),
    })
}

/// The floats of a tensor that is yet to be quantized.
fn unquantized(entry: &Entry) -> Option<&Entry> {
    if let Data::Quantized { source, .. } = &entry.data { Some(source) } else { None }
}

fn cannot_hold(format: &str, expected: impl Into<String>, actual: impl Into<String>) -> Error {
    let actual = format!("{}; a `.safetensors` file holds that", actual.into());
    Error::malformed(format, expected, actual)
}

/// The keys whose values are text, which is all that safetensors has.
fn text_metadata(checkpoint: &Checkpoint) -> BTreeMap<String, String> {
    let keys = checkpoint.all_metadata();
    keys.filter_map(|(key, value)| Some((key.into(), value.as_str()?.into()))).collect()
}

/// The one part of a tensor that is not packed.
fn plain_part(entry: &Entry) -> Result<Vec<Part>> {
    let dtype = entry.dtype().ok_or_else(|| entry.unreadable())?;
    Ok(vec![Part::new(&entry.name, dtype, &entry.shape[..])])
}

fn safetensors_plan(
    tensors: Vec<(Entry, Vec<Part>)>,
    metadata: BTreeMap<String, String>,
    encode: Encoder,
    rows: usize,
) -> Result<Plan> {
    let parts: Vec<_> = tensors.iter().flat_map(|(_, parts)| parts).collect();
    let (header, places) = safetensors::header(&parts, metadata)?;
    let length = places.iter().map(|place| place.end).max().unwrap_or(header.len() as u64);
    let mut places = places.into_iter();
    let placed =
        |(entry, parts): (Entry, Vec<Part>)| (entry, places.by_ref().take(parts.len()).collect());
    let tensors = tensors.into_iter().map(placed).collect();
    Ok(Plan { header, tensors, length, encode, rows, takes_blocks: false })
}

/// The code words, and each part of the parameters, as bytes.
fn word_bytes(packed: &cubequant::Packed) -> [&[u8]; 4] {
    let ((codes, params), layout) = (packed.words(), packed.layout());
    let [scales, origins, outers] = layout.param_parts();
    let (scale_words, rest) = params.split_at(scales);
    let parts =
        [&codes[..layout.code_words()], scale_words, &rest[..origins], &rest[origins..][..outers]];
    parts.map(bytemuck::cast_slice)
}
