//! Language models: opening, running, measuring and talking to them. It needs the `llm` feature.
//!
//! A [`Pretrained`] loads a [`Model`] of stock layers, which can be quantized and trained. A
//! [`Decoder`] is that model fused for inference, a [`Generator`] adds its cache, and a [`Chat`]
//! its tokenizer. The manual's page is "Language models".

mod architectures;
mod block;
mod chat;
mod config;
mod decoder;
mod experts;
mod export;
mod fields;
mod generator;
mod model;
mod names;
mod perplexity;
mod pre_tokenizers;
mod pretrained;
#[cfg(feature = "autodiff")]
mod quantize;
mod rotations;
mod sampler;
mod tokenizer;

#[cfg(feature = "autodiff")]
pub use self::quantize::{TextCalibration, TextMethod};
pub use self::{
    architectures::Architecture,
    block::{Block, Calls},
    chat::{Chat, Ending, Reply},
    config::{Config, ExpertsConfig},
    decoder::Decoder,
    experts::Experts,
    export::Export,
    generator::{CacheSchemes, Generator},
    model::Model,
    perplexity::{Divergence, Estimate, Quality, Runner, perplexity},
    pretrained::{Pretrained, SIDE_FILES},
    sampler::{Sampler, Sampling},
    tokenizer::{Message, Tokenizer, read_text},
};
