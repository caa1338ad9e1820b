//! Laying out a GGUF file of version 3.

use std::collections::BTreeMap;

use super::{cannot_hold, for_others, stream::Plan};
use crate::{
    Checkpoint, Metadata, Result,
    files::{
        MAX_ENTRIES, MAX_HEADER, check_limit,
        convert::quantized,
        entry::{Data, Entry},
        gguf::{self, types},
        plain,
    },
};

const FORMAT: &str = "GGUF";
/// ggml opens no file that is past these.
const MAX_NAME: usize = 63;
const MAX_AXES: usize = 4;
const FILE_TYPE: &str = "general.file_type";
const ARCHITECTURE: &str = "general.architecture";

struct Typed {
    entry: Entry,
    id: u32,
    bytes: u64,
}

pub(super) fn plan(checkpoint: &Checkpoint, notes: &mut Vec<String>) -> Result<Plan> {
    check_limit("the header", "tensors", MAX_ENTRIES, checkpoint.entries.len() as u64)?;
    let tensors = checkpoint.entries.iter().map(|entry| {
        let own = for_others(entry, FORMAT).and_then(|entry| fitted(entry, notes)).and_then(typed);
        own.map_err(|error| error.of_tensor(&entry.name))
    });
    let tensors = tensors.collect::<Result<Vec<_>>>()?;
    let keys = keys(checkpoint, &tensors)?;
    let alignment = gguf::alignment(&keys)?;

    let mut header = [gguf::MAGIC, &3u32.to_le_bytes()].concat();
    header.extend(
        [tensors.len(), keys.len()].map(|count| (count as u64).to_le_bytes()).as_flattened(),
    );
    keys.iter().for_each(|(key, value)| gguf::write_key(key, value, &mut header));
    let (mut offsets, mut end) = (Vec::new(), 0u64);
    for Typed { entry, id, bytes } in &tensors {
        header.extend(Metadata::from(&entry.name[..]).bytes);
        header.extend((entry.shape.len() as u32).to_le_bytes());
        header.extend(entry.shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
        header.extend(id.to_le_bytes());
        header.extend(end.to_le_bytes());
        offsets.push(end);
        end = (end + bytes).next_multiple_of(alignment);
    }
    check_limit("the header", "bytes", MAX_HEADER, header.len() as u64)?;
    let start = (header.len() as u64).next_multiple_of(alignment);
    let placed = |(Typed { entry, bytes, .. }, offset): (Typed, u64)| {
        (entry, Vec::from_iter(Some(start + offset..start + offset + bytes)))
    };
    Ok(Plan {
        header,
        tensors: tensors.into_iter().zip(offsets).map(placed).collect(),
        length: start + end,
        encode: |weight| Ok(vec![weight.packed.to_ggml()?]),
        rows: 1,
        takes_blocks: true,
    })
}

/// GGUF has no short blocks, so a tensor that is yet to be quantized may get another type.
fn fitted(entry: Entry, notes: &mut Vec<String>) -> Result<Entry> {
    let Data::Quantized { source, layout, device } = &entry.data else { return Ok(entry) };
    let (scheme, axis) = (layout.scheme(), entry.shape.len() - 1);
    let (cols, side) = (entry.shape[axis], types::side(scheme));
    let Some(id) = types::block_id(scheme).filter(|_| !cols.is_multiple_of(side)) else {
        return Ok(entry);
    };
    let other = match types::fallback(id).filter(|other| cols.is_multiple_of(types::side(other))) {
        Some(other) => quantized(source, &other, device)?,
        None => Entry::clone(source),
    };
    notes.push(format!(
        "tensor `{}`: blocks of {side} do not divide the {cols} values of axis {axis}, so it is {} and not {scheme}",
        entry.name,
        other.encoding()
    ));
    Ok(other)
}

fn typed(entry: Entry) -> Result<Typed> {
    check_limit("a name in GGUF", "bytes", MAX_NAME, entry.name.len() as u64)?;
    check_limit("a shape in GGUF", "axes", MAX_AXES, entry.shape.len() as u64)?;
    let encoding = format!("`{}`", entry.encoding());
    let (id, bytes) = match (&entry.data, entry.layout(), entry.dtype()) {
        (Data::Unknown { id, bytes }, ..) => (*id, bytes.len()),
        (_, Some(layout), _) => {
            let expected = format!("f16, bf16, {}", types::block_names());
            let id = types::block_id(layout.scheme())
                .ok_or_else(|| cannot_hold(FORMAT, expected, encoding))?;
            let (side, axis) = (types::side(layout.scheme()), entry.shape.len().saturating_sub(1));
            if !entry.shape.last().is_some_and(|cols| cols.is_multiple_of(side)) {
                let expected = format!("whole blocks of {side} on axis {axis}");
                return Err(cannot_hold(FORMAT, expected, format!("shape {:?}", entry.shape)));
            }
            (id, layout.ggml_bytes()?)
        }
        (.., dtype) => {
            let refused = || cannot_hold(FORMAT, "floats or signed integers", encoding);
            let (id, dtype) = dtype.and_then(types::plain_id).zip(dtype).ok_or_else(refused)?;
            (id, plain::size(dtype, entry.elements()))
        }
    };
    Ok(Typed { entry, id, bytes: bytes as u64 })
}

/// The checkpoint's metadata, with the keys that describe the tensors brought up to date.
fn keys(checkpoint: &Checkpoint, tensors: &[Typed]) -> Result<gguf::Keys> {
    let mut own = Checkpoint::new();
    own.metadata.clone_from(&checkpoint.metadata);
    if own.metadata(ARCHITECTURE).is_none() {
        own.metadata.insert(0, (ARCHITECTURE.into(), "unknown".into()));
    }
    if own.metadata(gguf::ALIGNMENT).is_some() {
        let alignment = gguf::alignment(&own.metadata)?;
        own.set_metadata(gguf::ALIGNMENT, alignment as u32);
    }
    if tensors.iter().any(|tensor| tensor.entry.layout().is_some()) {
        own.set_metadata("general.quantization_version", 2u32);
    }
    // By what was asked for, as llama.cpp has it, whatever the rows allowed.
    let mut changed = BTreeMap::<u32, usize>::new();
    for (asked, tensor) in checkpoint.entries.iter().zip(tensors) {
        if matches!(asked.data, Data::Quantized { .. } | Data::Decoded { .. }) {
            let id = asked.layout().and_then(|layout| types::block_id(layout.scheme()));
            *changed.entry(id.unwrap_or(tensor.id)).or_default() += asked.elements();
        }
    }
    match changed.into_iter().max_by_key(|own| own.1).map(|own| types::file_type(own.0)) {
        Some(Some(file_type)) => own.set_metadata(FILE_TYPE, file_type),
        Some(None) => own.metadata.retain(|(key, _)| key != FILE_TYPE),
        None => {}
    }
    Ok(own.metadata)
}
