//! What the files of a model's folder are: weights, their settings, or side files.

use std::{
    fs,
    path::{Path, PathBuf},
};

use same_file::is_same_file;

use super::settings::{CONFIG, SETTINGS_FILES};
use crate::{Error, Result};

pub const WEIGHTS: &str = "model.safetensors";
/// The extension of the folder that holds a calibration's progress.
pub const UNFINISHED: &str = "unfinished";
pub const INDEX: &str = "model.safetensors.index.json";

const WEIGHT_ENDS: &str = ".index.json .safetensors .gguf .ggml .bpk .mpk .ckpt .h5 .keras \
    .msgpack .ot .onnx .onnx_data .onnx.data .tflite .pte .mlmodel .nemo .pdparams";
/// Files with these extensions may hold anything, such as voices or a vocabulary, so they count as
/// weights only if their path has one of `WEIGHT_WORDS`.
const OTHER_ENDS: &str = ".bin .pt .pth .npz .pb .xml";
const WEIGHT_WORDS: &str = "model weight consolidated ggml optimizer";

pub fn is_weights(path: &Path) -> bool {
    let path = path.to_string_lossy().to_lowercase();
    let ends_in = |ends: &str| ends.split(' ').any(|end| path.ends_with(end));
    ends_in(WEIGHT_ENDS)
        || (ends_in(OTHER_ENDS) && WEIGHT_WORDS.split(' ').any(|word| path.contains(word)))
}

/// The names of the files that say how a folder's weights are stored.
pub fn settings_files() -> impl Iterator<Item = &'static str> {
    // auto-round writes a copy of the settings in `config.json`, which no loader reads.
    [CONFIG, "quantization_config.json"].into_iter().chain(SETTINGS_FILES.iter().map(|file| file.0))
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

pub fn is_nested(path: &Path) -> bool {
    path.iter().count() > 1
}

/// Whether a file of the source folder, at this relative path, is copied into a saved folder.
pub fn is_side_file(path: &Path) -> bool {
    let is_rewritten = is_weights(path) || settings_files().any(|name| path == Path::new(name));
    let is_other_model = is_nested(path) && is_in_stage(path) || is_adapter(path);
    !is_hidden(path) && (!is_rewritten || is_other_model)
}

/// The relative paths of all files under `folder` that are not hidden, leaving out the folder
/// `output` and calibrations' work folders.
pub fn walk(folder: &Path, output: &Path) -> Result<Vec<PathBuf>> {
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
                here.canonicalize().is_ok_and(|real| real.ancestors().any(is))
                    || inner.ancestors().any(|ancestor| is(&folder.join(ancestor)))
            };
            match () {
                () if is_hidden(&path) => {}
                () if !whole.is_dir() => files.push(path),
                () if path.extension().is_some_and(|end| end == UNFINISHED) => {}
                () if is_loop() || (is(output) && !is_in_stage(&path)) => {}
                () => pending.push(path),
            }
        }
    }
    files.sort();
    Ok(files)
}
