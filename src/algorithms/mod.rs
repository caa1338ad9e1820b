//! Better ways to quantize one matrix than rounding to nearest. Each has a row for each output, in
//! `f32`, and the work is in tensor operations on its device.

pub(crate) mod allocate;
mod cholesky;
#[cfg(feature = "autodiff")]
pub(crate) mod descent;
pub(crate) mod factor;
mod floats;
pub(crate) mod gptq;
mod grid;
mod panel_rounding;
pub(crate) mod scaling;
pub(crate) mod search;
pub(crate) mod statistics;
pub(crate) mod transform;

pub(crate) use self::floats::{
    check_finite, dense, download, kl_terms, select_rows, total, upload,
};
