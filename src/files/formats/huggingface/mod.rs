//! Model folders of Hugging Face's tools, and the ways in which those store quantized layers.

mod auto_round;
mod awq;
mod bitsandbytes;
mod codes;
mod compressed_tensors;
mod folder_files;
mod fp8;
mod gptq;
mod groups;
mod leftovers;
mod mlx;
mod modelopt;
mod mxfp4;
mod read;
mod scaled;
mod settings;
mod write;

#[cfg(all(feature = "llm", feature = "autodiff"))]
pub use self::folder_files::UNFINISHED;
#[cfg(feature = "llm")]
pub use self::write::check_folder;
pub use self::{
    compressed_tensors::plan_compressed_tensors,
    folder_files::{WEIGHTS, is_nested, is_side_file, is_weights, settings_files, walk},
    read::read_huggingface,
    settings::CONFIG,
    write::{files_replaced, write_folder},
};
