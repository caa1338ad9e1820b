//! GGUF, the format of llama.cpp.

mod choose_types;
mod llama_cpp;
mod mix;
mod mix_types;
mod read;
mod repack;
mod repacked_types;
mod split;
mod types;
mod write;
mod write_metadata;

#[cfg(feature = "llm")]
pub use self::{llama_cpp::may_quantize, write_metadata::FILE_TYPE};
pub use self::{
    mix::Mix, mix_types::MixModel, read::MAGIC, split::read_gguf, write::plan_gguf,
    write_metadata::architecture,
};
