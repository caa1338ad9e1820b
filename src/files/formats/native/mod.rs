//! Our own file: safetensors, with a manifest in its metadata.

mod manifest;
mod read;
mod write;

pub use self::{
    manifest::KEY,
    read::{check_no_parts, read_native},
    write::plan_native,
};
