//! Reading text files, as editors save them.

use std::path::Path;

use serde_json::Value;

use super::{
    bytes::Bytes,
    json::parse_json,
    limits::{MAX_HEADER, check_limit},
};
use crate::{Error, Result};

/// UTF-8 with or without a byte-order mark, or UTF-16 with one, as PowerShell writes.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = Bytes::map(path)?;
    check_limit("a text file", "bytes", MAX_HEADER, bytes.len() as u64)?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(Error::malformed("the text", "UTF-8", "another encoding")),
    }
}

pub fn read_json(path: &Path) -> Result<Value> {
    read_text(path).and_then(|text| parse_json(&text)).map_err(|error| error.of_file(path))
}
