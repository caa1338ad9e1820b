//! What the files of a model's folder are: weights, their settings, or side files.

use std::{
    fs,
    path::{Path, PathBuf},
};

use same_file::is_same_file;

use crate::{
    Checkpoint, Error, Result,
    files::{
        foreign::{CONFIG, OWN_FILES},
        shards::Shards,
        text::read_json,
    },
};

pub(super) const INDEX: &str = "model.safetensors.index.json";

const WEIGHT_ENDS: &str = ".index.json .safetensors .gguf .ggml .bpk .mpk .ckpt .h5 .keras \
    .msgpack .ot .onnx .onnx_data .onnx.data .tflite .pte .mlmodel .nemo .pdparams";
/// These hold anything, such as voices or a vocabulary, so only a word in the path marks weights.
const OTHER_ENDS: &str = ".bin .pt .pth .npz .pb .xml";
const WEIGHT_WORDS: &str = "model weight consolidated ggml optimizer";

pub(super) fn is_weights(path: &Path) -> bool {
    let path = path.to_string_lossy().to_lowercase();
    let ends_in = |ends: &str| ends.split(' ').any(|end| path.ends_with(end));
    ends_in(WEIGHT_ENDS)
        || (ends_in(OTHER_ENDS) && WEIGHT_WORDS.split(' ').any(|word| path.contains(word)))
}

/// The names of the files that say how a folder's weights are stored.
pub(super) fn settings() -> impl Iterator<Item = &'static str> {
    [CONFIG].into_iter().chain(OWN_FILES.iter().map(|own| own.0))
}

/// sentence-transformers keeps each later stage of a model in a folder such as `2_Dense`.
fn is_in_stage(path: &Path) -> bool {
    let first = path.iter().next().unwrap_or_default().to_string_lossy();
    first.split_once('_').is_some_and(|(number, _)| number.parse::<u8>().is_ok())
}

/// PEFT keeps an adapter's weights beside its settings, which are of no use alone.
fn is_adapter(path: &Path) -> bool {
    path.file_stem().is_some_and(|stem| stem == "adapter_model")
}

fn is_hidden(path: &Path) -> bool {
    path.iter().any(|name| name.as_encoded_bytes().starts_with(b"."))
}

pub(super) fn is_nested(path: &Path) -> bool {
    path.iter().count() > 1
}

impl Checkpoint {
    /// Whether a written folder takes along the file at this path in its source's folder.
    #[doc(hidden)]
    pub fn is_side_file(path: &Path) -> bool {
        let is_rewritten = is_weights(path) || settings().any(|name| path == Path::new(name));
        let is_other_model = is_nested(path) && is_in_stage(path) || is_adapter(path);
        !is_hidden(path) && (!is_rewritten || is_other_model)
    }
}

/// What comes before the numbers in `NAME-00001-of-00003.safetensors`.
pub(super) fn shard_stem(name: &str) -> Option<&str> {
    Shards::of(Path::new(name)).map(|(shards, _)| shards.name)
}

/// The shards that an index names, if it can be read.
pub(super) fn listed(index: &Path) -> Vec<String> {
    let index = read_json(index).unwrap_or_default();
    let shards = index["weight_map"].as_object().into_iter().flat_map(|own| own.values());
    let mut shards: Vec<_> = shards.filter_map(|shard| shard.as_str().map(String::from)).collect();
    shards.sort();
    shards.dedup();
    shards
}

/// The paths within `folder` of all but its folders and what is hidden. An `output` that lies
/// inside it is no part of it.
pub(super) fn walk(folder: &Path, output: &Path) -> Result<Vec<PathBuf>> {
    let (mut files, mut pending) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(inner) = pending.pop() {
        let here = folder.join(&inner);
        let failed = |error| Error::from(error).of_file(&here);
        for entry in fs::read_dir(&here).map_err(failed)? {
            let path = inner.join(entry.map_err(failed)?.file_name());
            let whole = folder.join(&path);
            let is = |other: &Path| other.is_dir() && is_same_file(&whole, other).unwrap_or(false);
            // A link may lead back to a folder that holds it.
            let is_loop = || {
                here.canonicalize().is_ok_and(|own| own.ancestors().any(is))
                    || inner.ancestors().any(|own| is(&folder.join(own)))
            };
            match () {
                () if is_hidden(&path) => {}
                () if !whole.is_dir() => files.push(path),
                () if is_loop() || (is(output) && !is_in_stage(&path)) => {}
                () => pending.push(path),
            }
        }
    }
    files.sort();
    Ok(files)
}
