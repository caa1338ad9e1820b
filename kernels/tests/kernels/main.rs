//! Holds the host's kernels and every runtime's equal to the reference.

#[macro_use]
mod backend;
mod attention;
mod bad_input;
#[cfg(feature = "vulkan")]
mod cooperative;
mod data;
mod elementwise;
mod experts;
mod formats;
mod fused;
mod ggml;
#[cfg(any(feature = "wgpu", feature = "cpu", feature = "cuda"))]
mod gptq;
mod groups;
#[cfg(feature = "cuda")]
mod hopper;
mod int8;
mod matmul;
mod one_row;
mod rules;
mod scheme;
#[cfg(any(feature = "wgpu", feature = "cuda"))]
mod strategies;
mod training;
mod views;
mod w8a8;
