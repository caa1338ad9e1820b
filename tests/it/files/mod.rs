//! Saving, loading and trading files. Flex converts them, and every backend loads them.

mod bad_input;
#[cfg(feature = "cli")]
mod calibrated;
#[cfg(feature = "cli")]
mod command;
mod defaults;
mod exports;
mod faults;
mod from_reader;
mod fuzz;
mod gguf;
mod handmade;
#[cfg(feature = "cli")]
mod hub;
#[cfg(feature = "cli")]
mod mock_hub;
mod models;
mod native;
mod outputs;
mod owners;
mod readers;
mod rearrange;
mod recipes;
mod released;
mod steps;
#[cfg(feature = "cli")]
mod writing;

use std::{collections::BTreeMap, fmt::Display, fs, path::PathBuf};

use burn::prelude::*;
use burn_cubequant::{Checkpoint, Stored, cubequant::Packed};
use tempfile::TempDir;

use crate::common::{device, recipe};

/// A folder that lasts as long as the test.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path()).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// The bytes of every file under one of its folders, by their paths there.
    fn files(&self, folder: &str) -> BTreeMap<String, Vec<u8>> {
        let mut files = BTreeMap::new();
        for entry in fs::read_dir(self.path(folder)).unwrap().map(Result::unwrap) {
            let name = entry.file_name().into_string().unwrap();
            if entry.file_type().unwrap().is_dir() {
                let inner = self.files(&format!("{folder}/{name}")).into_iter();
                files.extend(inner.map(|(path, bytes)| (format!("{name}/{path}"), bytes)));
            } else {
                files.insert(name, fs::read(entry.path()).unwrap_or_default());
            }
        }
        files
    }

    /// A copy of the files of one of the owners' checkpoints.
    fn of_owner(name: &str) -> Self {
        let scratch = Self::new();
        for entry in fs::read_dir(owners::FOLDER.to_owned() + name).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), scratch.0.path().join(entry.file_name())).unwrap();
        }
        scratch
    }

    fn reopened(&self, checkpoint: &Checkpoint, name: &str) -> Checkpoint {
        checkpoint.save_over(self.path(name), |_| {}).unwrap();
        Checkpoint::open(self.path(name)).unwrap()
    }
}

fn checkpoint(tensors: &[(&str, &[usize], &[f32])]) -> Checkpoint {
    let mut checkpoint = Checkpoint::new();
    for &(name, shape, values) in tensors {
        checkpoint.insert(name, Stored::Plain(TensorData::new(values.to_vec(), shape))).unwrap();
    }
    checkpoint
}

fn quantized(floats: Checkpoint, scheme: &str) -> Checkpoint {
    floats.quantize(&recipe(scheme), &device("flex")).unwrap()
}

fn floats(checkpoint: &Checkpoint, name: &str) -> Vec<f32> {
    let decoder = checkpoint.decoder(name).unwrap();
    decoder.read(0..decoder.elements()).unwrap().into_owned()
}

fn packed(checkpoint: &Checkpoint, name: &str) -> Packed {
    match checkpoint.read(name).unwrap() {
        Stored::Packed(packed) => packed,
        other => panic!("{name} is {other:?}"),
    }
}

#[track_caller]
fn assert_says(message: impl Display, parts: &[&str]) {
    let message = message.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{parts:?} are not in: {message}");
}
