//! Threads and memory.

pub(crate) mod memory;
pub(crate) mod pool;
