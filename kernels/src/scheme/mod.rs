//! How a tensor is to be quantized, apart from its shape.

mod name;

use crate::{
    Error, Mapping, Result, ScaleType,
    element::{Element, Half, Integer},
    format::Format,
};

/// Which elements share a scale. The last block on an axis may be short.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Granularity {
    /// One scale for the whole tensor.
    Tensor,
    /// One scale for each index of this axis. Axis 0 is the output channel.
    Axis(usize),
    /// Blocks of this shape over the last axes; `[32]` is groups of 32 along the input axis.
    Block(Vec<usize>),
}

impl Granularity {
    /// Blocks have many scales, so theirs are small.
    fn default_scale_type(&self) -> ScaleType {
        if matches!(self, Self::Block(_)) { ScaleType::Bf16 } else { ScaleType::F32 }
    }
}

/// An element type, a granularity and a rule for choosing scales.
///
/// Every scheme has a name, which `Display`, `FromStr` and serde share.
///
/// ```
/// use cubequant::{Mapping, Scheme};
///
/// let built = Scheme::signed(4).group(32).mapping(Mapping::Affine).build()?;
/// assert_eq!(built, "int4-g32-affine".parse()?);
/// # Ok::<(), cubequant::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Scheme {
    pub(crate) format: Format,
    granularity: Granularity,
}

impl Scheme {
    /// IEEE half-precision floats, with no scale.
    pub fn f16() -> Self {
        Self { format: Format::unscaled(Half::F16), granularity: Granularity::Tensor }
    }

    /// bfloat16 floats, with no scale.
    pub fn bf16() -> Self {
        Self { format: Format::unscaled(Half::Bf16), granularity: Granularity::Tensor }
    }

    /// Starts a scheme of signed integers, symmetric and per tensor.
    pub fn signed(bits: u8) -> SchemeBuilder {
        SchemeBuilder::new(Integer { bits, signed: true, mapping: Mapping::Symmetric })
    }

    /// Starts a scheme of unsigned integers, affine and per tensor.
    pub fn unsigned(bits: u8) -> SchemeBuilder {
        SchemeBuilder::new(Integer { bits, signed: false, mapping: Mapping::Affine })
    }

    /// The bits of one code, not counting scales and zero points.
    pub fn bits(&self) -> usize {
        self.format.bits()
    }

    /// Which elements share a scale.
    pub fn granularity(&self) -> &Granularity {
        &self.granularity
    }

    /// The same elements in other blocks.
    pub(crate) fn regrouped(&self, granularity: Granularity) -> Self {
        if self.format.scale.is_none() {
            return self.clone();
        }
        Self { format: self.format, granularity }
    }
}

/// The options of an integer [`Scheme`].
#[derive(Debug, Clone)]
#[must_use]
pub struct SchemeBuilder {
    integer: Integer,
    granularity: Granularity,
    scale_type: Option<ScaleType>,
    min_scale: Option<f32>,
}

impl SchemeBuilder {
    fn new(integer: Integer) -> Self {
        Self { integer, granularity: Granularity::Tensor, scale_type: None, min_scale: None }
    }

    /// Sets which elements share a scale.
    pub fn granularity(self, granularity: Granularity) -> Self {
        Self { granularity, ..self }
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

    /// Sets the range of codes and how scales are chosen.
    pub fn mapping(mut self, mapping: Mapping) -> Self {
        self.integer.mapping = mapping;
        self
    }

    /// Sets how scales are stored. The default is `Bf16` for groups and blocks, else `F32`.
    pub fn scale_type(self, scale_type: ScaleType) -> Self {
        Self { scale_type: Some(scale_type), ..self }
    }

    /// Sets a floor under fitted scales, like PyTorch's `eps`. A block of zeros then gets this
    /// scale in place of 1.
    pub fn min_scale(self, min_scale: f32) -> Self {
        Self { min_scale: Some(min_scale), ..self }
    }

    /// Finishes the scheme.
    ///
    /// # Errors
    ///
    /// [`Error::Scheme`] for an unsupported width, an empty block, or a floor that is not finite
    /// and positive.
    pub fn build(self) -> Result<Scheme> {
        let fault = self.fault();
        let format = Format {
            element: Element::Integer(self.integer),
            scale: Some(self.scale_type.unwrap_or(self.granularity.default_scale_type())),
            min_scale_bits: self.min_scale.map(f32::to_bits),
        };
        let scheme = Scheme { format, granularity: self.granularity };
        match fault {
            None => Ok(scheme),
            Some(reason) => Err(Error::Scheme { name: scheme.to_string(), reason }),
        }
    }

    fn fault(&self) -> Option<String> {
        let Integer { bits, mapping, .. } = self.integer;
        if !matches!(bits, 1..=8 | 16) {
            return Some(format!("expected 1 to 8 or 16 bits, got {bits}"));
        }
        if bits == 1 && matches!(mapping, Mapping::Symmetric | Mapping::NoClipping) {
            return Some("one bit has no code above zero here; use `-affine` or `-full`".into());
        }
        if let Granularity::Block(block) = &self.granularity
            && (block.is_empty() || block.contains(&0))
        {
            return Some(format!("expected block sides of 1 or more, got {block:?}"));
        }
        let floor = self.min_scale.filter(|floor| !(floor.is_finite() && *floor > 0.0))?;
        Some(format!("expected a finite, positive minimum scale, got {floor}"))
    }
}
