//! The safetensors container: a length, a JSON header, and the tensors' bytes.
//!
//! The `safetensors` crate's own reader says too little of what is wrong with a file, and its writer
//! wants each tensor whole.

use std::{cmp::Reverse, collections::BTreeMap, fmt, ops::Range};

use ::safetensors::Dtype;
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::{Map, Value, json};

use super::{
    MAX_ENTRIES, MAX_HEADER, check_limit, checked_elements, plain,
    pool::Raw,
    region::{Region, check_disjoint},
};
use crate::{Error, Result};

const METADATA: &str = "__metadata__";

/// Unlike a map, it keeps both tensors of one name, so that they can be refused.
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
pub(super) fn read(file: &Region) -> Result<(Vec<Raw>, BTreeMap<String, String>)> {
    let length = bytemuck::pod_read_unaligned(&file.part("the header's length", 0, 8)?);
    check_limit("the header", "bytes", MAX_HEADER, length)?;
    let text = file.part("the header", 8, length)?;
    // The specification pads with spaces, and some writers with zeros.
    let end = text.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let mut parser = serde_json::Deserializer::from_slice(&text[..end]);
    let header = parser.deserialize_map(Header::default());
    let header = header.and_then(|header| parser.end().map(|()| header));
    let Header { mut tensors, metadata } =
        header.map_err(|error| Error::syntax("header", error))?;
    check_limit("the header", "tensors", MAX_ENTRIES, tensors.len() as u64)?;

    tensors.sort_by_key(|(_, declared)| declared.data_offsets);
    let raws = tensors.into_iter().map(|(name, declared)| {
        let bytes = declared.bytes(file, 8 + length).map_err(|error| error.of_tensor(&name))?;
        Ok(Raw { name, dtype: declared.dtype, shape: declared.shape, bytes })
    });
    let raws = raws.collect::<Result<Vec<_>>>()?;
    check_disjoint(raws.iter().map(|raw| (&raw.name[..], &raw.bytes)))?;
    let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    Ok((raws, metadata.into_iter().flatten().map(|(key, value)| (key, text(value))).collect()))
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

/// A tensor that is to be written.
pub(super) struct Part {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Part {
    pub fn new(name: impl Into<String>, dtype: Dtype, shape: impl Into<Vec<usize>>) -> Self {
        Self { name: name.into(), dtype, shape: shape.into() }
    }
}

/// The bytes that start the file, and where each part goes.
pub(super) fn header(
    parts: &[&Part],
    metadata: BTreeMap<String, String>,
) -> Result<(Vec<u8>, Vec<Range<u64>>)> {
    check_limit("the header", "tensors", MAX_ENTRIES, parts.len() as u64)?;
    let size = |part: &Part| plain::size(part.dtype, part.shape.iter().product()) as u64;
    // The format allows no gaps, so parts that would put the next out of line come last.
    let mut order = Vec::from_iter(0..parts.len());
    order.sort_by_key(|&index| Reverse(size(parts[index]).trailing_zeros().min(3)));
    let mut fields = Map::from_iter([(METADATA.into(), json!(metadata))]);
    let (mut places, mut end) = (vec![0..0; parts.len()], 0);
    for index in order {
        let Part { name, dtype, shape } = parts[index];
        checked_elements(shape).map_err(|error| error.of_tensor(name))?;
        let offsets = [end, end + size(parts[index])];
        (places[index], end) = (offsets[0]..offsets[1], offsets[1]);
        let declared = json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets });
        if fields.insert(name.clone(), declared).is_some() {
            return Err(Error::duplicate(name));
        }
    }
    let mut text = Value::from(fields).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    check_limit("the header", "bytes", MAX_HEADER, text.len() as u64)?;
    let start = 8 + text.len() as u64;
    let places = places.into_iter().map(|place| start + place.start..start + place.end);
    Ok(([&(start - 8).to_le_bytes()[..], &text].concat(), places.collect()))
}
