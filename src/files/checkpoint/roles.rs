//! Giving a checkpoint's tensors the roles that a recipe or a saved model declares.

use std::collections::HashSet;

use crate::{
    Recipe, Result,
    files::tensors::{Contents, Entry, swapped_axes},
};

/// Puts the outputs first in each declared tensor that `is_weight`, as a scheme expects them.
pub fn declare(
    contents: &mut Contents,
    recipe: &Recipe,
    is_weight: fn(&Entry) -> bool,
) -> Result<()> {
    let matrices = contents.entries.iter().filter(|entry| entry.shape.len() > 1);
    recipe.check_declarations(matrices.map(|entry| &entry.name[..]))?;
    let mut turned = HashSet::new();
    for entry in contents.entries.iter_mut().filter(|entry| is_weight(entry)) {
        let Some(role) = entry.extras.role.or_else(|| recipe.role_for(&entry.name)) else {
            continue;
        };
        let suited = role.of_rank(entry.shape.len());
        let swapped =
            suited.ok_or_else(|| role.unsuited(&entry.shape).of_tensor(&entry.name))?.swapped;
        entry.extras.role = Some(role);
        if swapped != entry.extras.swapped.unwrap_or(entry.extras.transposed_in_burn) {
            *entry = swapped_axes(entry).map_err(|error| error.of_tensor(&entry.name))?;
            entry.extras.swapped = Some(swapped);
            entry.extras.transposed_in_burn ^= true;
            turned.insert(entry.name.clone());
        }
    }
    for entry in &mut contents.entries {
        // Two tensors share their data only if both were turned, or neither.
        entry.tied_to.take_if(|owner| turned.contains(&*owner) != turned.contains(&entry.name));
    }
    Ok(())
}
