//! From an argument to a local path, with only those files of a hub model that the job reads.

use std::path::{Path, PathBuf};

use anyhow::Result;
use burn_cubequant::{
    Checkpoint,
    llm::{Pretrained, SIDE_FILES},
};
use cubequant_hub::{find, find_with};

/// What a reader needs beside the weights.
const SETTINGS: [&str; 4] =
    ["config.json", "quantize_config.json", "quant_config.json", "hf_quant_config.json"];

pub fn weights(name: &Path) -> Result<PathBuf> {
    find(name, &SETTINGS)
}

/// The weights and the tokenizer, and if `is_whole` all that an output folder copies.
pub fn model(name: &Path, is_whole: bool) -> Result<PathBuf> {
    find_with(name, &|file| {
        SETTINGS.contains(&file)
            || SIDE_FILES.contains(&file)
            || is_whole && Checkpoint::is_side_file(file.as_ref())
    })
}

pub fn open_model(name: &Path) -> Result<Pretrained> {
    Ok(Pretrained::open(model(name, false)?)?)
}
