//! A Llama-style language model: in stock layers, fused for decoding, and generating text.

mod decoder;
mod generate;
mod model;

pub use self::{
    decoder::Decoder,
    generate::{CacheSchemes, Generator},
    model::{Calls, Llama, LlamaConfig},
};
