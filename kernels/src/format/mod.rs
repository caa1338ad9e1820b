//! The part of a scheme that kernels are compiled for.
//!
//! Every format is `value = level(code) * scale + offset`. Its [`Element`] gives the level, its
//! [`Scale`] and [`ZeroKind`] say how a block stores the rest, and its [`Rule`] how that is chosen.

pub(crate) mod bits;
pub(crate) mod element;
pub(crate) mod encoding;
pub(crate) mod exact;
pub(crate) mod noise;
pub(crate) mod packing;
pub(crate) mod qparams;
pub(crate) mod rounding;
pub(crate) mod scale;

use self::{
    element::{Element, Integer, Minifloat, integer::Mapping},
    exact::MANTISSA,
    rounding::Rounding,
};
use crate::ScaleType;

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
    /// `code - zero` times an `f16` that [`SUPER_BLOCK`] columns of a row share. An offset is its
    /// code times a second `f16`, negated.
    Multiple {
        bits: u32,
        zero: u32,
    },
}

pub(crate) const SUPER_BLOCK: usize = 256;

/// Its reciprocal, and the distance from its negative, are still normal floats.
pub(crate) const HUGE: f32 = f32::from_bits(253 << 23);

/// Which kind of zero point a block stores: none, an integer code, or a float offset.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ZeroKind {
    Implied,
    ZeroPoint,
    Offset,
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
        block_size: usize,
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
    pub zero_point: ZeroKind,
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
            zero_point: ZeroKind::Implied,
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

    /// Whether a weight is a level times a scale that has no more digits than `half`.
    pub fn has_exact_qparams(self, half: Minifloat) -> bool {
        let has_short_scales = match self.scale_type() {
            Some(ScaleType::Bf16 | ScaleType::E8M0 | ScaleType::PlainE4M3) => true,
            Some(ScaleType::F16) => half == Minifloat::F16,
            _ => false,
        };
        has_short_scales && !self.has_offset()
    }

    /// Whether a matmul may round the qparams to 16 bits. With wider codes that would add noticeably to
    /// their own error.
    pub fn may_round_qparams(self) -> bool {
        self.bits() <= 6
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
    pub fn zero_point_bits(self) -> usize {
        match self.zero_point {
            ZeroKind::Implied => 0,
            ZeroKind::ZeroPoint => self.bits(),
            ZeroKind::Offset => self.scale_bits(),
        }
    }

    /// The width of the second-level scale that several blocks share.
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
        self.zero_point == ZeroKind::Offset
    }

    #[inline(always)]
    pub fn has_tensor_scale(self) -> bool {
        self.scale == Scale::Float(ScaleType::E4M3)
    }

    #[inline(always)]
    pub fn has_super_blocks(self) -> bool {
        matches!(self.scale, Scale::Multiple { .. })
    }

    /// The code that stands for zero where none is stored.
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
    pub fn chunk_cols(self) -> usize {
        (32 >> self.bits().trailing_zeros()).max(4)
    }

    /// Whether a block's smallest and largest value are all that its rule needs.
    pub fn uses_min_max(self) -> bool {
        matches!(
            self.rule,
            Rule::Range(_) | Rule::Power(_) | Rule::Outer | Rule::Ends | Rule::Ggml(_)
        )
    }

    #[inline(always)]
    pub fn given_threshold(self) -> f32 {
        match self.rule {
            Rule::MeanKept(Some(bits)) => f32::from_bits(bits),
            _ => 0.0,
        }
    }

    /// The steps that a block's extent is divided into; under `NoClipping`, its positive side.
    #[inline(always)]
    pub fn steps(self) -> f32 {
        let top = self.integer().map_or(0.0, |integer| integer.top as f32);
        match self.rule {
            Rule::Range(Mapping::NoClipping) => self.element.ends().1,
            Rule::Range(Mapping::FullRange) => top / 2.0,
            Rule::Range(Mapping::Affine) => top,
            Rule::Outer => self.element.reach() * Minifloat::E4M3.max(),
            _ => self.element.reach(),
        }
    }

    /// The format whose per-tensor scale is the outer scale of this one.
    pub fn outer(self) -> Self {
        Self { rule: Rule::Outer, ..Self::of(self.element) }.with_limits(None)
    }

    /// Sets the limits that the rest of the format and this floor under its scales give.
    pub fn with_limits(self, floor: Option<f32>) -> Self {
        let scale_type = self.scale_type().unwrap_or(ScaleType::F32);
        let finite = (f32::MAX / self.steps().max(self.element.reach())).next_down();
        let usable = if self.rounding == Rounding::Quotient { f32::MAX } else { HUGE };
        let high = scale::encode_down(finite.min(usable).min(scale_type.max()), scale_type);
        let high = scale::decode(high, scale_type);
        let least = match scale_type {
            ScaleType::E4M3 | ScaleType::PlainE4M3 => Minifloat::E4M3.min_normal(),
            // Its product with the smallest E4M3 scale is normal.
            _ if self.rule == Rule::Outer => f32::from_bits(10 << 23),
            _ => scale_type.min(),
        };
        let low = floor.unwrap_or(least).max(least).min(high);
        // Only a scale of zero is sure to give these formats' zeros back.
        let needs_zero = matches!(self.element, Element::Table(_) | Element::Sign)
            || self.has_offset()
            || self.rounding == Rounding::Threshold;
        let empty = match floor {
            None if needs_zero => 0.0,
            None if scale_type.bits() > 8 => 1.0,
            _ => low,
        };
        let [low, high, empty] = [low, high, empty].map(f32::to_bits);
        Self { limits: Limits { low, high, empty }, ..self }
    }

    /// Ranges include zero, unless an offset can move them.
    #[inline(always)]
    pub fn extent_floor(self) -> f32 {
        if self.has_offset() { -HUGE } else { 0.0 }
    }

    /// Whether the order of a block's values matters: among equals, ggml takes the first.
    #[inline(always)]
    pub fn needs_sign(self) -> bool {
        matches!(self.rule, Rule::Ggml(Anchor::Extreme | Anchor::InverseExtreme | Anchor::Minimum))
    }

    /// Whether the rule tells how far values reach below zero from how far above.
    #[inline(always)]
    pub fn needs_both_ends(self) -> bool {
        self.has_offset() || matches!(self.rule, Rule::Range(Mapping::Affine | Mapping::NoClipping))
    }

    /// What is added to the bits of absmax before its exponent is taken.
    #[inline(always)]
    pub fn power_carry(self) -> u32 {
        match (self.rule, self.element) {
            (Rule::Power(PowerRounding::Ceil), _) => MANTISSA,
            (Rule::Power(PowerRounding::Even), Element::Float(float)) => 1 << (float.dropped() - 1),
            _ => 0,
        }
    }

    /// Whether encoding needs a threshold that the stored scale does not give.
    pub fn has_chosen_threshold(self) -> bool {
        self.rule == Rule::MeanKept(None)
    }

    /// Whether the mean of all magnitudes is needed.
    pub fn needs_whole_mean(self) -> bool {
        !matches!(self.rule, Rule::MeanKept(Some(_)))
    }

    /// The columns of a block.
    #[inline(always)]
    pub fn search_block_size(self) -> usize {
        match self.rule {
            Rule::Search { block_size } => block_size,
            _ => 0,
        }
    }

    /// The columns that are searched together.
    #[inline(always)]
    pub fn search_cols(self) -> usize {
        if self.has_super_blocks() { SUPER_BLOCK } else { self.search_block_size() }
    }

    /// The lowest and the highest multiple of the super-block's scale.
    #[inline(always)]
    pub fn multiples(self) -> (f32, f32) {
        match self.scale {
            Scale::Multiple { bits, zero } => (-(zero as f32), ((1 << bits) - 1 - zero) as f32),
            _ => (1.0, 1.0),
        }
    }

    /// The multiple that the largest scale gets.
    #[inline(always)]
    pub fn largest_multiple(self) -> f32 {
        if self.has_offset() { self.multiples().1 } else { self.multiples().0 }
    }

    /// How many floats a block's qparams are.
    pub fn floats(self) -> usize {
        1 + usize::from(self.zero_point != ZeroKind::Implied)
    }

    /// How many blocks share a second-level scale along a row.
    pub fn siblings(self) -> usize {
        if self.has_super_blocks() { SUPER_BLOCK / self.search_block_size() } else { 1 }
    }

    pub fn has_signed_scales(self) -> bool {
        matches!(self.rule, Rule::Ggml(_) | Rule::Search { .. })
            && self.scale_type() != Some(ScaleType::E8M0)
    }
}
