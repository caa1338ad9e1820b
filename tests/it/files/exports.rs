//! What we write for llama.cpp and for transformers. `tests/owners` runs it in those programs.

#[cfg(feature = "llm")]
mod language_models;
mod llama_cpp;
mod mixes;
#[cfg(feature = "llm")]
mod tiny_model;
mod transformers;
#[cfg(feature = "llm")]
mod vocabularies;
