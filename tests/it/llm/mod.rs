//! Language models, against what transformers gives for the tiny ones in `tests/owners/models`.

#[cfg(feature = "cli")]
mod commands;
mod logits;
mod opening;
mod sampling;
mod text;

use std::{
    fs,
    path::{Path, PathBuf},
};

use burn::prelude::*;
use burn_cubequant::{
    Checkpoint,
    llm::{CacheSchemes, Calls, Decoder, Generator, Model, Pretrained},
};
use serde_json::Value;
use tempfile::TempDir;

use crate::common::values;

/// The fixtures hold this many logits of each position.
const KEPT: usize = 32;
const TOKENS: usize = 24;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/owners/models").join(name)
}

fn json_file(name: &str) -> Value {
    serde_json::from_str(&fs::read_to_string(fixture(name)).unwrap()).unwrap()
}

fn open(name: &str) -> Pretrained {
    Pretrained::open(fixture(name)).unwrap()
}

/// A copy of a fixture, with another text in one file.
fn edited(name: &str, file: &str, text: impl ToString) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    fs::write(folder.path().join(file), text.to_string()).unwrap();
    folder
}

fn tokens() -> Vec<u32> {
    (0..TOKENS as u32).map(|index| (index * 37 + 11) % 320).collect()
}

fn token_tensor(device: &Device) -> Tensor<2, Int> {
    Tensor::from_data(TensorData::new(tokens(), [1, TOKENS]), device)
}

fn expected(name: &str, key: &str) -> Vec<f32> {
    let file = Checkpoint::open(fixture(name).join("expected.safetensors")).unwrap();
    file.decoder(key).unwrap().read(0..TOKENS * KEPT).unwrap().to_vec()
}

fn whole_logits(model: &Model, calls: Calls) -> Vec<f32> {
    let hidden = model.forward(token_tensor(&model.devices()[0]), calls);
    values(model.logits(hidden, calls).narrow(2, 0, KEPT))
}

fn generator(model: Model) -> Generator {
    Generator::new(Decoder::new(model).unwrap(), &CacheSchemes::default()).unwrap()
}

#[track_caller]
fn assert_within(tolerance: f32, actual: &[f32], expected: &[f32], case: &str) {
    assert_eq!(actual.len(), expected.len(), "{case}");
    for (index, (a, e)) in actual.iter().zip(expected).enumerate() {
        assert!((a - e).abs() <= tolerance, "{case}: [{index}] is {a}, expected {e}");
    }
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: burn_cubequant::Result<T>, words: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(words), "`{message}` lacks `{words}`");
}
