//! JSON and TOML files, as editors save them.

use std::path::Path;

use serde_json::{Map, Value};

use super::{MAX_HEADER, check_limit, region::Region};
use crate::{Error, Recipe, Result};

/// UTF-8 with or without a byte-order mark, or UTF-16 with one, as PowerShell writes.
fn read_text(path: &Path) -> Result<String> {
    let bytes = Region::map(path)?;
    check_limit("a text file", "bytes", MAX_HEADER, bytes.len() as u64)?;
    let wide = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match *bytes {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
        _ => String::from_utf8(bytes.to_vec()).ok().filter(|text| !text.contains('\0')),
    };
    let text = text.ok_or_else(|| Error::malformed("the text", "UTF-8", "another encoding"))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

pub(super) fn read_json(path: &Path) -> Result<Value> {
    let parse = |text: String| {
        serde_json::from_str(&text)
            .or_else(|error| serde_json::from_str(&without_python_floats(&text)).map_err(|_| error))
            .map_err(|error| Error::syntax("JSON", error))
    };
    read_text(path).and_then(parse).map_err(|error| error.of_file(path))
}

/// Python writes `Infinity` and `NaN` into the `config.json` of some models.
fn without_python_floats(text: &str) -> String {
    let huge =
        |text: &str, word: &str| text.replace(&format!("{word}Infinity"), &format!("{word}1e308"));
    huge(&huge(text, " "), " -").replace(": NaN", ": null")
}

impl Recipe {
    /// Reads a recipe in TOML or JSON, in any letter case.
    ///
    /// # Errors
    ///
    /// [`Error::File`], with the line or the key that is at fault.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        read_text(path).and_then(|text| parse_recipe(&text)).map_err(|error| error.of_file(path))
    }
}

fn parse_recipe(text: &str) -> Result<Recipe> {
    // Old Macs end lines with a carriage return alone.
    let text = &text.replace("\r\n", "\n").replace('\r', "\n");
    let value = if text.trim_start().starts_with('{') {
        serde_json::from_str(text).map_err(|error| Error::syntax("JSON", error))?
    } else {
        toml::from_str(text).map_err(|error| {
            let before = text.as_bytes().iter().take(error.span().map_or(0, |span| span.start));
            let line = 1 + before.filter(|&&byte| byte == b'\n').count();
            Error::syntax("TOML", format!("{} at line {line}", error.message()))
        })?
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
