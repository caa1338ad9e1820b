//! The code that the examples, the benchmarks and the tests share.

pub mod llama;
pub mod memory;
pub mod method;
pub mod progress;
pub mod timing;
