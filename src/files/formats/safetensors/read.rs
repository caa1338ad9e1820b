//! Reading the header of a safetensors file.

use std::{collections::BTreeMap, fmt};

use safetensors::Dtype;
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::Value;

use super::tensor_set::RawTensor;
use crate::{
    Error, Result,
    files::{
        disk::{MAX_ENTRIES, MAX_HEADER, Region, check_disjoint, check_limit, checked_elements},
        plain,
    },
};

pub const METADATA: &str = "__metadata__";

/// Keeps duplicate names, which a map would hide, so that they can be refused.
#[derive(Default)]
struct Header {
    tensors: Vec<(String, Declared)>,
    metadata: Option<BTreeMap<String, Value>>,
}

#[derive(Deserialize)]
struct Declared {
    dtype: Dtype,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("tensors by name")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA {
                self.metadata = map.next_value()?;
                continue;
            }
            let named = |error| serde::de::Error::custom(format!("tensor `{name}`: {error}"));
            let declared = map.next_value().map_err(named)?;
            self.tensors.push((name, declared));
        }
        Ok(self)
    }
}

/// The tensors in the order of their bytes, and the metadata.
pub fn read_safetensors(file: &Region) -> Result<(Vec<RawTensor>, BTreeMap<String, String>)> {
    let length = bytemuck::pod_read_unaligned(&file.part("the header's length", 0, 8)?.read()?);
    check_limit("the header", "bytes", MAX_HEADER, length)?;
    let text = file.part("the header", 8, length)?.read()?;
    // The specification pads with spaces, and some writers with zeros.
    let end = text.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let mut parser = serde_json::Deserializer::from_slice(&text[..end]);
    let header = parser.deserialize_map(Header::default());
    let header = header.and_then(|header| parser.end().map(|()| header));
    let Header { mut tensors, metadata } =
        header.map_err(|error| Error::syntax("header", error))?;
    check_limit("the header", "tensors", MAX_ENTRIES, tensors.len() as u64)?;

    tensors.sort_by_key(|(_, declared)| declared.data_offsets);
    let raw_tensors = tensors.into_iter().map(|(name, declared)| {
        let bytes = declared.bytes(file, 8 + length).map_err(|error| error.of_tensor(&name))?;
        Ok(RawTensor { name, dtype: declared.dtype, shape: declared.shape, bytes })
    });
    let raw_tensors = raw_tensors.collect::<Result<Vec<_>>>()?;
    check_disjoint(raw_tensors.iter().map(|raw| (&raw.name[..], &raw.bytes)))?;
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    Ok((
        raw_tensors,
        metadata.into_iter().flatten().map(|(key, value)| (key, text(value))).collect(),
    ))
}

impl Declared {
    fn bytes(&self, file: &Region, data_start: u64) -> Result<Region> {
        let Self { dtype, shape, data_offsets: [start, end] } = self;
        let size = plain::size(*dtype, checked_elements(shape)?) as u64;
        if end.checked_sub(*start) != Some(size) {
            let expected = format!("{size} bytes for {} of shape {shape:?}", plain::name(*dtype));
            return Err(Error::malformed("its offsets", expected, format!("{start} to {end}")));
        }
        file.part("its data", data_start.saturating_add(*start), size)
    }
}
