//! Between a Burn model and a checkpoint.

mod axes;
mod load;
mod names;
mod save;
mod slots;
mod sources;

use std::path::Path;

use burn::module::Module;

pub use self::names::NameMap;
use super::{Checkpoint, Saved};
use crate::{Rejected, Result};

/// Saving and loading as methods of every Burn module.
pub trait QuantizedFile: Module {
    /// Saves the model with its weights packed, with its ties, activation quantizers and adapters.
    /// `path` ends in `.safetensors`, or names another format of [`Checkpoint::save`].
    ///
    /// Once no weight is packed, as after [`Checkpoint::dequantize`], Burn's own store loads the file.
    ///
    /// # Errors
    ///
    /// Those of [`Checkpoint::from_model`] and [`Checkpoint::save`].
    fn save_quantized(&self, path: impl AsRef<Path>) -> Result<Saved> {
        let mut checkpoint = Checkpoint::from_model(self, &NameMap::new())?;
        axes::note_turned(&mut checkpoint, &slots::slots(self))?;
        checkpoint.save(path)
    }

    /// Loads such a file into a model that is fresh from its `init`. Burn makes a parameter only
    /// when it is first read, so the float weights never exist.
    ///
    /// # Errors
    ///
    /// Those of [`Checkpoint::open`] and [`Checkpoint::load`].
    fn load_quantized(self, path: impl AsRef<Path>) -> Result<Self, Rejected<Self>> {
        match Checkpoint::open(path) {
            Ok(checkpoint) => checkpoint.load(self, &NameMap::new()),
            Err(error) => Err(Rejected::new(error, self)),
        }
    }
}

impl<M: Module> QuantizedFile for M {}
