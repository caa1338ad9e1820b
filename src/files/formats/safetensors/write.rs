//! Laying out a safetensors file.

use std::{cmp::Reverse, collections::BTreeMap, ops::Range};

use safetensors::Dtype;
use serde_json::{Map, Value, json};

use super::read::METADATA;
use crate::{
    Error, Result,
    files::{
        disk::{MAX_ENTRIES, MAX_HEADER, check_limit, checked_elements},
        formats::plan::{Encoder, Placed, Plan},
        plain,
        tensors::Entry,
    },
};

/// One tensor of the file. A packed tensor has several: its codes, its scales and so on.
pub struct Part {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

impl Part {
    pub fn new(name: impl Into<String>, dtype: Dtype, shape: impl Into<Vec<usize>>) -> Self {
        Self { name: name.into(), dtype, shape: shape.into() }
    }
}

/// A checkpoint's tensor, and the tensors of the file that hold it.
pub struct EntryParts {
    pub entry: Entry,
    pub parts: Vec<Part>,
}

impl EntryParts {
    pub fn plain(entry: Entry) -> Result<Self> {
        let dtype = entry.dtype().ok_or_else(|| entry.unreadable().of_tensor(&entry.name))?;
        Ok(Self { parts: vec![Part::new(&entry.name, dtype, &entry.shape[..])], entry })
    }
}

/// The bytes that start the file, and where each part goes.
fn header(
    parts: &[&Part],
    metadata: BTreeMap<String, String>,
) -> Result<(Vec<u8>, Vec<Range<u64>>)> {
    check_limit("the header", "tensors", MAX_ENTRIES, parts.len() as u64)?;
    let size = |part: &Part| plain::size(part.dtype, part.shape.iter().product()) as u64;
    // The format allows no padding, so parts are sorted by alignment, the widest first.
    let mut order = Vec::from_iter(0..parts.len());
    order.sort_by_key(|&index| Reverse(size(parts[index]).trailing_zeros().min(3)));
    let mut fields = Map::from_iter([(METADATA.into(), json!(metadata))]);
    let (mut ranges, mut end) = (vec![0..0; parts.len()], 0);
    for index in order {
        let Part { name, dtype, shape } = parts[index];
        checked_elements(shape).map_err(|error| error.of_tensor(name))?;
        let offsets = [end, end + size(parts[index])];
        (ranges[index], end) = (offsets[0]..offsets[1], offsets[1]);
        let declared = json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets });
        if fields.insert(name.clone(), declared).is_some() {
            return Err(Error::duplicate(name));
        }
    }
    let mut text = Value::from(fields).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    check_limit("the header", "bytes", MAX_HEADER, text.len() as u64)?;
    let start = 8 + text.len() as u64;
    let ranges = ranges.into_iter().map(|range| start + range.start..start + range.end);
    Ok(([&(start - 8).to_le_bytes()[..], &text].concat(), ranges.collect()))
}

/// The parts of each of `tensors` must be in the order that `encode` gives them.
pub fn safetensors_plan(
    tensors: Vec<EntryParts>,
    metadata: BTreeMap<String, String>,
    encode: Encoder,
    row_multiple: usize,
) -> Result<Plan> {
    let parts: Vec<_> = tensors.iter().flat_map(|tensor| &tensor.parts).collect();
    let (header, ranges) = header(&parts, metadata)?;
    let length = ranges.iter().map(|range| range.end).max().unwrap_or(header.len() as u64);
    let mut ranges = ranges.into_iter();
    let placed = |EntryParts { entry, parts }| Placed {
        entry,
        ranges: ranges.by_ref().take(parts.len()).collect(),
    };
    let tensors = tensors.into_iter().map(placed).collect();
    Ok(Plan { header, tensors, length, encode, row_multiple, copies_ggml_blocks: false })
}
