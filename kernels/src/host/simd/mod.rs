//! Vector operations, and the means to compile a loop for each instruction set and format.

pub(crate) mod lanes;
pub(crate) mod levels;
pub(crate) mod specialize;
pub(crate) mod transpose;
#[cfg(target_arch = "wasm32")]
mod wasm;
