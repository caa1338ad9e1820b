//! The shapes and options of whole layers, on which all executors agree.

pub(crate) mod attention;
pub(crate) mod experts;
pub(crate) mod fused;
pub(crate) mod w8a8;
