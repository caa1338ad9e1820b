//! What can be wrong with a call.

use std::fmt;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Bad input, or a device that cannot do what was asked.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    /// A scheme, shape, type or parameter that the kernels do not take.
    #[error(transparent)]
    Kernel(#[from] cubequant::Error),

    /// One weight of a model is at fault.
    #[error("weight `{name}`: {cause}")]
    Weight { name: String, cause: Box<Error> },

    /// One quantizer of a model is at fault.
    #[error("quantizer `{name}`: {cause}")]
    Quantizer { name: String, cause: Box<Error> },

    /// An observer has seen no values.
    #[error(
        "expected a range, but it has seen no values; train or calibrate the model, and call a stock layer by `qforward`"
    )]
    Uncalibrated,

    /// There is nothing to train.
    #[error("expected at least one value, got shape {shape:?}")]
    Empty { shape: Vec<usize> },

    /// An option is out of range, or does not suit another.
    #[error("{setting}: expected {expected}, got {actual}")]
    Setting { setting: &'static str, expected: &'static str, actual: String },

    /// A weight, or all that an observer saw, holds NaN or an infinity.
    #[error("expected finite values, got NaN or an infinity")]
    NonFinite,

    /// A weight is quantized already, or has another reparameterization, such as LoRA.
    #[error("expected a plain weight, got a `{found}` one; skip it, or `materialize` the model")]
    Reparameterized { found: String },

    /// A recipe gives two schemes to one shared weight.
    #[error("it gets `{scheme}`, but is tied to `{other}`, which gets `{other_scheme}`")]
    Tied { scheme: String, other: String, other_scheme: String },

    /// A rule of a recipe matches no weight.
    #[error("the rule for {rule} matches no weight; {}", nearest_names(nearest))]
    UnmatchedRule { rule: String, nearest: Vec<String> },

    /// Two operands are on different devices.
    #[error("{tensor}: expected a tensor on {expected}, got one on {actual}")]
    WrongDevice { tensor: &'static str, expected: String, actual: String },

    /// A backend is unknown, is not compiled in, or finds no adapter.
    #[error("backend `{backend}` is not available: {reason}")]
    Unavailable { backend: String, reason: String },
}

fn nearest_names(names: &[String]) -> String {
    match names {
        [] => "the model has no linear, embedding or convolution layer".into(),
        _ => format!("the nearest are `{}`", names.join("`, `")),
    }
}

impl Error {
    pub(crate) fn of_weight(self, name: &str) -> Self {
        Self::Weight { name: name.into(), cause: Box::new(self) }
    }

    pub(crate) fn setting(setting: &'static str, expected: &'static str, actual: String) -> Self {
        Self::Setting { setting, expected, actual }
    }

    pub(crate) fn device(reason: impl fmt::Display) -> Self {
        cubequant::Error::Device { reason: reason.to_string() }.into()
    }
}

/// An [`Error`], with the model that was passed in, so that it is not lost.
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Rejected<M> {
    /// What was wrong.
    pub error: Error,
    /// The model. It is unchanged, unless the device failed midway; then some weights are packed.
    pub model: Box<M>,
}

impl<M> Rejected<M> {
    pub(crate) fn new(error: Error, model: M) -> Self {
        Self { error, model: Box::new(model) }
    }
}

impl<M> fmt::Debug for Rejected<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rejected").field("error", &self.error).finish_non_exhaustive()
    }
}

impl<M> From<Rejected<M>> for Error {
    fn from(rejected: Rejected<M>) -> Self {
        rejected.error
    }
}
