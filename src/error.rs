//! What can be wrong with a call.

use std::{
    fmt, io,
    ops::Deref,
    path::{Path, PathBuf},
    sync::Arc,
};

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Bad input, or a device that cannot do what was asked. Messages may change between releases.
///
/// ```
/// use std::{error::Error as _, io};
///
/// let error = burn_cubequant::Checkpoint::open("missing.gguf").unwrap_err();
/// let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
/// assert_eq!(source.unwrap().kind(), io::ErrorKind::NotFound);
/// ```
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    /// A scheme, shape, type or parameter that the kernels do not take.
    #[error(transparent)]
    Kernel(#[from] cubequant::Error),

    /// One weight of a model is at fault.
    #[error("weight `{name}`: {cause}")]
    #[non_exhaustive]
    Weight { name: String, cause: Box<Error> },

    /// One quantizer of a model is at fault.
    #[error("quantizer `{name}`: {cause}")]
    #[non_exhaustive]
    Quantizer { name: String, cause: Box<Error> },

    /// An observer has seen no values.
    #[error(
        "expected a range, but it has seen no values; train or calibrate the model, and call a stock layer by `qforward`"
    )]
    Uncalibrated,

    /// There is nothing to train.
    #[error("expected at least one value, got shape {shape:?}")]
    #[non_exhaustive]
    Empty { shape: Vec<usize> },

    /// An option is out of range, or does not suit another.
    #[error("{setting}: expected {expected}, got {actual}")]
    #[non_exhaustive]
    Setting { setting: &'static str, expected: &'static str, actual: String },

    /// A weight, or all that an observer saw, holds NaN or an infinity.
    #[error("expected finite values, got NaN or an infinity")]
    NonFinite,

    /// Calibration met NaN or an infinity.
    #[error("calibration: expected finite activations, got NaN or an infinity")]
    NonFiniteActivations,

    /// No calibration batch depends on a layer.
    #[error("calibration: expected a batch that reaches it, got none; add one, or skip the layer")]
    Unreached,

    /// No choice of schemes is within a [`Budget`](crate::Budget).
    #[error("a budget of {limit} cannot be met: the least that its schemes allow is {least}")]
    #[non_exhaustive]
    Budget { limit: String, least: String },

    /// A weight is quantized already, or has another reparameterization, such as LoRA.
    #[error("expected a plain weight, got a `{found}` one; skip it, or `materialize` the model")]
    #[non_exhaustive]
    Reparameterized { found: String },

    /// A recipe gives two schemes to one shared weight.
    #[error("it gets `{scheme}`, but is tied to `{other}`, which gets `{other_scheme}`")]
    #[non_exhaustive]
    Tied { scheme: String, other: String, other_scheme: String },

    /// A rule of a recipe matches no weight.
    #[error("the rule for {rule} matches no weight; {}", nearest_names(nearest))]
    #[non_exhaustive]
    UnmatchedRule { rule: String, nearest: Vec<String> },

    /// A rule of a recipe matches only parameters whose axes are not known.
    #[error(
        "the rule for {rule} matches `{name}`, but no layer says which of its axes holds the inputs; {DECLARE}"
    )]
    #[non_exhaustive]
    Undeclared { rule: String, name: String },

    /// A recipe would leave the whole model as it is. `undeclared` has its bare parameters of two
    /// axes or more, largest first.
    #[error("the recipe quantizes nothing in this model{}", undeclared_names(undeclared))]
    #[non_exhaustive]
    NothingQuantized { undeclared: Vec<String> },

    /// A [`KvCache`](crate::KvCache) has no room for a sequence's new tokens. It is unchanged.
    #[error(
        "the cache is full: sequence {sequence} has {length} tokens of {capacity}, and {tokens} more came"
    )]
    #[non_exhaustive]
    CacheFull { sequence: usize, capacity: usize, length: usize, tokens: usize },

    /// Two operands are on different devices.
    #[error("{tensor}: expected a tensor on {expected}, got one on {actual}")]
    #[non_exhaustive]
    WrongDevice { tensor: &'static str, expected: String, actual: String },

    /// A backend is unknown, is not compiled in, or finds no adapter.
    #[error("backend `{backend}` is not available: {reason}")]
    #[non_exhaustive]
    Unavailable { backend: String, reason: String },

    /// One file or folder is at fault. If the system failed, `source()` is its [`io::Error`].
    #[error("{}: {cause}", path.display())]
    #[non_exhaustive]
    File { path: PathBuf, cause: Box<Error>, source: Option<IoError> },

    /// One tensor of a checkpoint is at fault.
    #[error("tensor `{name}`: {cause}")]
    #[non_exhaustive]
    Tensor { name: String, cause: Box<Error> },

    /// The system could not read or write, as on a full disk. `source()` is its [`io::Error`].
    #[error("{}", **source)]
    #[non_exhaustive]
    Io { kind: io::ErrorKind, source: IoError },

    /// Saving would replace a file that is an input. Nothing was written.
    #[error(
        "it would replace {}, a file of the input; name another output{}",
        input.display(),
        if *can_save_over { ", or replace it on purpose with `save_over`" } else { "" }
    )]
    #[non_exhaustive]
    ReplacesInput { input: PathBuf, can_save_over: bool },

    /// A file is damaged or of the wrong kind, or its format cannot hold what is to be written.
    #[error("{what}: expected {expected}, got {actual}")]
    #[non_exhaustive]
    Malformed { what: String, expected: String, actual: String },

    /// A header, a manifest, a recipe or a model's settings do not parse.
    #[error("invalid {what}: {reason}")]
    #[non_exhaustive]
    Syntax { what: &'static str, reason: String },

    /// A checkpoint lacks a tensor.
    #[error("expected a tensor `{name}`, got none{}", listed("; the nearest are", nearest))]
    #[non_exhaustive]
    MissingTensor { name: String, nearest: Vec<String> },

    /// A checkpoint has tensors that a model has no parameter for.
    #[error(
        "the model has no parameter{}; see `Checkpoint::without` and `NameMap::allow_unused`",
        listed(" for", names)
    )]
    #[non_exhaustive]
    UnusedTensors { names: Vec<String> },

    /// A tensor is of a type that is not implemented.
    #[error("expected a type that is implemented, got {found}")]
    #[non_exhaustive]
    UnknownType { found: String },

    /// A file was written by a later release.
    #[error("expected a manifest of version {newest} or less, got {found}; update burn-cubequant")]
    #[non_exhaustive]
    NewerVersion { found: u64, newest: u32 },
}

const DECLARE: &str = "declare its role with `Recipe::weight`, or make the field a `Weight`";

fn undeclared_names(names: &[String]) -> String {
    match names {
        [] => String::new(),
        _ => format!("{}; for each, {DECLARE}", listed(", as no known layer holds", names)),
    }
}

fn nearest_names(names: &[String]) -> String {
    match names {
        [] => "the model has no linear, embedding or convolution layer".into(),
        _ => listed("the nearest are", names),
    }
}

const SHOWN: usize = 3;

pub(crate) fn listed(start: &str, names: &[String]) -> String {
    match names.len() {
        0 => String::new(),
        1..=SHOWN => format!("{start} `{}`", names.join("`, `")),
        count => format!("{} and {} more", listed(start, &names[..SHOWN]), count - SHOWN),
    }
}

/// The names that come closest to matching `pattern`, by the edit distance of their dotted parts.
pub(crate) fn nearest<'a>(pattern: &str, names: impl Iterator<Item = &'a str>) -> Vec<String> {
    /// Keeps the search short, whatever names a file has.
    const LONGEST: usize = 256;
    let pattern = pattern.to_lowercase();
    let count = pattern.split('.').count();
    let distance = |name: &&str| {
        let name = name.to_lowercase();
        let parts: Vec<_> = name.split('.').collect();
        let counts = count.saturating_sub(1).clamp(1, parts.len())..=parts.len().min(count + 1);
        let runs = counts.flat_map(|count| parts.windows(count));
        runs.map(|run| strsim::osa_distance(&pattern, &run.join("."))).min()
    };
    let names = names.filter(|name| name.len().max(pattern.len()) <= LONGEST);
    let mut names: Vec<_> = names.take(1 << 14).collect();
    names.sort_by_cached_key(distance);
    names.into_iter().take(SHOWN).map(String::from).collect()
}

/// An [`io::Error`] that can be cloned and compared. It does not implement `Error` itself, so that
/// `source()` reaches through it and downcasts to `io::Error`.
#[derive(Debug, Clone)]
pub struct IoError(Arc<io::Error>);

impl Deref for IoError {
    type Target = io::Error;

    fn deref(&self) -> &io::Error {
        &self.0
    }
}

impl PartialEq for IoError {
    fn eq(&self, other: &Self) -> bool {
        self.to_string() == other.to_string()
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io { kind: error.kind(), source: IoError(Arc::new(error)) }
    }
}

impl Error {
    pub(crate) fn of_weight(self, name: &str) -> Self {
        Self::Weight { name: name.into(), cause: Box::new(self) }
    }

    /// An error that names a file or a tensor already stays as it is.
    pub(crate) fn of_tensor(self, name: &str) -> Self {
        match self {
            Self::File { .. } | Self::Tensor { .. } | Self::MissingTensor { .. } => self,
            _ => Self::Tensor { name: name.into(), cause: Box::new(self) },
        }
    }

    pub(crate) fn of_file(self, path: &Path) -> Self {
        let source = match &self {
            Self::File { .. } => return self,
            Self::Io { source, .. } => Some(source.clone()),
            _ => None,
        };
        Self::File { path: path.into(), cause: Box::new(self), source }
    }

    pub(crate) fn malformed(
        what: &str,
        expected: impl Into<String>,
        actual: impl Into<String>,
    ) -> Self {
        Self::Malformed { what: what.into(), expected: expected.into(), actual: actual.into() }
    }

    pub(crate) fn syntax(what: &'static str, reason: impl fmt::Display) -> Self {
        Self::Syntax { what, reason: reason.to_string() }
    }

    pub(crate) fn duplicate(name: &str) -> Self {
        Self::malformed("its name", "a unique one", "that of another tensor").of_tensor(name)
    }

    pub(crate) fn setting(setting: &'static str, expected: &'static str, actual: String) -> Self {
        Self::Setting { setting, expected, actual }
    }

    pub(crate) fn device(reason: impl fmt::Display) -> Self {
        cubequant::Error::device(reason).into()
    }
}

/// An [`Error`], with the model that was passed in, so that it is not lost. `Error::from` drops the
/// model, for an error type that must be `Sync`.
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
