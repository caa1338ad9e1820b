//! The kernels that visit each value once: quantize, dequantize, fake-quant and their gradients.

pub(crate) mod choose;
pub(crate) mod dequantize;
pub(crate) mod histogram;
pub(crate) mod learned;
pub(crate) mod param_floats;
pub(crate) mod quantize;
