//! Laying out a GGUF file of version 3.

mod keys;
mod llama_cpp;

use super::{cannot_hold, for_others, stream::Plan};
use crate::{
    Checkpoint, Error, Metadata, Result,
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

struct Typed {
    entry: Entry,
    id: u32,
    bytes: u64,
    /// The type of blocks that the checkpoint has for it, which its rows may not have allowed.
    asked: Option<u32>,
    /// Whether llama.cpp needs it in another type than the checkpoint's.
    is_spared: bool,
}

pub(super) fn plan(checkpoint: &Checkpoint, notes: &mut Vec<String>) -> Result<Plan> {
    check_limit("the header", "tensors", MAX_ENTRIES, checkpoint.entries.len() as u64)?;
    let architecture = keys::architecture(checkpoint)?;
    let tensors = checkpoint.entries.iter().map(|entry| {
        typed(entry, architecture.as_deref(), notes).map_err(|error| error.of_tensor(&entry.name))
    });
    let tensors = tensors.collect::<Result<Vec<_>>>()?;
    if architecture.is_some() {
        check_any_is_quantized(checkpoint, &tensors)?;
    }
    let mut spared = tensors.iter().filter(|tensor| tensor.is_spared);
    if let Some(Typed { entry, .. }) = spared.next() {
        let (name, count) = (&entry.name, 1 + spared.count());
        notes.push(format!(
            "tensors such as `{name}`, {count} in all, keep the types that llama.cpp needs"
        ));
    }
    let keys = keys::keys(checkpoint, &tensors)?;
    let alignment = gguf::alignment(&keys)?;

    let mut header = [gguf::MAGIC, &3u32.to_le_bytes()].concat();
    header.extend(
        [tensors.len(), keys.len()].map(|count| (count as u64).to_le_bytes()).as_flattened(),
    );
    keys.iter().for_each(|(key, value)| gguf::write_key(key, value, &mut header));
    let (mut offsets, mut end) = (Vec::new(), 0u64);
    for Typed { entry, id, bytes, .. } in &tensors {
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

fn typed(entry: &Entry, architecture: Option<&str>, notes: &mut Vec<String>) -> Result<Typed> {
    let entry = for_others(entry, FORMAT)?;
    let asked = entry.layout().and_then(|layout| types::block_id(layout.scheme()));
    let spared = architecture.and_then(|name| llama_cpp::spared(&entry, name));
    let is_spared = spared.is_some();
    let entry = spared.unwrap_or(entry);
    if architecture.is_some() {
        llama_cpp::check_type(&entry)?;
    }
    let entry = fitted(entry, notes)?;
    let (id, bytes) = stored_as(&entry)?;
    Ok(Typed { entry, id, bytes: bytes as u64, asked, is_spared })
}

/// In a model that is quantized already, a recipe finds only the floats that must stay.
fn check_any_is_quantized(checkpoint: &Checkpoint, tensors: &[Typed]) -> Result<()> {
    let is_pending = |entry: &Entry| matches!(entry.data, Data::Quantized { .. });
    let pairs = checkpoint.entries.iter().zip(tensors);
    let mut asked = pairs.filter(|(entry, _)| is_pending(entry)).map(|pair| pair.1).peekable();
    // A scheme of 16 bits is no type of blocks, and is done once the tensor has that type.
    let is_done =
        |tensor: &Typed| is_pending(&tensor.entry) || tensor.asked.is_none() && !tensor.is_spared;
    if asked.peek().is_none() || asked.any(is_done) {
        return Ok(());
    }
    let actual =
        "only tensors that llama.cpp needs in floats; `dequantize` first to change packed ones";
    Err(Error::malformed("quantizing", "a float weight", actual))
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

/// Its type's id, and its bytes.
fn stored_as(entry: &Entry) -> Result<(u32, usize)> {
    check_limit("a name in GGUF", "bytes", MAX_NAME, entry.name.len() as u64)?;
    check_limit("a shape in GGUF", "axes", MAX_AXES, entry.shape.len() as u64)?;
    let encoding = format!("`{}`", entry.encoding());
    Ok(match (&entry.data, entry.layout(), entry.dtype()) {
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
    })
}
