//! Scheme names: an element or a standard format, then options after dashes, in any letter case.

use std::{fmt, str::FromStr};

use super::{
    Granularity, Scheme, SchemeBuilder, ggml,
    spec::{Kind, Spec},
    suggest,
};
use crate::{
    Error, FloatType, Mapping, PowerRounding, Result, ScaleType,
    format::element::{Minifloat, Table, table::NF4},
};

static ELEMENTS: &[(&str, Kind)] = &[
    ("nf4", Kind::Table(&NF4)),
    ("binary", Kind::Binary),
    ("ternary", Kind::Ternary),
    ("bitnet", Kind::BitNet),
];
const HALVES: [(&str, Minifloat); 2] = [("f16", Minifloat::F16), ("bf16", Minifloat::BF16)];
/// An element, a group size and a scale type.
const STANDARDS: [(&str, (FloatType, usize, ScaleType)); 6] = [
    ("mxfp8", (FloatType::E4M3, 32, ScaleType::E8M0)),
    ("mxfp8_e5m2", (FloatType::E5M2, 32, ScaleType::E8M0)),
    ("mxfp6", (FloatType::E2M3, 32, ScaleType::E8M0)),
    ("mxfp6_e3m2", (FloatType::E3M2, 32, ScaleType::E8M0)),
    ("mxfp4", (FloatType::E2M1, 32, ScaleType::E8M0)),
    ("nvfp4", (FloatType::E2M1, 16, ScaleType::E4M3)),
];
const MAPPINGS: [(&str, Mapping); 5] = [
    ("symmetric", Mapping::Symmetric),
    ("full", Mapping::FullRange),
    ("noclip", Mapping::NoClipping),
    ("affine", Mapping::Affine),
    ("offset", Mapping::Offset),
];
const SCALE_TYPES: [(&str, ScaleType); 6] = [
    ("f32", ScaleType::F32),
    ("f16", ScaleType::F16),
    ("bf16", ScaleType::Bf16),
    ("e8m0", ScaleType::E8M0),
    ("e4m3", ScaleType::E4M3),
    ("plain_e4m3", ScaleType::PlainE4M3),
];
const POWERS: [(&str, PowerRounding); 4] = [
    ("floor", PowerRounding::Floor),
    ("ceil", PowerRounding::Ceil),
    ("even", PowerRounding::Even),
    ("rceil", PowerRounding::RatioCeil),
];

fn word_for<T: PartialEq>(table: &[(&str, T)], value: &T) -> Option<String> {
    table.iter().find(|entry| entry.1 == *value).map(|entry| entry.0.into())
}

fn meaning_of<T: Copy>(table: &[(&str, T)], word: &str) -> Option<T> {
    table.iter().find(|entry| entry.0 == word).map(|entry| entry.1)
}

fn words<'a, T>(table: &'a [(&'a str, T)]) -> impl Iterator<Item = &'a str> {
    table.iter().map(|entry| entry.0)
}

fn joined<T: ToString>(values: &[T], separator: &str) -> String {
    values.iter().map(T::to_string).collect::<Vec<_>>().join(separator)
}

impl Spec {
    pub(super) fn name(&self) -> String {
        let unless = |is_default: bool, word: Option<String>| word.filter(|_| !is_default);
        let float = |key: &str, bits: u32| format!("{key}={:e}", f32::from_bits(bits));
        let standard = match (self.kind, &self.granularity) {
            (Kind::Half(half), _) => return word_for(&HALVES, &half).unwrap_or_default(),
            (Kind::Ggml(kind), _) => return kind.name.into(),
            (Kind::Float(float), Granularity::Block(block)) if block.len() == 1 => {
                word_for(&STANDARDS, &(float, block[0], self.scale_type()))
            }
            _ => None,
        };
        let is_standard = standard.is_some();
        let is_usual = is_standard || self.scale_type() == self.default_scale_type();
        let words = [
            standard.or_else(|| self.element_word()),
            unless(is_standard, self.granularity_word()),
            unless(self.mapping == Self::of(self.kind).mapping, word_for(&MAPPINGS, &self.mapping)),
            unless(is_usual, word_for(&SCALE_TYPES, &self.scale_type())),
            unless(self.power == PowerRounding::default(), word_for(&POWERS, &self.power)),
            self.overflows.then(|| "overflow".into()),
            self.threshold.map(|bits| float("threshold", bits)),
            self.seed.map(|seed| format!("seed={seed}")),
            self.min_scale.map(|bits| float("min", bits)),
        ];
        words.into_iter().flatten().collect::<Vec<_>>().join("-")
    }

    fn element_word(&self) -> Option<String> {
        word_for(ELEMENTS, &self.kind).or(match self.kind {
            Kind::Float(float) => word_for(FloatType::NAMED, &float),
            Kind::Integer { bits, signed: true } => Some(format!("int{bits}")),
            Kind::Integer { bits, signed: false } => Some(format!("uint{bits}")),
            Kind::Table(table) => Some(format!("table({})", joined(table.levels(), ","))),
            _ => None,
        })
    }

    fn granularity_word(&self) -> Option<String> {
        Some(match &self.granularity {
            Granularity::Tensor => return self.names_one_scale.then(|| "tensor".into()),
            Granularity::Axis(0) => "channel".into(),
            Granularity::Axis(axis) => format!("axis{axis}"),
            Granularity::Block(block) if block.len() == 1 => format!("g{}", block[0]),
            Granularity::Block(block) => joined(block, "x"),
        })
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.spec.name())
    }
}

impl fmt::Debug for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Scheme {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let fault = |reason| Error::Scheme { name: name.into(), reason };
        let lower = name.trim().to_ascii_lowercase();
        let (element, options) = split(&lower);
        let block_type = ggml::TYPES.iter().copied().find(|kind| kind.name == element);
        match (meaning_of(&HALVES, element).map(Self::half).or(block_type.map(Self::ggml)), options)
        {
            (Some(complete), None) => Ok(complete),
            (Some(_), Some(options)) => {
                Err(fault(format!("expected no options after `{element}`, got `{options}`")))
            }
            (None, _) => parse(element, options).map_err(fault)?.build(),
        }
    }
}

/// Takes the first word off. A dash in a table, a negative number or an exponent ends no word.
fn split(name: &str) -> (&str, Option<&str>) {
    let ends_word = |before: &str| {
        let is_in_number = before.contains('=') && before.ends_with(['=', 'e']);
        !is_in_number && before.contains('(') == before.contains(')')
    };
    let end = name.match_indices('-').map(|(at, _)| at).find(|&at| ends_word(&name[..at]));
    end.map_or((name, None), |at| (&name[..at], Some(&name[at + 1..])))
}

fn parse(element: &str, mut options: Option<&str>) -> Result<SchemeBuilder, String> {
    let (mut builder, mut seen) = match meaning_of(&STANDARDS, element) {
        Some((float, size, scale_type)) => (
            Scheme::float(float).group(size).scale_type(scale_type),
            vec!["granularity", "scale type"],
        ),
        None => (parse_element(element)?, Vec::new()),
    };
    while let Some(rest) = options {
        let (word, option);
        (word, options) = split(rest);
        (option, builder) = parse_option(word, builder)?;
        if seen.contains(&option) {
            return Err(format!("expected one {option}, got a second, `{word}`"));
        }
        seen.push(option);
    }
    Ok(builder)
}

fn parse_element(word: &str) -> Result<SchemeBuilder, String> {
    if let Some(levels) = word.strip_prefix("table(").and_then(|rest| rest.strip_suffix(')')) {
        let levels = levels.split(',').map(|level| number("table(", level.trim()));
        return Ok(Kind::Table(Table::of(&levels.collect::<Result<Vec<_>, _>>()?)?).builder());
    }
    (number_after(word, "int").map(Scheme::signed))
        .or(number_after(word, "uint").map(Scheme::unsigned))
        .or(meaning_of(FloatType::NAMED, word).map(Scheme::float))
        .or(meaning_of(ELEMENTS, word).map(Kind::builder))
        .ok_or_else(|| {
            let integers = ["int4", "int8", "uint4", "uint8"];
            let known = (words(&HALVES).chain(integers).chain(words(FloatType::NAMED)))
                .chain(words(ELEMENTS))
                .chain(words(&STANDARDS))
                .chain(ggml::TYPES.iter().map(|kind| kind.name));
            let nearest = suggest::element(word, known);
            format!("expected a known name, got `{word}`; the nearest is `{nearest}`")
        })
}

/// Also returns which option the word is.
fn parse_option(
    word: &str,
    builder: SchemeBuilder,
) -> Result<(&'static str, SchemeBuilder), String> {
    Ok(if let Some(mapping) = meaning_of(&MAPPINGS, word) {
        ("mapping", builder.mapping(mapping))
    } else if let Some(scale_type) = meaning_of(&SCALE_TYPES, word) {
        ("scale type", builder.scale_type(scale_type))
    } else if let Some(power) = meaning_of(&POWERS, word) {
        ("power rounding", builder.power_rounding(power))
    } else if let Some(granularity) = parse_granularity(word) {
        ("granularity", builder.granularity(granularity))
    } else if word == "overflow" {
        ("`overflow`", builder.overflow())
    } else if let Some(value) = word.strip_prefix("threshold=") {
        ("threshold", builder.threshold(number("threshold=", value)?))
    } else if let Some(value) = word.strip_prefix("seed=") {
        ("seed", builder.stochastic(number("seed=", value)?))
    } else if let Some(value) = word.strip_prefix("min=") {
        ("minimum scale", builder.min_scale(number("min=", value)?))
    } else {
        let size: String = word.matches(|digit: char| digit.is_ascii_digit()).take(6).collect();
        let group = format!("g{}", if size.is_empty() { "32" } else { &size });
        let others = [&group, "tensor", "channel", "overflow", "threshold=X", "seed=N", "min=X"];
        let known = others.into_iter().chain(words(&MAPPINGS)).chain(words(&SCALE_TYPES));
        let nearest = suggest::nearest(word, known.chain(words(&POWERS)).map(|name| (name, name)));
        return Err(format!("expected an option, got `{word}`; the nearest is `{nearest}`"));
    })
}

fn parse_granularity(word: &str) -> Option<Granularity> {
    let tile = || {
        let block_sizes: Vec<_> =
            word.split('x').map(|block_size| block_size.parse().ok()).collect::<Option<_>>()?;
        (block_sizes.len() > 1).then_some(Granularity::Block(block_sizes))
    };
    ((word == "channel").then_some(Granularity::Axis(0)))
        .or((word == "tensor").then_some(Granularity::Tensor))
        .or(number_after(word, "axis").map(Granularity::Axis))
        .or(number_after(word, "g").map(|size| Granularity::Block(vec![size])))
        .or_else(tile)
}

fn number<T: FromStr>(key: &str, text: &str) -> Result<T, String> {
    text.parse().map_err(|_| format!("expected a number after `{key}`, got `{text}`"))
}

fn number_after<T: FromStr>(word: &str, prefix: &str) -> Option<T> {
    word.strip_prefix(prefix)?.parse().ok()
}

impl TryFrom<String> for Scheme {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
    }
}

impl From<Scheme> for String {
    fn from(scheme: Scheme) -> Self {
        scheme.to_string()
    }
}
