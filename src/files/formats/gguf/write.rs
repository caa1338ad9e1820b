//! Laying out a GGUF file of version 3.

use super::{
    choose_types::{GgufTensor, check_any_is_quantized, choose_type},
    read::{MAGIC, alignment},
    write_metadata::{architecture, updated_keys},
};
use crate::{
    Result,
    files::{
        disk::{MAX_ENTRIES, MAX_HEADER, check_limit},
        formats::plan::{Placed, Plan},
        metadata::{Metadata, write_key},
        tensors::{Contents, Entry},
    },
};

pub fn plan_gguf(contents: &Contents, notes: &mut Vec<String>) -> Result<Plan> {
    check_limit("the header", "tensors", MAX_ENTRIES, contents.entries.len() as u64)?;
    let architecture = architecture(contents)?;
    let tensors = contents.entries.iter().flat_map(Entry::with_ggml_scale).map(|entry| {
        choose_type(entry, architecture.as_deref(), notes)
            .map_err(|error| error.of_tensor(&entry.name))
    });
    let tensors = tensors.collect::<Result<Vec<_>>>()?;
    if architecture.is_some() {
        check_any_is_quantized(contents, &tensors)?;
    }
    let mut spared = tensors.iter().filter(|tensor| tensor.is_spared);
    if let Some(GgufTensor { entry, .. }) = spared.next() {
        let (name, count) = (&entry.name, 1 + spared.count());
        notes.push(format!(
            "tensors such as `{name}`, {count} in all, keep the types that llama.cpp needs"
        ));
    }
    let keys = updated_keys(contents, &tensors)?;
    let alignment = alignment(&keys)?;

    let mut header = [MAGIC, &3u32.to_le_bytes()].concat();
    header.extend(
        [tensors.len(), keys.0.len()].map(|count| (count as u64).to_le_bytes()).as_flattened(),
    );
    keys.0.iter().for_each(|(key, value)| write_key(key, value, &mut header));
    let (mut offsets, mut end) = (Vec::new(), 0u64);
    for GgufTensor { entry, id, bytes, .. } in &tensors {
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
    let placed = |(GgufTensor { entry, bytes, .. }, offset): (GgufTensor, u64)| Placed {
        entry,
        ranges: Vec::from_iter(Some(start + offset..start + offset + bytes)),
    };
    Ok(Plan {
        header,
        tensors: tensors.into_iter().zip(offsets).map(placed).collect(),
        length: start + end,
        encode: |weight| Ok(vec![weight.packed.to_ggml()?]),
        row_multiple: 1,
        copies_ggml_blocks: true,
    })
}
