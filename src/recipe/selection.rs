//! The kinds of layer, and picking layers by kind and by name.

use std::fmt;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::{Error, Result, error::nearest};

/// The kinds of layer whose weights are quantized.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum LayerKind {
    /// `Linear`, or a matrix that is declared with its inputs or its outputs first.
    Linear,
    /// `Embedding`, or a declared table.
    Embedding,
    /// Every convolution: plain, transposed and deformable.
    Conv,
    /// A mixture's experts, as one parameter of `[experts, outputs, inputs]`.
    Experts,
}

/// The layers that a rule is for: a pattern, a [`LayerKind`], or a pair of both.
///
/// A pattern matches consecutive whole parts of a weight's dotted name, so `mlp` and
/// `layers.*.mlp.up` both match `layers.3.mlp.up.weight`. `*` is any text, and `?` one character.
/// Letter case does not count.
#[derive(Debug, Clone, PartialEq)]
pub struct Layers {
    pub(crate) pattern: Option<String>,
    pub(crate) kind: Option<LayerKind>,
}

impl From<&str> for Layers {
    fn from(pattern: &str) -> Self {
        pattern.to_owned().into()
    }
}

impl From<String> for Layers {
    fn from(pattern: String) -> Self {
        Self { pattern: Some(pattern), kind: None }
    }
}

impl From<LayerKind> for Layers {
    fn from(kind: LayerKind) -> Self {
        Self { pattern: None, kind: Some(kind) }
    }
}

impl From<(&str, LayerKind)> for Layers {
    fn from((pattern, kind): (&str, LayerKind)) -> Self {
        Self { kind: Some(kind), ..pattern.into() }
    }
}

impl Layers {
    pub(crate) fn matches(&self, name: &str, kind: LayerKind) -> bool {
        self.kind.is_none_or(|wanted| wanted == kind) && self.names(name)
    }

    /// Whether its pattern matches, whatever its kind.
    pub(crate) fn names(&self, name: &str) -> bool {
        self.pattern.as_ref().is_none_or(|pattern| {
            WildMatch::new_case_insensitive(&format!("*.{pattern}.*")).matches(&format!(".{name}."))
        })
    }

    /// A rule that matches none of these weights is probably mistyped.
    pub(crate) fn check_matches<'a>(
        &self,
        weights: impl Iterator<Item = (&'a str, LayerKind)> + Clone,
    ) -> Result<()> {
        if weights.clone().any(|(name, kind)| self.matches(name, kind)) {
            return Ok(());
        }
        let nearest =
            nearest(self.pattern.as_deref().unwrap_or_default(), weights.map(|(name, _)| name));
        Err(Error::UnmatchedRule { rule: self.to_string(), nearest })
    }
}

impl fmt::Display for Layers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.pattern, self.kind) {
            (Some(pattern), Some(kind)) => write!(f, "{kind:?} layers named `{pattern}`"),
            (Some(pattern), None) => write!(f, "`{pattern}`"),
            (None, Some(kind)) => write!(f, "{kind:?} layers"),
            (None, None) => write!(f, "all layers"),
        }
    }
}
