//! Tensors that are read, decoded or quantized only when they are needed, whatever their format.

mod chunks;
mod contents;
mod decoder;
mod derived;
mod entry;
mod extras;
mod rounder;
#[cfg(feature = "llm")]
mod rows;
mod stacked;
mod stored;

#[cfg(feature = "llm")]
pub use self::rows::{permuted_rows, renamed, unstacked};
pub use self::{
    chunks::{RowChunks, for_each_chunk},
    contents::{Contents, Spared},
    decoder::Decoder,
    derived::{packed_shape, quantized, rotated, some_rows, swapped_axes},
    entry::{Data, Entry, Repacked},
    extras::{Adapter, Extras, STATE, is_default},
    rounder::Rounder,
    stacked::stacked,
    stored::{Stored, TensorInfo, Weight, word_bytes},
};
