//! JSON as Python writes it, with `Infinity` and `NaN`, which JSON5 has too.

use std::fmt;

use serde::{
    Deserializer,
    de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor},
};
use serde_json::{Map, Value, json};

use crate::{Error, Result};

/// The parser has no limit on nesting, and would overflow the stack.
const MAX_DEPTH: usize = 128;

pub fn parse_json(text: &str) -> Result<Value> {
    let root: Root = json5::from_str(text).map_err(|error| Error::syntax("JSON", error))?;
    Ok(root.0)
}

struct Root(Value);

impl<'de> de::Deserialize<'de> for Root {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Level(0)).map(Self)
    }
}

/// Reads a value at this depth of nesting.
#[derive(Clone, Copy)]
struct Level(usize);

impl<'de> DeserializeSeed<'de> for Level {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Value, D::Error> {
        if self.0 > MAX_DEPTH {
            return Err(de::Error::custom(format!("more than {MAX_DEPTH} levels")));
        }
        input.deserialize_any(self)
    }
}

macro_rules! as_they_are {
    ($($visit:ident: $rust:ty),*) => {$(
        fn $visit<E>(self, value: $rust) -> Result<Value, E> {
            Ok(value.into())
        }
    )*};
}

impl<'de> Visitor<'de> for Level {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    as_they_are!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    /// `Value` would turn a float that is not finite into `null`, so it gets the spelling that
    /// transformers uses.
    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        let name = match value {
            f64::INFINITY => "Infinity",
            f64::NEG_INFINITY => "-Infinity",
            _ if value.is_nan() => "NaN",
            _ => return Ok(value.into()),
        };
        Ok(json!({ "__float__": name }))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(Self(self.0 + 1)).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(key) = fields.next_key::<String>()? {
            object.insert(key, fields.next_value_seed(Self(self.0 + 1))?);
        }
        Ok(object.into())
    }
}
