//! Tensors that are read, decoded or quantized only when they are needed, whatever their format.

mod chunks;
mod contents;
mod decoder;
mod derived;
mod entry;
mod extras;
mod stacked;
mod stored;

pub use self::{
    chunks::{RowChunks, for_each_chunk},
    contents::{Contents, Spared},
    decoder::Decoder,
    derived::{packed_shape, quantized, some_rows, swapped_axes},
    entry::{Data, Entry},
    extras::{Adapter, Extras, STATE, is_default},
    stacked::stacked,
    stored::{Stored, TensorInfo, Weight, word_bytes},
};
