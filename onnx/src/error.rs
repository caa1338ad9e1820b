//! Why an import fails.

use std::{fmt, path::PathBuf};

use onnx_ir::NodeProto;

/// The result of an import.
pub type Result<T> = std::result::Result<T, Error>;

/// Why an import failed. Its `Debug` form is its message, since that is what a build script prints.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    #[error("{}: {source}", path.display())]
    Io {
        /// The file.
        path: PathBuf,
        /// The cause.
        source: std::io::Error,
    },
    /// The file breaks ONNX's rules.
    #[error("`{name}` is malformed: expected {expected}, found {actual}")]
    Malformed {
        /// The file, node or tensor.
        name: String,
        /// What it should have been.
        expected: String,
        /// What it was.
        actual: String,
    },
    /// A node is valid, but cannot be imported.
    #[error("cannot import the {operator} node `{node}`: {reason}")]
    Unsupported {
        /// Its name, or else that of its first output.
        node: String,
        /// Its operator.
        operator: String,
        /// What is missing.
        reason: String,
    },
    /// burn-onnx refused the rest of the graph.
    #[error("burn-onnx failed: {0}")]
    Generator(String),
    /// The weights could not be saved.
    #[error(transparent)]
    Weights(#[from] burn_cubequant::Error),
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error {
    pub(crate) fn io(path: impl Into<PathBuf>) -> impl FnOnce(std::io::Error) -> Self {
        |source| Self::Io { path: path.into(), source }
    }

    pub(crate) fn malformed(name: &str, expected: impl ToString, actual: impl ToString) -> Self {
        let (expected, actual) = (expected.to_string(), actual.to_string());
        Self::Malformed { name: name.into(), expected, actual }
    }

    pub(crate) fn unsupported(node: &NodeProto, reason: impl ToString) -> Self {
        let name = [&node.name].into_iter().chain(&node.output).find(|name| !name.is_empty());
        let (node, operator) = (name.cloned().unwrap_or_default(), node.op_type.clone());
        Self::Unsupported { node, operator, reason: reason.to_string() }
    }
}
