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
    /// `Linear`.
    Linear,
    /// `Embedding`.
    Embedding,
    /// Every convolution: plain, transposed and deformable.
    Conv,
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
        let fits = |pattern| {
            WildMatch::new_case_insensitive(&format!("*.{pattern}.*")).matches(&format!(".{name}."))
        };
        self.kind.is_none_or(|wanted| wanted == kind) && self.pattern.as_ref().is_none_or(fits)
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

/// What a layer's weight is to the kernels: a matrix with a row for each output.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct WeightRole {
    pub kind: LayerKind,
    /// Whether the outputs are on axis 1 of the parameter.
    pub swapped: bool,
    /// Whether the layer has a `qforward` that quantizes activations.
    pub has_qforward: bool,
}

impl WeightRole {
    pub fn of(container: &str, field: &str, rank: usize) -> Option<Self> {
        let layer = container.strip_prefix("Struct:")?;
        let (kind, swapped) = match (layer, rank) {
            ("Linear", 2) => (LayerKind::Linear, true),
            ("Embedding", 2) => (LayerKind::Embedding, false),
            ("Conv1d", 3) | ("Conv2d" | "DeformConv2d", 4) | ("Conv3d", 5) => {
                (LayerKind::Conv, false)
            }
            ("ConvTranspose1d", 3) | ("ConvTranspose2d", 4) | ("ConvTranspose3d", 5) => {
                (LayerKind::Conv, true)
            }
            _ => return None,
        };
        let has_qforward = kind != LayerKind::Embedding;
        (field == "weight").then_some(Self { kind, swapped, has_qforward })
    }
}
