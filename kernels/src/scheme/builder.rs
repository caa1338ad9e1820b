//! Setting a scheme's options.

use super::{
    Granularity, Scheme,
    spec::{Kind, Spec},
};
use crate::{Error, Mapping, PowerRounding, Result, ScaleType};

/// The options of a [`Scheme`]. It starts with one scale for the whole tensor.
#[derive(Debug, Clone)]
#[must_use]
pub struct SchemeBuilder(pub(super) Spec);

impl Kind {
    pub(super) fn builder(self) -> SchemeBuilder {
        SchemeBuilder(Spec::of(self))
    }
}

impl SchemeBuilder {
    /// Sets which elements share a scale. Without this call, a model's recipe gives a scheme of
    /// under 8 bits its usual groups.
    pub fn granularity(self, granularity: Granularity) -> Self {
        let names_one_scale = granularity == Granularity::Tensor;
        Self(Spec { granularity, names_one_scale, ..self.0 })
    }

    /// One scale for each index of `axis`.
    pub fn axis(self, axis: usize) -> Self {
        self.granularity(Granularity::Axis(axis))
    }

    /// One scale for each `size` elements along the last axis.
    pub fn group(self, size: usize) -> Self {
        self.block([size])
    }

    /// One scale for each block of this shape over the last axes.
    pub fn block(self, shape: impl Into<Vec<usize>>) -> Self {
        self.granularity(Granularity::Block(shape.into()))
    }

    /// Sets the range of an integer's codes and how scales are chosen.
    pub fn mapping(self, mapping: Mapping) -> Self {
        Self(Spec { mapping, ..self.0 })
    }

    /// Sets how scales are stored. The default is `Bf16` for groups and blocks, else `F32`.
    pub fn scale_type(self, scale_type: ScaleType) -> Self {
        Self(Spec { scale_type: Some(scale_type), ..self.0 })
    }

    /// Sets which power of two an `E8M0` scale is.
    pub fn power_rounding(self, power: PowerRounding) -> Self {
        Self(Spec { power, ..self.0 })
    }

    /// Makes values past the largest E4M3 become NaN, and past the largest E5M2 infinite. They
    /// saturate otherwise.
    pub fn overflow(self) -> Self {
        Self(Spec { overflows: true, ..self.0 })
    }

    /// Sets the magnitude up to which a ternary weight is zero. The default is 0.7 of its block's
    /// mean magnitude.
    pub fn threshold(self, threshold: f32) -> Self {
        Self(Spec { threshold: Some(threshold.to_bits()), ..self.0 })
    }

    /// Rounds up or down at random, so that the mean is the value. The seed and a value's place in
    /// its tensor decide, so every backend gives the same codes.
    pub fn stochastic(self, seed: u64) -> Self {
        Self(Spec { seed: Some(seed), ..self.0 })
    }

    /// Sets a floor under chosen scales, like PyTorch's `eps`. A block of zeros gets it too.
    pub fn min_scale(self, min_scale: f32) -> Self {
        Self(Spec { min_scale: Some(min_scale.to_bits()), ..self.0 })
    }

    /// Finishes the scheme.
    ///
    /// # Errors
    ///
    /// [`Error::Scheme`] for a value out of range, or an option that the element does not take.
    pub fn build(self) -> Result<Scheme> {
        let spec = Spec { scale_type: Some(self.0.scale_type()), ..self.0 };
        match spec.fault() {
            None => {
                let format = spec.format();
                // Wider schemes have one scale wherever they are used, so they keep one name.
                let names_one_scale = spec.names_one_scale && format.bits() < 8;
                Ok(Scheme { format, spec: Spec { names_one_scale, ..spec } })
            }
            Some(reason) => Err(Error::Scheme { name: spec.name(), reason }),
        }
    }
}
