//! ggml's block types: the format of each, and where its bytes hold the fields.

use super::plane::{Part::*, Plane};
use crate::{
    Mapping, ScaleType,
    format::{
        Anchor, Format, Rule, SUPER_BLOCK, Scale, ZeroKind,
        element::{Element, Integer, Minifloat, table::IQ4},
        rounding::Rounding,
    },
};

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct BlockType {
    pub name: &'static str,
    /// The columns of a block.
    pub block_size: usize,
    pub bytes: usize,
    pub format: Format,
    pub(super) planes: &'static [Plane],
}

pub(crate) static TYPES: &[&BlockType] = &[
    &Q4_0, &Q4_1, &Q5_0, &Q5_1, &Q8_0, &Q2_K, &Q3_K, &Q4_K, &Q5_K, &Q6_K, &Q8_K, &IQ4_NL, &IQ4_XS,
    &TQ1_0, &TQ2_0, &MXFP4,
];

const fn integer(bits: u32, mapping: Mapping) -> Element {
    Element::Integer(Integer::new(bits, !matches!(mapping, Mapping::Offset), mapping))
}

const TRITS: Element =
    Element::Integer(Integer { bits: 2, signed: true, bottom: 0, middle: 1, top: 2 });

const fn format(element: Element, scale: Scale, rounding: Rounding, rule: Rule) -> Format {
    let has_offset = matches!(element, Element::Integer(Integer { signed: false, .. }));
    let zero_point = if has_offset { ZeroKind::Offset } else { ZeroKind::Implied };
    Format { scale, zero_point, rounding, rule, ..Format::of(element) }
}

const fn closed(element: Element, anchor: Anchor, rounding: Rounding) -> Format {
    format(element, Scale::Float(ScaleType::F16), rounding, Rule::Ggml(anchor))
}

/// Blocks of `block_size` whose scales are multiples of `bits` bits.
const fn two_level(element: Element, block_size: usize, bits: u32) -> Format {
    let is_unsigned = matches!(element, Element::Integer(Integer { signed: false, .. }));
    let zero = if is_unsigned { 0 } else { 1 << (bits - 1) };
    format(element, Scale::Multiple { bits, zero }, Rounding::Even, Rule::Search { block_size })
}

const D: Plane = Plane::of(Scales, 1, 16);
const M: Plane = Plane::of(ZeroPoints, 1, 16);
const NIBBLES: Plane = Plane::of(Codes, 32, 4).width(16);
const FIFTH_BITS: Plane = Plane::of(Codes, 32, 1).from(4).width(1);
const QUARTERS: Plane = Plane::of(Codes, 256, 2).width(32);

/// Eight scales and eight offsets of 6 bits in 12 bytes, after the two `f16`s:
///
/// ```text
/// bytes 4..8     scales 0..4                | top 2 bits of scales 4..8
/// bytes 8..12    offsets 0..4               | top 2 bits of offsets 4..8
/// bytes 12..16   low 4 bits of scales 4..8  | low 4 bits of offsets 4..8
/// ```
macro_rules! after_six_bit_pairs {
    ($($codes:expr),*) => {
        &[
            Plane::of(Outer, 1, 32),
            Plane::of(Scales, 4, 6).at(4),
            Plane::of(ZeroPoints, 4, 6).at(8),
            Plane::of(Scales, 4, 4).after(4).at(12),
            Plane::of(ZeroPoints, 4, 4).after(4).at(12).shift(4),
            Plane::of(Scales, 4, 2).after(4).from(4).at(4).shift(6),
            Plane::of(ZeroPoints, 4, 2).after(4).from(4).at(8).shift(6),
            $($codes),*
        ]
    };
}

static Q4_0: BlockType = BlockType {
    name: "q4_0",
    block_size: 32,
    bytes: 18,
    format: closed(integer(4, Mapping::FullRange), Anchor::Extreme, Rounding::TiesUp),
    planes: &[D, NIBBLES.at(2)],
};

static Q4_1: BlockType = BlockType {
    name: "q4_1",
    block_size: 32,
    bytes: 20,
    format: closed(integer(4, Mapping::Offset), Anchor::Minimum, Rounding::TiesUp),
    planes: &[D, M.at(2), NIBBLES.at(4)],
};

static Q5_0: BlockType = BlockType {
    name: "q5_0",
    block_size: 32,
    bytes: 22,
    format: closed(integer(5, Mapping::FullRange), Anchor::Extreme, Rounding::TiesUp),
    planes: &[D, FIFTH_BITS.at(2), NIBBLES.at(6)],
};

static Q5_1: BlockType = BlockType {
    name: "q5_1",
    block_size: 32,
    bytes: 24,
    format: closed(integer(5, Mapping::Offset), Anchor::Minimum, Rounding::TiesUp),
    planes: &[D, M.at(2), FIFTH_BITS.at(4), NIBBLES.at(8)],
};

static Q8_0: BlockType = BlockType {
    name: "q8_0",
    block_size: 32,
    bytes: 34,
    format: closed(integer(8, Mapping::FullRange), Anchor::Peak, Rounding::TiesAway),
    planes: &[D, Plane::of(Codes, 32, 8).signed().at(2)],
};

static Q2_K: BlockType = BlockType {
    name: "q2_k",
    block_size: SUPER_BLOCK,
    bytes: 84,
    format: two_level(integer(2, Mapping::Offset), 16, 4),
    planes: &[
        Plane::of(Scales, 16, 4),
        Plane::of(ZeroPoints, 16, 4).shift(4),
        QUARTERS.at(16),
        Plane::of(Outer, 1, 32).at(80),
    ],
};

static Q3_K: BlockType = BlockType {
    name: "q3_k",
    block_size: SUPER_BLOCK,
    bytes: 110,
    format: two_level(integer(3, Mapping::FullRange), 16, 6),
    planes: &[
        Plane::of(Codes, 256, 1).from(2).width(32),
        QUARTERS.at(32),
        Plane::of(Scales, 16, 4).width(8).at(96),
        Plane::of(Scales, 16, 2).from(4).width(4).at(104),
        Plane::of(Outer, 1, 16).at(108),
    ],
};

static Q4_K: BlockType = BlockType {
    name: "q4_k",
    block_size: SUPER_BLOCK,
    bytes: 144,
    format: two_level(integer(4, Mapping::Offset), 32, 6),
    planes: after_six_bit_pairs![Plane::of(Codes, 256, 4).width(32).at(16)],
};

static Q5_K: BlockType = BlockType {
    name: "q5_k",
    block_size: SUPER_BLOCK,
    bytes: 176,
    format: two_level(integer(5, Mapping::Offset), 32, 6),
    planes: after_six_bit_pairs![
        Plane::of(Codes, 256, 1).from(4).width(32).at(16),
        Plane::of(Codes, 256, 4).width(32).at(48)
    ],
};

static Q6_K: BlockType = BlockType {
    name: "q6_k",
    block_size: SUPER_BLOCK,
    bytes: 210,
    format: two_level(integer(6, Mapping::FullRange), 16, 8),
    planes: &[
        Plane::of(Codes, 256, 4).width(64),
        QUARTERS.from(4).at(128),
        Plane::of(Scales, 16, 8).signed().at(192),
        Plane::of(Outer, 1, 16).at(208),
    ],
};

static Q8_K: BlockType = BlockType {
    name: "q8_k",
    block_size: SUPER_BLOCK,
    bytes: 292,
    format: Format {
        rule: Rule::Ggml(Anchor::InverseExtreme),
        ..Format::of(integer(8, Mapping::Symmetric))
    },
    planes: &[
        Plane::of(Scales, 1, 32),
        Plane::of(Codes, 256, 8).signed().at(4),
        Plane::of(Codes, 256, 8).sums().at(260),
    ],
};

static IQ4_NL: BlockType = BlockType {
    name: "iq4_nl",
    block_size: 32,
    bytes: 18,
    format: Format {
        scale: Scale::Float(ScaleType::F16),
        rule: Rule::Search { block_size: 32 },
        ..Format::of(Element::Table(&IQ4))
    },
    planes: &[D, NIBBLES.at(2)],
};

static IQ4_XS: BlockType = BlockType {
    name: "iq4_xs",
    block_size: SUPER_BLOCK,
    bytes: 136,
    format: two_level(Element::Table(&IQ4), 32, 6),
    planes: &[
        Plane::of(Outer, 1, 16),
        Plane::of(Scales, 8, 2).from(4).width(1).at(2),
        Plane::of(Scales, 8, 4).width(1).at(4),
        Plane::of(Codes, 256, 4).width(16).at(8),
    ],
};

static TQ1_0: BlockType = BlockType {
    name: "tq1_0",
    block_size: SUPER_BLOCK,
    bytes: 54,
    format: closed(TRITS, Anchor::Peak, Rounding::TiesAway),
    planes: &[
        Plane::of(Codes, 160, 2).trits().width(32),
        Plane::of(Codes, 80, 2).after(160).trits().width(16).at(32),
        Plane::of(Codes, 16, 2).after(240).trits().width(4).at(48),
        D.at(52),
    ],
};

static TQ2_0: BlockType = BlockType {
    name: "tq2_0",
    block_size: SUPER_BLOCK,
    bytes: 66,
    format: closed(TRITS, Anchor::Peak, Rounding::TiesAway),
    planes: &[QUARTERS, D.at(64)],
};

pub(crate) static MXFP4: BlockType = BlockType {
    name: "ggml_mxfp4",
    block_size: 32,
    bytes: 17,
    format: format(
        Element::Float(Minifloat::E2M1),
        Scale::Float(ScaleType::E8M0),
        Rounding::TiesToZero,
        Rule::Ggml(Anchor::Logarithm),
    ),
    planes: &[Plane::of(Scales, 1, 8), NIBBLES.at(1)],
};
