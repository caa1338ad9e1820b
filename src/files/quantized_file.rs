//! Saving and loading as methods of a model.

use std::path::Path;

use burn::module::Module;

use super::{
    checkpoint::{Checkpoint, Saved},
    model::{NameMap, mark_transposed_in_burn, parameters},
};
use crate::{Rejected, Result};

/// Saving and loading as methods of every Burn module.
///
/// ```
/// use burn::{nn::LinearConfig, prelude::*};
/// use burn_cubequant::prelude::*;
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("layer.safetensors");
/// let init = || LinearConfig::new(64, 8).init(&Device::flex());
/// let (layer, _) = init().quantize(&Recipe::uniform("uint4-g32".parse()?))?;
/// layer.save_quantized(&path)?;
/// let loaded = init().load_quantized(&path)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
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
        mark_transposed_in_burn(&mut checkpoint.0, &parameters(self))?;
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
