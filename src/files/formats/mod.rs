//! A reader and a writer for each format. A writer only makes a [`plan::Plan`], which does the writing.

pub mod burn_store;
mod export;
pub mod gguf;
pub mod huggingface;
pub mod native;
pub mod output_format;
pub mod plan;
pub mod safetensors;
