//! The manifest of our file, which says which safetensors tensors make up each packed one.

use std::collections::BTreeMap;

use cubequant::{Layout, Scheme};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    Error, Recipe, Result,
    files::tensors::{Extras, is_default},
};

/// The key of the manifest in the file's metadata.
pub const KEY: &str = "cubequant";
pub const VERSION: u32 = 2;

/// The suffixes that name the parts of a packed tensor. A part with no words is left out.
pub const CODES: &str = ":codes";
pub const PARAMS: [&str; 3] = [":scales", ":origins", ":outer_scales"];
pub const COLUMNS: &str = ":columns";
pub const INPUT_SCALES: &str = ":input_scales";
/// The tensor with the metadata that is not text, in GGUF's encoding.
pub const TYPED_METADATA: &str = ":metadata";

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Manifest {
    pub version: u32,
    pub tensors: BTreeMap<String, PackedRecord>,
    /// The tensor whose data each of these names shares.
    #[serde(skip_serializing_if = "is_default")]
    pub ties: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "is_default")]
    pub layers: BTreeMap<String, Extras>,
    #[serde(skip_serializing_if = "is_default")]
    pub recipe: Option<Recipe>,
    /// Whether a model that loads the file takes its float types.
    #[serde(skip_serializing_if = "is_default")]
    pub keeps_types: bool,
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PackedRecord {
    pub scheme: Scheme,
    pub shape: Vec<usize>,
    /// The shape that the scheme is applied to, if that is another.
    #[serde(default, skip_serializing_if = "is_default")]
    pub packed_shape: Option<Vec<usize>>,
    /// The block size of the Hadamard rotation of its inputs.
    #[serde(default, skip_serializing_if = "is_default")]
    pub rotation: Option<usize>,
}

impl Manifest {
    pub fn parse(text: &str) -> Result<Self> {
        let syntax = |error| Error::syntax("manifest", error);
        let value: Value = serde_json::from_str(text).map_err(syntax)?;
        // A later version may have any fields.
        match value["version"].as_u64().filter(|&version| version > 0) {
            None => {
                Err(Error::malformed("the manifest", "a version", value["version"].to_string()))
            }
            Some(found) if found > u64::from(VERSION) => {
                Err(Error::NewerVersion { found, newest: VERSION })
            }
            Some(_) => serde_json::from_value(value).map_err(syntax),
        }
    }
}

/// The shape of the code words.
pub fn code_shape(layout: &Layout) -> [usize; 2] {
    let rows: usize = layout.shape().iter().rev().skip(1).product();
    [rows, layout.code_words() / rows.max(1)]
}
