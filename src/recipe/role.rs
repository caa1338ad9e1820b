//! What a parameter's axes mean: known for Burn's layers, and declared for any other.

use serde::{Deserialize, Serialize};

use super::selection::LayerKind;

/// How a layer uses a parameter, which decides the axis that groups run along. A
/// [`Weight`](crate::Weight) or [`Recipe::weight`](crate::Recipe::weight) declares it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// `[inputs, outputs]`, as in Burn's `Linear`. Further axes are a convolution's kernel.
    InputsFirst,
    /// `[outputs, inputs]`, as in PyTorch's. Further axes are a convolution's kernel.
    OutputsFirst,
    /// `[.., width]`: rows that are looked up, as in an `Embedding`.
    Table,
    /// `[experts, outputs, inputs]`: a mixture of experts.
    Experts,
}

/// What a layer's weight is to the kernels: a matrix with a row for each output.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct WeightRole {
    pub kind: LayerKind,
    /// Whether the outputs are on axis 1 of the parameter.
    pub swapped: bool,
    /// Whether the layer has an explicit call that quantizes activations.
    pub has_qforward: bool,
}

impl Role {
    /// `None` if it does not suit a parameter with this many axes.
    pub(crate) fn of_rank(self, rank: usize) -> Option<WeightRole> {
        let kind = match (self, rank) {
            (Self::InputsFirst | Self::OutputsFirst, 2) => LayerKind::Linear,
            (Self::InputsFirst | Self::OutputsFirst, 3..) => LayerKind::Conv,
            (Self::Table, 2..) => LayerKind::Embedding,
            (Self::Experts, 3) => LayerKind::Experts,
            _ => return None,
        };
        let has_qforward = matches!(kind, LayerKind::Linear | LayerKind::Experts);
        Some(WeightRole { kind, swapped: self == Self::InputsFirst, has_qforward })
    }

    /// The error for a parameter of this shape, which it does not suit.
    pub(crate) fn unsuited(self, shape: &[usize]) -> crate::Error {
        let expected = match self {
            Self::Experts => "a parameter of `[experts, outputs, inputs]`",
            _ => "a parameter of two axes or more",
        };
        crate::Error::setting("its role", expected, format!("shape {shape:?} for `{self:?}`"))
    }
}

impl WeightRole {
    /// The role of a field of one of Burn's layers.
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

    /// The role that declares it.
    pub fn declared(self) -> Role {
        match (self.kind, self.swapped) {
            (LayerKind::Embedding, _) => Role::Table,
            (LayerKind::Experts, _) => Role::Experts,
            (_, true) => Role::InputsFirst,
            (_, false) => Role::OutputsFirst,
        }
    }

    /// The outputs of a parameter of `shape`, and the inputs of each.
    pub fn matrix_shape(self, shape: &[usize]) -> [usize; 2] {
        let mut shape = shape.to_vec();
        if self.swapped {
            shape.swap(0, 1);
        }
        // A convolution's kernel counts as inputs. In a stack of matrices only the last axis does.
        let split = if self.kind == LayerKind::Conv { 1 } else { shape.len() - 1 };
        [shape[..split].iter().product(), shape[split..].iter().product()]
    }
}
