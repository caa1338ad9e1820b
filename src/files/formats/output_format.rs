//! Which format a path asks for.

use std::path::{Path, is_separator};

use crate::{Error, Result};

/// A format that checkpoints are saved in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum OutputFormat {
    /// Our own file, which holds every scheme and transform.
    Safetensors,
    /// A file for llama.cpp.
    Gguf,
    /// A compressed-tensors folder for transformers.
    Folder,
}

impl OutputFormat {
    /// The format that [`Checkpoint::save`](crate::Checkpoint::save) writes to this path.
    ///
    /// ```
    /// use burn_cubequant::OutputFormat;
    ///
    /// assert_eq!(OutputFormat::of("model.gguf")?, OutputFormat::Gguf);
    /// assert_eq!(OutputFormat::of("model-1.5b/")?, OutputFormat::Folder);
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::File`] for a file with another extension.
    pub fn of(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let is_folder = path.is_dir() || path.to_string_lossy().ends_with(is_separator);
        match path.extension().map(|text| text.to_string_lossy().to_lowercase()).as_deref() {
            Some("safetensors") => Ok(Self::Safetensors),
            Some("gguf") => Ok(Self::Gguf),
            Some(other) if !is_folder => {
                let expected = "`.safetensors`, `.gguf`, or a folder with a `/` at its end";
                Err(Error::malformed("its name", expected, format!("`.{other}`")).of_file(path))
            }
            _ => Ok(Self::Folder),
        }
    }
}
