//! The order in which a checkpoint has the first two axes of each parameter.

use super::parameters::Parameter;
use crate::{
    Error, Result,
    files::{
        formats::burn_store,
        names::last_part,
        tensors::{Contents, Entry},
    },
};

/// Whether the entry has the parameter's first two axes swapped.
pub fn is_swapped(param: &Parameter, entry: &Entry, is_adapted: bool) -> bool {
    let extras = &entry.extras;
    let swapped = match extras.from_burn {
        true => {
            (param.is_linear && (param.saves_transposed)() != is_adapted)
                != extras.transposed_in_burn
        }
        false => extras.swapped.unwrap_or(param.is_linear),
    };
    swapped && param.shape.len() > 1
}

/// Records which of a model's tensors Burn's store would have transposed.
pub fn mark_transposed_in_burn(contents: &mut Contents, parameters: &[Parameter]) -> Result<()> {
    for param in parameters {
        let index = contents.index_of(&param.name)?;
        let entry = &mut contents.entries[index];
        let in_burn = param.is_linear && (param.saves_transposed)();
        entry.extras.transposed_in_burn = is_swapped(param, entry, false) != in_burn;
    }
    Ok(())
}

/// Whether Burn's store wrote these tensors through `BurnToPyTorchAdapter`.
pub fn is_adapted(file: &Contents, pairs: &[(&Parameter, &Entry)]) -> Result<bool> {
    let linears =
        || pairs.iter().filter(|(param, entry)| param.is_linear && entry.extras.from_burn);
    let Some((_, first)) = linears().find(|(param, _)| param.shape != [1, 1]) else {
        return Ok(false);
    };
    let by_shapes = || {
        let (param, entry) = linears().find(|(param, _)| param.shape[0] != param.shape[1])?;
        Some(entry.shape == param.stored_shape(is_swapped(param, entry, true)))
    };
    let by_norms = || {
        let (_, entry) = pairs.iter().find(|(param, _)| param.is_norm_gamma)?;
        Some(last_part(&entry.name) == "weight")
    };
    burn_store::declares_adapter(file).or_else(by_shapes).or_else(by_norms).ok_or_else(|| {
        let expected = "the metadata `format` to be `pt` if Burn wrote it through \
            `BurnToPyTorchAdapter`, and else `burn`";
        let actual = "neither, and only square weights; see `SafetensorsStore::metadata` or \
            `Checkpoint::set_metadata`";
        Error::malformed("the order of its axes", expected, actual).of_tensor(&first.name)
    })
}
