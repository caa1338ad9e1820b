//! Typed access to the fields of a JSON object, with errors that name the field.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result, files::parse_json};

/// No size of a real model comes near it, and no product of two overflows.
const LARGEST: usize = 1 << 24;

#[derive(Debug, Clone, Default)]
pub(crate) struct Fields(pub Map<String, Value>);

impl Fields {
    pub fn parse(text: &str) -> Result<Self> {
        match parse_json(text)? {
            Value::Object(fields) => Ok(Self(fields)),
            _ => Err(Error::malformed("the JSON", "an object", "another value")),
        }
    }

    /// `None` for a field that is absent or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.0.get(key).unwrap_or(&Value::Null);
        let invalid = |error| Error::syntax("settings", format!("`{key}`: {error}"));
        serde::Deserialize::deserialize(value).map_err(invalid)
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| Error::malformed(key, "a value", "none"))
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        Ok(self.get(key)?.map(Self))
    }

    pub fn is_on(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.size_within(key, LARGEST)
    }

    pub fn size_within(&self, key: &str, largest: usize) -> Result<usize> {
        match self.require(key)? {
            size if (1..=largest).contains(&size) => Ok(size),
            size => Err(Error::malformed(key, format!("1 to {largest}"), size.to_string())),
        }
    }

    pub fn optional_size(&self, key: &str) -> Result<Option<usize>> {
        self.get::<Value>(key)?.map(|_| self.size(key)).transpose()
    }

    pub fn positive(&self, key: &str) -> Result<f64> {
        match self.require::<f64>(key)? {
            value if value > 0.0 => Ok(value),
            value => Err(Error::malformed(key, "a positive number", value.to_string())),
        }
    }

    pub fn optional_positive(&self, key: &str) -> Result<Option<f64>> {
        self.get::<Value>(key)?.map(|_| self.positive(key)).transpose()
    }

    /// What `layer_types` says of a block, if there is such a list.
    pub fn listed_as_sliding(&self, block: usize) -> Result<Option<bool>> {
        let Some(types) = self.get::<Vec<String>>("layer_types")? else { return Ok(None) };
        match types.get(block).map(String::as_str) {
            Some("sliding_attention") => Ok(Some(true)),
            Some("full_attention") => Ok(Some(false)),
            other => {
                let expected = format!("full_attention or sliding_attention for block {block}");
                Err(Error::malformed("layer_types", expected, other.unwrap_or("none")))
            }
        }
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.0.insert(key.into(), value.into());
    }

    /// Takes those of `defaults` that it lacks. A null stays, as it does in transformers.
    pub fn or(self, mut defaults: Self) -> Self {
        defaults.0.extend(self.0);
        defaults
    }
}
