//! Model folders of Hugging Face's tools, and the ways in which those store quantized layers.

mod awq;
mod bitsandbytes;
mod codes;
mod compressed_tensors;
mod folder_files;
mod gptq;
mod groups;
mod leftovers;
mod mlx;
mod read;
mod settings;
mod write;

pub use self::{
    folder_files::{WEIGHTS, is_nested, is_side_file, is_weights, settings_files, walk},
    read::read_huggingface,
    settings::CONFIG,
    write::{files_replaced, write_folder},
};
