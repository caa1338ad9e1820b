//! Files of Burn's `SafetensorsStore`, whose linear layers may be either way round.
//!
//! The store writes `[inputs, outputs]`. `LinearLayout::Col` transposes that,
//! `BurnToPyTorchAdapter` transposes it again, and the file records neither. A checkpoint always
//! has the outputs first, so opening guesses which matrices to transpose, and records its guess. A
//! wrong guess only changes the axis along which groups run: loading decides again from the model's
//! layers.

use crate::{
    LayerKind, Result,
    files::{
        names::last_part,
        tensors::{Contents, Entry, swapped_axes},
    },
};

const PRODUCER: &str = "producer";

/// Whether `BurnToPyTorchAdapter` was used, if the metadata says.
pub fn declares_adapter(contents: &Contents) -> Option<bool> {
    match &*contents.metadata.get("format")?.as_str()? {
        "pt" => Some(true),
        "burn" => Some(false),
        _ => None,
    }
}

/// Whether Burn's store wrote the file. If so, that mark moves from the metadata to the matrices, so
/// that a copy in another format is not taken for the store's.
pub fn take_mark(contents: &mut Contents) -> bool {
    let is_from_burn = contents.metadata.get(PRODUCER) == Some(&"burn".into());
    if is_from_burn {
        contents.metadata.remove(PRODUCER);
        let matrices = contents.entries.iter_mut().filter(|entry| entry.shape.len() == 2);
        matrices.for_each(|entry| entry.extras.from_burn = true);
    }
    is_from_burn
}

/// Transposes the linear layers that seem to have their inputs first.
pub fn put_outputs_first(contents: &mut Contents) -> Result<()> {
    let entries = || contents.entries.iter();
    let has_vector =
        |name| entries().any(|entry| entry.shape.len() == 1 && last_part(&entry.name) == name);
    let count =
        |order| entries().filter(|entry| has_inputs_first(contents, entry) == Some(order)).count();
    let usually_inputs_first = match declares_adapter(contents) {
        Some(is_adapted) => !is_adapted,
        // The adapter also renames a norm's `gamma` to `weight`.
        None if has_vector("weight") => false,
        None => has_vector("gamma") || count(true) >= count(false),
    };
    for index in 0..contents.entries.len() {
        let entry = &contents.entries[index];
        let is_linear = entry.dtype().is_some()
            && entry.shape.len() == 2
            && last_part(&entry.name) == "weight"
            && (bias(contents, entry).is_some() || entry.layer_kind() == LayerKind::Linear);
        if is_linear && has_inputs_first(contents, entry).unwrap_or(usually_inputs_first) {
            let mut swapped = swapped_axes(entry).map_err(|error| error.of_tensor(&entry.name))?;
            swapped.extras.transposed_in_burn = true;
            contents.entries[index] = swapped;
        }
    }
    Ok(())
}

/// Our file keeps the store's order of axes if it has no packed tensor, so that the store can load
/// it. This converts between a checkpoint and such a file, in either direction.
pub fn swap_axes_if_plain(contents: &mut Contents) -> Result<()> {
    if !contents.has_packed() {
        for entry in contents.entries.iter_mut().filter(|entry| entry.extras.transposed_in_burn) {
            *entry = swapped_axes(entry).map_err(|error| error.of_tensor(&entry.name))?;
        }
    }
    Ok(())
}

fn bias<'a>(contents: &'a Contents, weight: &Entry) -> Option<&'a Entry> {
    contents.find(&format!("{}bias", weight.name.strip_suffix("weight")?))
}

/// The length of a bias shows which axis is the outputs, unless the weight is square.
fn has_inputs_first(contents: &Contents, weight: &Entry) -> Option<bool> {
    match (&weight.shape[..], &bias(contents, weight)?.shape[..]) {
        ([rows, cols], [outputs]) if rows != cols => Some(outputs == cols),
        _ => None,
    }
}
