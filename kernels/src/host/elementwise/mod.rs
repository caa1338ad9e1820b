//! Quantize, dequantize, fake-quant and their gradients, on whole tensors.
//!
//! Rows are cut into tiles that stay in the first-level cache, and each task takes a range of tiles.

mod blockwise;
mod broadcast;
pub(super) mod choose;
pub(super) mod learned;
pub(super) mod read_qparams;
mod scan;
mod tile;
pub(super) mod tiling;
pub(super) mod work;
