//! The part of a scheme that kernels are compiled for.
//!
//! Every format is `value = level(field) * scale + offset`. Its [`Element`] gives the level, its
//! [`Scale`] and [`Origin`] say how a block stores the rest, and its [`Rule`] how that is chosen.

use crate::{
    ScaleType,
    element::{Element, Integer, Minifloat},
};

/// How a block's smallest and largest values give an integer scheme's scale and zero point.
///
/// The examples are for 8 signed bits. Unsigned codes are the same plus 128.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mapping {
    /// Codes -127 to 127, scale = absmax / 127.
    Symmetric,
    /// Codes -128 to 127, scale = absmax / 127.5, as PyTorch's symmetric observers give.
    FullRange,
    /// Codes -128 to 127, scale = max(min / -128, max / 127), so that nothing is clipped.
    NoClipping,
    /// Codes -128 to 127, scale = (max - min) / 255, and a stored zero point.
    Affine,
    /// Unsigned codes only: value = code * scale + offset, with the block's minimum as a float
    /// offset of the scale's type. The range need not include zero.
    Offset,
}

/// What a chosen scale may be, as the bits of floats. Those order as positive floats do, can be
/// hashed, and survive being printed into a shader.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Limits {
    pub low: u32,
    /// It keeps every decoded value finite.
    pub high: u32,
    /// The scale of a block of zeros.
    pub empty: u32,
}

/// Which power of two a block gets as its [`ScaleType::E8M0`] scale.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PowerRounding {
    /// The exponent of absmax less that of the largest element, as the MX specification has it.
    #[default]
    Floor,
    /// The same, with absmax first rounded up to a power of two.
    Ceil,
    /// The same, with absmax first rounded to the element's precision.
    Even,
    /// The smallest that clips nothing.
    RatioCeil,
}

/// How a block stores its scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Scale {
    /// The elements stand for themselves.
    None,
    Float(ScaleType),
    /// `field - zero` times an `f16` that [`SUPER_BLOCK`] columns of a row share. An offset is its
    /// field times a second `f16`, negated.
    Multiple {
        bits: u32,
        zero: u32,
    },
}

pub(crate) const SUPER_BLOCK: usize = 256;

/// What a block stores beside its scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Origin {
    Implied,
    ZeroPoint,
    Offset,
}

/// How a value becomes a level. All but the first two multiply it by the scale's reciprocal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Rounding {
    /// Divides by the scale, with ties to even.
    Quotient,
    /// Keeps the sign of what is past a threshold.
    Threshold,
    Even,
    TiesAway,
    TiesUp,
    TiesToZero,
    Stochastic,
}

/// How a block's values give its parameters.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Rule {
    Range(Mapping),
    Power(PowerRounding),
    /// The scale over a tensor's E4M3 scales.
    Outer,
    /// No scale: the smallest and the largest value themselves.
    Ends,
    /// ggml's closed rules, which encode against the scale before it is rounded.
    Ggml(Anchor),
    /// The mean magnitude.
    Mean,
    /// The mean of the magnitudes past a threshold: these bits of an `f32`, or 0.7 of their mean.
    MeanKept(Option<u32>),
    /// The least squared error that a search finds, over this many columns.
    Search {
        side: usize,
    },
}

/// The value that a ggml type puts on its last code.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Anchor {
    /// The largest magnitude.
    Peak,
    /// The first value of that magnitude, whose sign the scale takes.
    Extreme,
    /// The same, with the reciprocal computed before the scale.
    InverseExtreme,
    /// The smallest value, as an offset, and the largest.
    Minimum,
    /// The power of two that `floor(log2f(peak))` gives.
    Logarithm,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Format {
    pub element: Element,
    pub scale: Scale,
    pub origin: Origin,
    pub rounding: Rounding,
    pub rule: Rule,
    pub limits: Limits,
}

impl Format {
    /// With `f32` scales from the largest magnitude, and ties to even. Its limits are not yet set.
    pub const fn of(element: Element) -> Self {
        Self {
            element,
            scale: Scale::Float(ScaleType::F32),
            origin: Origin::Implied,
            rounding: Rounding::Even,
            rule: Rule::Range(Mapping::Symmetric),
            limits: Limits { low: 0, high: 0, empty: 0 },
        }
    }

    pub const fn unscaled(float: Minifloat) -> Self {
        Self { scale: Scale::None, ..Self::of(Element::Float(float)) }
    }

    #[inline(always)]
    pub fn integer(self) -> Option<Integer> {
        match self.element {
            Element::Integer(integer) => Some(integer),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn scale_type(self) -> Option<ScaleType> {
        match self.scale {
            Scale::Float(scale_type) => Some(scale_type),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn bits(self) -> usize {
        self.element.bits()
    }

    #[inline(always)]
    pub fn scale_bits(self) -> usize {
        match self.scale {
            Scale::None => 0,
            Scale::Float(scale_type) => scale_type.bits(),
            Scale::Multiple { bits, .. } => bits as usize,
        }
    }

    #[inline(always)]
    pub fn origin_bits(self) -> usize {
        match self.origin {
            Origin::Implied => 0,
            Origin::ZeroPoint => self.bits(),
            Origin::Offset => self.scale_bits(),
        }
    }

    /// The width of the field that several blocks share.
    #[inline(always)]
    pub fn outer_bits(self) -> usize {
        match self.scale {
            Scale::Multiple { .. } if !self.has_offset() => 16,
            Scale::Multiple { .. } | Scale::Float(ScaleType::E4M3) => 32,
            _ => 0,
        }
    }

    #[inline(always)]
    pub fn has_offset(self) -> bool {
        self.origin == Origin::Offset
    }

    #[inline(always)]
    pub fn has_tensor_scale(self) -> bool {
        self.scale == Scale::Float(ScaleType::E4M3)
    }

    #[inline(always)]
    pub fn has_super_blocks(self) -> bool {
        matches!(self.scale, Scale::Multiple { .. })
    }

    /// The field that stands for zero where none is stored.
    #[inline(always)]
    pub fn implied_zero(self) -> f32 {
        self.integer().map_or(0.0, |integer| integer.middle as f32)
    }

    /// Whether its levels are evenly spaced and several fill a byte, so that an input may meet them in fixed point.
    pub fn has_narrow_integers(self) -> bool {
        matches!(self.element, Element::Integer(_) | Element::Sign)
            && matches!(self.bits(), 1 | 2 | 4)
    }

    /// The fewest codes, at least four, that fill whole words.
    pub fn run(self) -> usize {
        (32 >> self.bits().trailing_zeros()).max(4)
    }

    /// Whether a block's smallest and largest value are all that its rule needs.
    pub fn fits_extent(self) -> bool {
        matches!(
            self.rule,
            Rule::Range(_) | Rule::Power(_) | Rule::Outer | Rule::Ends | Rule::Ggml(_)
        )
    }
}
