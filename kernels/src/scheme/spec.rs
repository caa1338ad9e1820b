//! A scheme as a user states it, and the format that follows.

use super::{Granularity, ggml::BlockType};
use crate::{
    FloatType, Mapping, PowerRounding, ScaleType,
    format::{
        Format, Rule, Scale, ZeroKind,
        element::{Element, Integer, Minifloat, Table},
        rounding::Rounding,
    },
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Half(Minifloat),
    Integer { bits: u8, signed: bool },
    Float(FloatType),
    Table(&'static Table),
    Binary,
    Ternary,
    BitNet,
    Ggml(&'static BlockType),
}

/// Floats are held as their bits, which can be hashed.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct Spec {
    pub kind: Kind,
    pub granularity: Granularity,
    /// Whether one scale for the tensor was asked for, and is not only the default.
    pub names_one_scale: bool,
    pub mapping: Mapping,
    /// A finished scheme has one, so that it stays when a view changes the granularity.
    pub scale_type: Option<ScaleType>,
    pub power: PowerRounding,
    pub overflows: bool,
    pub threshold: Option<u32>,
    pub seed: Option<u64>,
    pub min_scale: Option<u32>,
}

impl Spec {
    pub fn of(kind: Kind) -> Self {
        let is_unsigned = matches!(kind, Kind::Integer { signed: false, .. });
        Self {
            kind,
            granularity: Granularity::Tensor,
            names_one_scale: false,
            mapping: if is_unsigned { Mapping::Affine } else { Mapping::Symmetric },
            scale_type: None,
            power: PowerRounding::default(),
            overflows: false,
            threshold: None,
            seed: None,
            min_scale: None,
        }
    }

    /// Blocks have many scales, so theirs are small.
    pub fn default_scale_type(&self) -> ScaleType {
        match self.granularity {
            Granularity::Block(_) => ScaleType::Bf16,
            _ => ScaleType::F32,
        }
    }

    pub fn scale_type(&self) -> ScaleType {
        self.scale_type.unwrap_or(self.default_scale_type())
    }

    /// The spec has no [fault](Self::fault).
    pub fn format(&self) -> Format {
        let three = Element::Integer(Integer::new(2, true, Mapping::Symmetric));
        let by_range = match self.scale_type() {
            ScaleType::E8M0 => Rule::Power(self.power),
            _ => Rule::Range(self.mapping),
        };
        let (element, rule) = match self.kind {
            Kind::Half(float) => return Format::unscaled(float),
            Kind::Ggml(kind) => return kind.format.with_limits(None),
            Kind::Integer { bits, signed } => {
                (Element::Integer(Integer::new(bits.into(), signed, self.mapping)), by_range)
            }
            Kind::Float(float) => {
                (Element::Float(float.minifloat().overflowing(self.overflows)), by_range)
            }
            Kind::Table(table) => (Element::Table(table), by_range),
            Kind::Binary => (Element::Sign, Rule::Mean),
            Kind::Ternary => (three, Rule::MeanKept(self.threshold)),
            Kind::BitNet => (three, Rule::Mean),
        };
        let zero_point = match self.mapping {
            Mapping::Affine => ZeroKind::ZeroPoint,
            Mapping::Offset => ZeroKind::Offset,
            _ => ZeroKind::Implied,
        };
        // ONNX divides. The owners of the other formats multiply by a reciprocal.
        let divides = zero_point != ZeroKind::Offset && self.scale_type().bits() > 8;
        let rounding = match element {
            _ if self.seed.is_some() => Rounding::Stochastic,
            _ if self.kind == Kind::Ternary => Rounding::Threshold,
            Element::Integer(_) if divides => Rounding::Quotient,
            _ => Rounding::Even,
        };
        Format {
            scale: Scale::Float(self.scale_type()),
            zero_point,
            rounding,
            rule,
            ..Format::of(element)
        }
        .with_limits(self.min_scale.map(f32::from_bits))
    }

    /// The first thing that is out of range, or contradicts another.
    pub fn fault(&self) -> Option<String> {
        self.value_fault().or_else(|| self.conflict().map(String::from))
    }

    fn value_fault(&self) -> Option<String> {
        if let Kind::Integer { bits, .. } = self.kind
            && !matches!(bits, 1..=8 | 16)
        {
            return Some(format!("expected 1 to 8 or 16 bits, got {bits}"));
        }
        if let Granularity::Block(block) = &self.granularity
            && (block.is_empty() || block.contains(&0))
        {
            return Some(format!("expected block sizes of 1 or more, got {block:?}"));
        }
        let is_positive = |value: &f32| value.is_finite() && *value > 0.0;
        if let Some(floor) = self.min_scale.map(f32::from_bits).filter(|x| !is_positive(x)) {
            return Some(format!("expected a finite, positive minimum scale, got {floor}"));
        }
        let threshold = self.threshold.filter(|&bits| bits != 0).map(f32::from_bits);
        let threshold = threshold.filter(|value| !(value.is_normal() && is_positive(value)))?;
        Some(format!("expected a threshold of 0, or a finite, positive one, got {threshold}"))
    }

    fn conflict(&self) -> Option<&'static str> {
        use {FloatType::*, Kind::*, Mapping::*};
        let Self { kind, mapping, .. } = *self;
        let (is_power, is_byte) =
            (self.scale_type() == ScaleType::E8M0, self.scale_type().bits() == 8);
        let takes_bytes = matches!(kind, Integer { .. } | Float(_) | Table(_));
        let conflicts = [
            (
                matches!((kind, mapping), (Integer { bits: 1, .. }, Symmetric | NoClipping)),
                "one bit has no code above zero here; use `-affine` or `-full`",
            ),
            (
                mapping != Symmetric && !matches!(kind, Integer { .. }),
                "only integers have a mapping",
            ),
            (
                mapping == Offset && matches!(kind, Integer { signed: true, .. }),
                "an offset needs unsigned codes",
            ),
            (
                is_byte && !(takes_bytes && mapping == Symmetric),
                "8-bit scales need small floats, a codebook or symmetric integers",
            ),
            (is_power && matches!(kind, Table(_)), "a codebook takes no `e8m0` scales"),
            (
                self.power != PowerRounding::default() && !is_power,
                "only `e8m0` scales round to a power of two",
            ),
            (
                self.power == PowerRounding::Even && !matches!(kind, Float(_)),
                "`even` needs small floats",
            ),
            (
                self.overflows && !matches!(kind, Float(E4M3 | E5M2)),
                "only `e4m3` and `e5m2` have a code to overflow to",
            ),
            (self.threshold.is_some() && kind != Ternary, "only `ternary` has a threshold"),
            (
                self.seed.is_some() && kind == Ternary,
                "a threshold is not stochastic; `bitnet` takes a seed",
            ),
        ];
        conflicts.into_iter().find_map(|(holds, reason)| holds.then_some(reason))
    }
}
