//! Scheme names: `ELEMENT[-GRANULARITY][-MAPPING][-SCALE TYPE][-min=FLOOR]`, in any letter case.

use std::{fmt, str::FromStr};

use super::{Granularity, Scheme, SchemeBuilder};
use crate::{
    Error, Mapping, Result, ScaleType,
    element::{Element, Half},
};

const MAPPINGS: [(&str, Mapping); 4] = [
    ("symmetric", Mapping::Symmetric),
    ("full", Mapping::FullRange),
    ("noclip", Mapping::NoClipping),
    ("affine", Mapping::Affine),
];
const SCALE_TYPES: [(&str, ScaleType); 3] =
    [("f32", ScaleType::F32), ("f16", ScaleType::F16), ("bf16", ScaleType::Bf16)];
const FLOOR: &str = "-min=";

fn word_for<T: PartialEq>(table: &[(&'static str, T)], value: &T) -> &'static str {
    table.iter().find(|entry| entry.1 == *value).map_or("", |entry| entry.0)
}

fn meaning_of<T: Copy>(table: &[(&str, T)], word: &str) -> Option<T> {
    table.iter().find(|entry| entry.0 == word).map(|entry| entry.1)
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let integer = match self.format.element {
            Element::Half(Half::F16) => return f.pad("f16"),
            Element::Half(Half::Bf16) => return f.pad("bf16"),
            Element::Integer(integer) => integer,
        };
        let (element, plain) = match integer.signed {
            true => ("int", Scheme::signed(integer.bits)),
            false => ("uint", Scheme::unsigned(integer.bits)),
        };
        let mut words = vec![format!("{element}{}", integer.bits)];
        match &self.granularity {
            Granularity::Tensor => {}
            Granularity::Axis(0) => words.push("channel".into()),
            Granularity::Axis(axis) => words.push(format!("axis{axis}")),
            Granularity::Block(block) => {
                let sides: Vec<_> = block.iter().map(usize::to_string).collect();
                let prefix = if block.len() == 1 { "g" } else { "" };
                words.push(format!("{prefix}{}", sides.join("x")));
            }
        }
        if integer.mapping != plain.integer.mapping {
            words.push(word_for(&MAPPINGS, &integer.mapping).into());
        }
        let unusual = |scale: &ScaleType| *scale != self.granularity.default_scale_type();
        if let Some(scale) = self.format.scale.filter(unusual) {
            words.push(word_for(&SCALE_TYPES, &scale).into());
        }
        let mut name = words.join("-");
        if let Some(bits) = self.format.min_scale_bits {
            name += &format!("{FLOOR}{:e}", f32::from_bits(bits));
        }
        f.pad(&name)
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
        match name.trim().to_ascii_lowercase().as_str() {
            "f16" => Ok(Self::f16()),
            "bf16" => Ok(Self::bf16()),
            lower => parse_integer(lower)
                .map_err(|reason| Error::Scheme { name: name.into(), reason })?
                .build(),
        }
    }
}

fn parse_integer(name: &str) -> Result<SchemeBuilder, String> {
    // The floor comes off first, because its exponent may hold a dash.
    let (name, floor) = name.split_once(FLOOR).map_or((name, None), |(a, b)| (a, Some(b)));
    let mut words = name.split('-');
    let element = words.next().unwrap_or_default();
    let mut builder = (number_after(element, "int").map(Scheme::signed))
        .or(number_after(element, "uint").map(Scheme::unsigned))
        .ok_or_else(|| format!("expected `intB`, `uintB`, `f16` or `bf16`, got `{element}`"))?;

    let mut seen = Vec::new();
    for word in words {
        let option;
        (option, builder) = if let Some(mapping) = meaning_of(&MAPPINGS, word) {
            ("mapping", builder.mapping(mapping))
        } else if let Some(scale_type) = meaning_of(&SCALE_TYPES, word) {
            ("scale type", builder.scale_type(scale_type))
        } else if let Some(granularity) = parse_granularity(word) {
            ("granularity", builder.granularity(granularity))
        } else {
            return Err(format!(
                "expected `channel`, `axisN`, `gN`, `RxC`, `symmetric`, `full`, `noclip`, \
                 `affine`, `f32`, `f16`, `bf16` or `min=X`, got `{word}`"
            ));
        };
        if seen.contains(&option) {
            return Err(format!("expected one {option}, got a second, `{word}`"));
        }
        seen.push(option);
    }
    match floor {
        None => Ok(builder),
        Some(floor) => (floor.parse().map(|floor| builder.min_scale(floor)))
            .map_err(|_| format!("expected a number to end the name after `min=`, got `{floor}`")),
    }
}

fn parse_granularity(word: &str) -> Option<Granularity> {
    let tile = || {
        let sides: Vec<_> = word.split('x').map(|side| side.parse().ok()).collect::<Option<_>>()?;
        (sides.len() > 1).then_some(Granularity::Block(sides))
    };
    ((word == "channel").then_some(Granularity::Axis(0)))
        .or(number_after(word, "axis").map(Granularity::Axis))
        .or(number_after(word, "g").map(|size| Granularity::Block(vec![size])))
        .or_else(tile)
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
