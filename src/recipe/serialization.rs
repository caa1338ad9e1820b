//! The parts of a recipe that serde cannot derive. A step that has options may be just its name, for their defaults.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{
        Error, MapAccess, Visitor,
        value::{MapAccessDeserializer, StrDeserializer},
    },
};

use super::steps::{Descent, Gptq, Hadamard, SmoothQuant, Step};

pub(crate) fn read_steps<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Step>, D::Error> {
    Ok(Vec::<Spelled>::deserialize(input)?.into_iter().map(|spelled| spelled.0).collect())
}

struct Spelled(Step);

impl<'de> Deserialize<'de> for Spelled {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        // An untagged enum would hide which option was wrong.
        input.deserialize_any(NameOrTable).map(Self)
    }
}

struct NameOrTable;

impl<'de> Visitor<'de> for NameOrTable {
    type Value = Step;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a step's name, or a table from its name to its options")
    }

    fn visit_str<E: Error>(self, name: &str) -> Result<Step, E> {
        let with_options = [
            Step::Hadamard(Hadamard::default()),
            Step::SmoothQuant(SmoothQuant::default()),
            Step::Gptq(Gptq::default()),
            Step::LearnedRounding(Descent::default()),
            Step::Distill(Descent::default()),
        ];
        let found = with_options.into_iter().find(|step| step.name() == name);
        found.map_or_else(|| Step::deserialize(StrDeserializer::new(name)), Ok)
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Step, A::Error> {
        Step::deserialize(MapAccessDeserializer::new(table))
    }
}

/// A scheme's name, or `none`.
pub(crate) mod scheme_or_none {
    use cubequant::Scheme;
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    const NONE: &str = "none";

    pub fn name(scheme: Option<&Scheme>) -> String {
        scheme.map_or(NONE.into(), Scheme::to_string)
    }

    pub fn serialize<S: Serializer>(scheme: &Option<Scheme>, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&name(scheme.as_ref()))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Scheme>, D::Error> {
        let name = String::deserialize(input)?;
        let is_scheme = !name.trim().eq_ignore_ascii_case(NONE);
        is_scheme.then(|| name.parse()).transpose().map_err(D::Error::custom)
    }
}
