//! GGUF, the format of llama.cpp.

mod choose_types;
mod llama_cpp;
mod read;
mod split;
mod types;
mod write;
mod write_metadata;

pub use self::{read::MAGIC, split::read_gguf, write::plan_gguf};
