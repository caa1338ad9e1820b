//! The safetensors container: a length, a JSON header, and the tensors' bytes.
//!
//! The `safetensors` crate is not used for this: its errors say too little about what is wrong with
//! a file, and its writer needs each tensor whole in memory.

mod read;
mod tensor_set;
mod write;

pub use self::{
    read::read_safetensors,
    tensor_set::{PackedHeader, RawTensor, SCALE_TYPES, TensorSet, Words},
    write::{EntryParts, Part, safetensors_plan},
};
