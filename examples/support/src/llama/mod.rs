//! A Llama-style language model: in stock layers, fused for decoding, and generating text.

mod decoder;
mod generate;
mod model;
pub mod names;
mod random;

pub use self::{
    decoder::Decoder,
    generate::{CacheSchemes, Generator},
    model::{Calls, Llama, LlamaConfig},
    random::random,
};
