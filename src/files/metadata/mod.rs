//! A file's metadata. Every format keeps it in GGUF's encoding, which is the richest.

mod cursor;
mod keys;
mod value;

pub use self::{
    cursor::Cursor,
    keys::{Keys, read_key, read_keys, write_key},
    value::Metadata,
};
