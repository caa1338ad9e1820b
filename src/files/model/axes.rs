//! Which way round a checkpoint has each parameter.

use super::slots::Slot;
use crate::{
    Checkpoint, Error, Result,
    files::{burn_store::last_part, entry::Entry},
};

/// Whether the entry has the parameter's first two axes swapped.
pub(super) fn is_swapped(slot: &Slot, entry: &Entry, is_adapted: bool) -> bool {
    let extras = &entry.extras;
    let swapped = match extras.from_burn {
        true => (slot.is_linear && (slot.saves_transposed)() != is_adapted) != extras.turned,
        false => extras.swapped.unwrap_or(slot.is_linear),
    };
    swapped && slot.shape.len() > 1
}

/// Notes which of a model's tensors Burn's store has the other way round.
pub(super) fn note_turned(checkpoint: &mut Checkpoint, slots: &[Slot]) -> Result<()> {
    for slot in slots {
        let place = checkpoint.place(&slot.name)?;
        let entry = &mut checkpoint.entries[place];
        let in_burn = slot.is_linear && (slot.saves_transposed)();
        entry.extras.turned = is_swapped(slot, entry, false) != in_burn;
    }
    Ok(())
}

/// Whether Burn's store wrote these tensors through `BurnToPyTorchAdapter`.
pub(super) fn is_adapted(file: &Checkpoint, pairs: &[(&Slot, &Entry)]) -> Result<bool> {
    let linears = || pairs.iter().filter(|(slot, entry)| slot.is_linear && entry.extras.from_burn);
    let Some((_, first)) = linears().find(|(slot, _)| slot.shape != [1, 1]) else {
        return Ok(false);
    };
    let by_shapes = || {
        let (slot, entry) = linears().find(|(slot, _)| slot.shape[0] != slot.shape[1])?;
        Some(entry.shape == slot.stored_shape(is_swapped(slot, entry, true)))
    };
    let by_norms = || {
        let (_, entry) = pairs.iter().find(|(slot, _)| slot.is_norms_gain)?;
        Some(last_part(entry) == "weight")
    };
    file.declares_adapter().or_else(by_shapes).or_else(by_norms).ok_or_else(|| {
        let expected = "the metadata `format` to be `pt` if Burn wrote it through \
            `BurnToPyTorchAdapter`, and else `burn`";
        let actual = "neither, and only square weights; see `SafetensorsStore::metadata` or \
            `Checkpoint::set_metadata`";
        Error::malformed("the order of its axes", expected, actual).of_tensor(&first.name)
    })
}
