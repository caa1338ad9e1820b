//! Fitting a checkpoint's tensors to the layers that a model has.

use std::collections::HashSet;

use crate::{
    Error, Layers, Result,
    files::tensors::{Contents, Entry, some_rows, swapped_axes},
};

pub fn without(contents: &mut Contents, pattern: &str) -> Result<()> {
    replace_matching(contents, pattern, |_| Ok(Vec::new()))
}

pub fn transposed(contents: &mut Contents, pattern: &str) -> Result<()> {
    replace_matching(contents, pattern, |entry| {
        if entry.shape.len() != 2 {
            return Ok(vec![entry.clone()]);
        }
        let mut swapped = swapped_axes(entry)?;
        swapped.extras.transposed_in_burn =
            entry.extras.from_burn && !entry.extras.transposed_in_burn;
        Ok(vec![swapped])
    })
}

pub fn split(contents: &mut Contents, layer: &str, parts: &[&str]) -> Result<()> {
    replace_matching(contents, layer, |entry| {
        let rows = entry.shape.first().copied().unwrap_or(1);
        if rows == 0 || entry.shape.is_empty() || !rows.is_multiple_of(parts.len()) {
            let expected = format!("outputs that divide into {} parts", parts.len());
            return Err(Error::malformed("its shape", expected, format!("{:?}", entry.shape)));
        }
        let each = rows / parts.len();
        let part = |(at, &part): (usize, &&str)| {
            let is_layer = |word: &str| word.eq_ignore_ascii_case(layer);
            let name = entry.name.split('.').map(|word| if is_layer(word) { part } else { word });
            let name = Vec::from_iter(name).join(".");
            Ok(Entry { name, ..some_rows(entry, at * each..(at + 1) * each)? })
        };
        parts.iter().enumerate().map(part).collect()
    })
}

/// Puts what `by` gives in the place of each tensor that matches.
fn replace_matching(
    contents: &mut Contents,
    pattern: &str,
    by: impl Fn(&Entry) -> Result<Vec<Entry>>,
) -> Result<()> {
    let layers = Layers::from(pattern);
    layers.check_matches(
        contents.entries.iter().map(|entry| (&entry.name[..], entry.layer_kind())),
    )?;
    let matches = |entry: &Entry| layers.matches(&entry.name, entry.layer_kind());
    let entries = contents.take_entries();
    let changed = entries.iter().filter(|entry| matches(entry)).map(|entry| entry.name.clone());
    let changed = HashSet::<_>::from_iter(changed);
    for mut entry in entries {
        // Tying ends where either tensor changes, and each keeps its data.
        if changed.contains(&entry.name) || changed.contains(entry.owner()) {
            entry.tied_to = None;
        }
        let name = entry.name.clone();
        let made = if matches(&entry) { by(&entry) } else { Ok(vec![entry]) };
        contents.extend(made.map_err(|error| error.of_tensor(&name))?)?;
    }
    contents.recipe = None;
    Ok(())
}
