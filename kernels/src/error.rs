//! What can be wrong with a call.

use std::fmt::Display;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Bad input, or a device that cannot do what was asked.
///
/// A `tensor` field names the argument at fault, such as `"input"` or `"scales"`.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    /// A scheme's name does not parse, or its options contradict each other.
    #[error("scheme `{name}`: {reason}")]
    #[non_exhaustive]
    Scheme { name: String, reason: String },

    /// A scheme needs an axis that the tensor does not have.
    #[error("scheme `{scheme}` needs a tensor with an axis {axis}, got shape {shape:?}")]
    #[non_exhaustive]
    Axis { scheme: String, axis: usize, shape: Vec<usize> },

    /// A given scale or offset is not one that the scheme can store.
    #[error("{tensor}[{index}]: expected a finite value from {min:e} to {max:e}, got {value:e}")]
    #[non_exhaustive]
    Scale { tensor: &'static str, index: usize, value: f32, min: f32, max: f32 },

    /// A value is past what a scheme's largest scale can reach.
    #[error("expected values within ±{limit:e}, which `{scheme}` can hold, got {value:e}")]
    #[non_exhaustive]
    Range { scheme: String, limit: f32, value: f32 },

    /// A code, zero point or row index is outside its range.
    #[error("{tensor}[{index}]: expected a value from {min} to {max}, got {value}")]
    #[non_exhaustive]
    OutOfRange { tensor: &'static str, index: usize, value: i64, min: i64, max: i64 },

    /// A buffer has the wrong number of elements.
    #[error("{tensor}: expected {expected} elements, got {actual}")]
    #[non_exhaustive]
    Length { tensor: &'static str, expected: usize, actual: usize },

    /// A tensor has the wrong shape.
    #[error("{tensor}: expected shape {expected}, got {actual:?}")]
    #[non_exhaustive]
    Shape { tensor: &'static str, expected: String, actual: Vec<usize> },

    /// The operation, or the device, does not take this element type.
    #[error("{tensor}: expected {expected}, got {actual}")]
    #[non_exhaustive]
    UnsupportedType { tensor: &'static str, expected: String, actual: String },

    /// A tensor is past a limit of the kernels or of the device.
    #[error("{tensor}: the limit is {limit} {unit}, got {actual}")]
    #[non_exhaustive]
    TooLarge { tensor: &'static str, unit: &'static str, limit: u128, actual: u128 },

    /// A reshape or slice would need scales that the packed tensor does not have.
    #[error(
        "cannot {operation} a packed tensor of shape {shape:?} in blocks of {block:?}: {reason}"
    )]
    #[non_exhaustive]
    View { operation: &'static str, shape: Vec<usize>, block: Vec<usize>, reason: String },

    /// A comparison of [`testing`](crate::testing) failed.
    #[error("actual[{index}]: expected {expected:e} within {budget:e}, got {actual:e}")]
    #[non_exhaustive]
    Mismatch { index: usize, actual: f32, expected: f32, budget: f32 },

    /// The runtime failed.
    #[error("the device failed: {reason}")]
    #[non_exhaustive]
    Device { reason: String },
}

impl Error {
    /// An [`Error::Device`], for a failure of the runtime around a kernel of your own.
    pub fn device(reason: impl Display) -> Self {
        Self::Device { reason: reason.to_string() }
    }
}

/// For `burn-cubequant`, which cannot name the variants' fields.
#[doc(hidden)]
impl Error {
    pub fn scheme(name: String, reason: String) -> Self {
        Self::Scheme { name, reason }
    }

    pub fn shape(tensor: &'static str, expected: String, actual: &[usize]) -> Self {
        Self::Shape { tensor, expected, actual: actual.to_vec() }
    }

    pub fn unsupported_type(tensor: &'static str, expected: &str, actual: &str) -> Self {
        Self::UnsupportedType { tensor, expected: expected.into(), actual: actual.into() }
    }

    pub fn too_large(tensor: &'static str, unit: &'static str, limit: u128, actual: u128) -> Self {
        Self::TooLarge { tensor, unit, limit, actual }
    }

    pub fn length(tensor: &'static str, expected: usize, actual: usize) -> Self {
        Self::Length { tensor, expected, actual }
    }

    pub fn out_of_range(
        tensor: &'static str,
        index: usize,
        value: i64,
        (min, max): (i64, i64),
    ) -> Self {
        Self::OutOfRange { tensor, index, value, min, max }
    }
}

pub(crate) fn check_length(tensor: &'static str, expected: usize, actual: usize) -> Result<()> {
    if expected == actual { Ok(()) } else { Err(Error::Length { tensor, expected, actual }) }
}

pub(crate) fn check_capacity(tensor: &'static str, expected: usize, actual: usize) -> Result<()> {
    check_length(tensor, expected, actual.min(expected))
}

pub(crate) fn check_range(
    tensor: &'static str,
    index: usize,
    value: i64,
    (min, max): (i64, i64),
) -> Result<()> {
    if (min..=max).contains(&value) {
        Ok(())
    } else {
        Err(Error::OutOfRange { tensor, index, value, min, max })
    }
}
