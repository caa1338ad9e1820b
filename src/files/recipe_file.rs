//! Reading a recipe from a file.

use std::path::Path;

use serde_json::{Map, Value};

use super::disk::{parse_json, read_text};
use crate::{Error, Recipe, Result};

impl Recipe {
    /// Reads a recipe from a `.toml` or a `.json` file, in any letter case.
    ///
    /// ```
    /// # let folder = tempfile::tempdir()?;
    /// # let path = folder.path().join("recipe.toml");
    /// std::fs::write(&path, r#"default = "uint4-g32""#)?;
    /// let recipe = burn_cubequant::Recipe::from_file(&path)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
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
        Some("json") => parse_json(&text)?,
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

/// Lowercases keys and values, except patterns, which messages quote as they were typed.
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
