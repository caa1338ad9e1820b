//! JSON and TOML files, as editors save them.

use std::path::Path;

use serde_json::{Map, Value};

use super::{MAX_HEADER, check_limit, json, region::Region};
use crate::{Error, Recipe, Result};

/// UTF-8 with or without a byte-order mark, or UTF-16 with one, as PowerShell writes.
fn read_text(path: &Path) -> Result<String> {
    let bytes = Region::map(path)?;
    check_limit("a text file", "bytes", MAX_HEADER, bytes.len() as u64)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(Error::malformed("the text", "UTF-8", "another encoding")),
    }
}

pub(super) fn read_json(path: &Path) -> Result<Value> {
    read_text(path).and_then(|text| json::parse(&text)).map_err(|error| error.of_file(path))
}

impl Recipe {
    /// Reads a recipe from a `.toml` or a `.json` file, in any letter case.
    ///
    /// # Errors
    ///
    /// [`Error::File`], with the line or the key that is at fault.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        read_recipe(path).map_err(|error| error.of_file(path))
    }
}

fn read_recipe(path: &Path) -> Result<Recipe> {
    let text = read_text(path)?;
    let value = match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
        Some("json") => json::parse(&text)?,
        Some("toml") => toml::from_str(&text).map_err(|error| {
            let before = text.as_bytes().iter().take(error.span().map_or(0, |span| span.start));
            let line = 1 + before.filter(|&&byte| byte == b'\n').count();
            Error::syntax("TOML", format!("{} at line {line}", error.message()))
        })?,
        _ => {
            let expected = "one that ends in `.toml` or `.json`";
            return Err(Error::malformed("a recipe's name", expected, "another"));
        }
    };
    serde_json::from_value(lowered(value)?).map_err(|error| Error::syntax("recipe", error))
}

/// Patterns are left as they were typed, for messages.
fn lowered(value: Value) -> Result<Value> {
    Ok(match value {
        Value::String(text) => text.trim().to_lowercase().into(),
        Value::Array(items) => items.into_iter().map(lowered).collect::<Result<_>>()?,
        Value::Object(fields) => {
            let mut lower = Map::new();
            for (key, value) in fields {
                let key = key.to_lowercase();
                let value = if key == "pattern" { value } else { lowered(value)? };
                if lower.insert(key.clone(), value).is_some() {
                    return Err(Error::syntax("recipe", format!("duplicate field `{key}`")));
                }
            }
            lower.into()
        }
        other => other,
    })
}
