//! A checkpoint is read as the model that it is, or refused.

mod burn_store;
mod decoded;
mod methods;
mod settings;
mod shards;
mod tensors;

use std::fs;

use burn_cubequant::{Checkpoint, Result};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::Value;

use super::Scratch;

/// A name, a type, a shape and bytes.
type Raw<'a> = (&'a str, Dtype, &'a [usize], &'a [u8]);

fn file(tensors: &[Raw<'_>]) -> Vec<u8> {
    let views = tensors.iter().map(|&(name, dtype, shape, bytes)| {
        (name, TensorView::new(dtype, shape.to_vec(), bytes).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

/// A model's folder.
impl Scratch {
    fn of_model(config: &Value, tensors: &[Raw<'_>]) -> Self {
        let scratch = Self::new();
        scratch.write("config.json", config.to_string());
        scratch.write("model.safetensors", file(tensors));
        scratch
    }

    fn open(&self) -> Result<Checkpoint> {
        Checkpoint::open(self.path(""))
    }

    fn edited(self, name: &str, edit: impl FnOnce(&mut Value)) -> Self {
        let mut value = serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap();
        edit(&mut value);
        self.write(name, value.to_string());
        self
    }

    fn with_tensor(self, added: Raw<'_>) -> Self {
        let bytes = fs::read(self.path("model.safetensors")).unwrap();
        let old = SafeTensors::deserialize(&bytes).unwrap().tensors();
        let old =
            old.iter().map(|(name, view)| (&name[..], view.dtype(), view.shape(), view.data()));
        self.write("model.safetensors", file(&Vec::from_iter(old.chain([added]))));
        self
    }
}
