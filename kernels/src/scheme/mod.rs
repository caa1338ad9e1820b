//! How a tensor is to be quantized, apart from its shape.

mod builder;
pub(crate) mod ggml;
mod name;
mod range;
mod spec;
mod suggest;

use std::ops::RangeInclusive;

pub use self::builder::SchemeBuilder;
use self::{
    ggml::BlockType,
    spec::{Kind, Spec},
};
use crate::{
    Error, FloatType, Mapping, Result, ScaleType,
    format::{
        Format, Rule, ZeroKind,
        element::{Element, Minifloat, Table, table::NF4},
        noise,
    },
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

/// An element type, a granularity and a rule for choosing scales.
///
/// Every scheme has a name, which `Display`, `FromStr` and serde share. Standard formats, such as
/// `mxfp4`, `nvfp4` and ggml's `q4_k`, are made from their names.
///
/// ```
/// use cubequant::{FloatType, Mapping, ScaleType, Scheme};
///
/// let built = Scheme::signed(4).group(32).mapping(Mapping::Affine).build()?;
/// assert_eq!(built, "int4-g32-affine".parse()?);
/// let built = Scheme::float(FloatType::E2M1).group(32).scale_type(ScaleType::E8M0).build()?;
/// assert_eq!(built, "mxfp4".parse()?);
/// # Ok::<(), cubequant::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Scheme {
    pub(crate) format: Format,
    spec: Spec,
}

impl Scheme {
    /// IEEE half-precision floats, with no scale.
    pub fn f16() -> Self {
        Self::half(Minifloat::F16)
    }

    /// bfloat16 floats, with no scale.
    pub fn bf16() -> Self {
        Self::half(Minifloat::BF16)
    }

    /// Starts a scheme of signed integers, symmetric and per tensor.
    pub fn signed(bits: u8) -> SchemeBuilder {
        Kind::Integer { bits, signed: true }.builder()
    }

    /// Starts a scheme of unsigned integers, affine and per tensor.
    pub fn unsigned(bits: u8) -> SchemeBuilder {
        Kind::Integer { bits, signed: false }.builder()
    }

    /// Starts a scheme of small floats, whose largest stands for a block's largest magnitude.
    pub fn float(float: FloatType) -> SchemeBuilder {
        Kind::Float(float).builder()
    }

    /// Starts a scheme with QLoRA's NormalFloat4 codebook.
    pub fn nf4() -> SchemeBuilder {
        Kind::Table(&NF4).builder()
    }

    /// Starts a scheme whose codes are indices into `levels`. The level of the largest magnitude
    /// stands for a block's largest magnitude.
    ///
    /// # Errors
    ///
    /// [`Error::Scheme`] unless there are 2 to 256 ascending levels, each zero or of a magnitude
    /// from 1e-15 to 1e15.
    pub fn codebook(levels: &[f32]) -> Result<SchemeBuilder> {
        let table =
            Table::of(levels).map_err(|reason| Error::Scheme { name: "table".into(), reason });
        Ok(Kind::Table(table?).builder())
    }

    /// Starts a scheme of ±1, whose scale is a block's mean magnitude.
    pub fn binary() -> SchemeBuilder {
        Kind::Binary.builder()
    }

    /// Starts a scheme of -1, 0 and 1. Magnitudes up to a [threshold](SchemeBuilder::threshold)
    /// become zero, and the scale is the mean of the others.
    pub fn ternary() -> SchemeBuilder {
        Kind::Ternary.builder()
    }

    /// Starts a scheme of -1, 0 and 1 that rounds to the nearest, and whose scale is a block's mean
    /// magnitude, as in BitNet b1.58.
    pub fn bitnet() -> SchemeBuilder {
        Kind::BitNet.builder()
    }

    /// The bits of one code, not counting scales and zero points.
    pub fn bits(&self) -> usize {
        self.format.bits()
    }

    /// Which elements share a scale. Where blocks share a second one, as in `q4_k`, it is those.
    pub fn granularity(&self) -> &Granularity {
        &self.spec.granularity
    }

    /// How its scales are stored, if it has any and they are floats.
    pub fn scale_type(&self) -> Option<ScaleType> {
        self.format.scale_type()
    }

    /// How its codes and scales are chosen, if it was started as [`signed`](Self::signed) or
    /// [`unsigned`](Self::unsigned).
    pub fn mapping(&self) -> Option<Mapping> {
        matches!(self.spec.kind, Kind::Integer { .. }).then_some(self.spec.mapping)
    }

    /// The type of its elements, if they are small floats.
    pub fn float_type(&self) -> Option<FloatType> {
        if let Kind::Float(float) = self.spec.kind { Some(float) } else { None }
    }

    /// The same elements and rule in other blocks.
    ///
    /// # Errors
    ///
    /// [`Error::Scheme`] for a block size of 0, and for a scheme whose blocks are fixed.
    pub fn with_granularity(&self, granularity: Granularity) -> Result<Self> {
        match self.spec.kind {
            Kind::Half(_) | Kind::Ggml(_) => Err(self.fault("it has no choice of blocks")),
            _ => SchemeBuilder(self.spec.clone()).granularity(granularity).build(),
        }
    }

    /// What it means for a model's weights. One scale would ruin those under 8 bits, so there a
    /// bare name such as `int4` has its usual groups, and `int4-tensor` has one scale.
    #[doc(hidden)]
    pub fn for_weights(&self) -> Self {
        let mut spec = Spec { names_one_scale: false, ..self.spec.clone() };
        if self.spec.names_one_scale || self.bits() >= 8 || spec.granularity != Granularity::Tensor
        {
            return Self { spec, ..*self };
        }
        let group = match spec.kind {
            Kind::Table(table) if *table == NF4 => 64,
            Kind::Binary | Kind::Ternary | Kind::BitNet => 128,
            _ => 32,
        };
        spec.scale_type = spec.scale_type.filter(|kind| *kind != spec.default_scale_type());
        SchemeBuilder(spec).group(group).build().unwrap_or_else(|_| self.clone())
    }

    /// The scheme that [`for_weights`](Self::for_weights) turns into this very one.
    #[doc(hidden)]
    pub fn literally(&self) -> Self {
        self.with_granularity(self.granularity().clone()).unwrap_or_else(|_| self.clone())
    }

    /// Whether one of ggml's block types holds it.
    #[doc(hidden)]
    pub fn is_ggml(&self) -> bool {
        self.block_type().is_some()
    }

    /// Checks that a block's smallest and largest value are enough to choose its parameters.
    ///
    /// # Errors
    ///
    /// [`Error::Scheme`] for binary and ternary schemes, ggml's types and two levels of scales.
    #[doc(hidden)]
    pub fn check_range_suffices(&self) -> Result<()> {
        let is_enough = matches!(self.format.rule, Rule::Range(_) | Rule::Power(_));
        if is_enough && !self.format.has_tensor_scale() {
            return Ok(());
        }
        Err(self.fault("its scales need a block's values, not only their range"))
    }

    pub(crate) fn fault(&self, reason: impl Into<String>) -> Error {
        Error::Scheme { name: self.to_string(), reason: reason.into() }
    }

    fn half(float: Minifloat) -> Self {
        Self { format: Format::unscaled(float), spec: Spec::of(Kind::Half(float)) }
    }

    fn ggml(kind: &'static BlockType) -> Self {
        let granularity = Granularity::Block(vec![kind.block_size]);
        let spec = Spec { granularity, ..Spec::of(Kind::Ggml(kind)) };
        Self { format: kind.format.with_limits(None), spec }
    }

    /// The size of a ggml type's blocks, which no view can change.
    pub(crate) fn fixed_block(&self) -> Option<usize> {
        match self.spec.kind {
            Kind::Ggml(kind) => Some(kind.block_size),
            _ => None,
        }
    }

    /// The ggml type whose blocks hold this scheme's codes.
    pub(crate) fn block_type(&self) -> Option<&'static BlockType> {
        let is_mxfp4 = self.format.element == Element::Float(Minifloat::E2M1)
            && self.format.scale_type() == Some(ScaleType::E8M0)
            && *self.granularity() == Granularity::Block(vec![ggml::MXFP4.block_size]);
        match self.spec.kind {
            Kind::Ggml(kind) => Some(kind),
            _ => is_mxfp4.then_some(&ggml::MXFP4),
        }
    }

    /// What stochastic rounding draws its numbers by.
    pub(crate) fn noise_key(&self) -> u32 {
        self.spec.seed.map_or(0, noise::key)
    }

    /// The same elements in other blocks, if the scheme has a choice of them.
    pub(crate) fn regrouped(&self, granularity: Granularity) -> Self {
        match self.spec.kind {
            Kind::Half(_) | Kind::Ggml(_) => self.clone(),
            _ => {
                let spec = Spec { granularity, names_one_scale: false, ..self.spec.clone() };
                Self { format: self.format, spec }
            }
        }
    }

    pub(crate) fn outer(&self) -> Self {
        Self { format: self.format.outer(), ..self.regrouped(Granularity::Tensor) }
    }

    /// Whether its levels are evenly spaced integers.
    pub fn is_integer(&self) -> bool {
        self.format.integer().is_some()
    }

    /// Whether each block stores a zero point.
    pub fn has_zero_points(&self) -> bool {
        self.format.zero_point == ZeroKind::ZeroPoint
    }

    /// Whether each block stores an offset.
    pub fn has_offsets(&self) -> bool {
        self.format.has_offset()
    }

    /// The lowest and the highest level, before any zero point, scale and offset.
    pub fn levels(&self) -> RangeInclusive<f32> {
        let (low, high) = self.format.element.ends();
        let zero = self.format.implied_zero() - self.format.element.code_offset() as f32;
        let shift = if self.has_zero_points() { zero } else { 0.0 };
        low + shift..=high + shift
    }
}
