//! compressed-tensors, the format of llm-compressor, which is the one that we also write.

mod architectures;
mod experts;
mod read;
mod read_config;
mod roles;
mod storage;
mod targets;
mod write;
mod write_config;

pub use self::{read::read_compressed_tensors, write::plan_compressed_tensors};
