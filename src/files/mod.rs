//! Reading, converting and writing files of tensors.
//!
//! From the top down: `checkpoint` is the public API, `model` moves tensors in and out of Burn
//! modules, `formats` has the readers and writers, and `tensors` is the lazy form that all share.

mod checkpoint;
mod disk;
mod formats;
mod metadata;
mod model;
mod names;
mod plain;
mod quantized_file;
mod recipe_file;
mod tensors;

#[cfg(all(feature = "llm", feature = "autodiff"))]
pub(crate) use self::formats::huggingface::UNFINISHED;
pub use self::{
    checkpoint::{Checkpoint, Saved},
    formats::{gguf::Mix, output_format::OutputFormat, plan::SaveProgress},
    metadata::Metadata,
    model::NameMap,
    quantized_file::QuantizedFile,
    tensors::{Decoder, Stored, TensorInfo},
};
#[cfg(feature = "llm")]
pub(crate) use self::{
    checkpoint::{Translated, resolve, save},
    disk::{parse_json, read_text},
    formats::gguf::{FILE_TYPE, MixModel, may_quantize},
    metadata::Keys,
    tensors::{Contents, Entry, permuted_rows, renamed, unstacked},
};
