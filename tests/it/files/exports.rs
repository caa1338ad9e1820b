//! What we write for llama.cpp and for transformers. `tests/owners` runs it in those programs.

mod llama_cpp;
mod transformers;
