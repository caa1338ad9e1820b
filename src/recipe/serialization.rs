//! What serde cannot derive: a step that is only its name, and a scheme that may be `none`.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, Visitor, value::MapAccessDeserializer},
};

use super::steps::Step;

pub(super) fn read_steps<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Step>, D::Error> {
    Ok(Vec::<AnyForm>::deserialize(input)?.into_iter().map(|step| step.0).collect())
}

struct AnyForm(Step);

impl<'de> Deserialize<'de> for AnyForm {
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
        serde_json::from_value(serde_json::json!({ name: {} })).map_err(E::custom)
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
