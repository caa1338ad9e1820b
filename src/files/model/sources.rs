//! Which tensor of a checkpoint each parameter is loaded from.

use std::collections::{HashMap, HashSet};

use super::{NameMap, axes, slots::Slot};
use crate::{
    Checkpoint, Error, Result,
    error::nearest,
    files::{entry::Entry, plain},
};

/// What Burn calls a norm's parameters, and what PyTorch does.
const ALIASES: [(&str, &str); 2] = [("gamma", "weight"), ("beta", "bias")];

#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub entry: &'a Entry,
    /// Whether the entry has the parameter's first two axes swapped.
    pub swapped: bool,
}

/// By the parameter's name. A skipped one has none.
pub(super) type Sources<'a> = HashMap<String, Source<'a>>;

pub(super) fn sources<'a>(
    file: &'a Checkpoint,
    slots: &[Slot],
    names: &NameMap,
) -> Result<Sources<'a>> {
    let wanted = || slots.iter().filter_map(|slot| Some((slot, names.file_name(&slot.name)?)));
    // Files leave out all but one name of a tied tensor.
    let by_id: HashMap<_, _> =
        wanted().filter_map(|(slot, name)| Some((slot.id, find(file, &name)?))).collect();
    let pairs = wanted().map(|(slot, name)| {
        let found = find(file, &name).or_else(|| by_id.get(&slot.id).copied());
        Ok((slot, found.ok_or_else(|| missing(file, slot, &name))?))
    });
    let pairs = pairs.collect::<Result<Vec<_>>>()?;
    let is_adapted = axes::is_adapted(file, &pairs)?;
    let source = |(slot, entry): (&Slot, &'a Entry)| {
        let swapped = axes::is_swapped(slot, entry, is_adapted);
        check(slot, entry, swapped).map_err(|error| error.of_tensor(&entry.name))?;
        Ok((slot.name.clone(), Source { entry, swapped }))
    };
    pairs.into_iter().map(source).collect()
}

/// Suggests only tensors of the parameter's size, if there are any.
fn missing(file: &Checkpoint, slot: &Slot, name: &str) -> Error {
    let fits = |entry: &&Entry| entry.elements() == slot.shape.iter().product::<usize>();
    let any_fits = file.entries.iter().any(|entry| fits(&entry));
    let others = file.entries.iter().filter(|entry| fits(entry) || !any_fits);
    let nearest = nearest(name, others.map(|entry| &entry.name[..]));
    Error::MissingTensor { name: name.into(), nearest }
}

fn find<'a>(file: &'a Checkpoint, name: &str) -> Option<&'a Entry> {
    let (start, field) = name.split_at(name.rfind('.').map_or(0, |dot| dot + 1));
    let alias = ALIASES.iter().find(|own| own.0 == field);
    file.find(name).or_else(|| file.find(&format!("{start}{}", alias?.1)))
}

fn check(slot: &Slot, entry: &Entry, swapped: bool) -> Result<()> {
    let shape = slot.stored_shape(swapped);
    // Burn has no tensor without axes.
    if shape != entry.shape && !(entry.shape.is_empty() && shape == [1]) {
        let expected = format!("{shape:?} for the parameter `{}`", slot.name);
        let is_turned = shape.len() == 2 && shape.iter().rev().eq(&entry.shape);
        let hint = if is_turned { "; see `Checkpoint::transposed`" } else { "" };
        return Err(Error::malformed("its shape", expected, format!("{:?}{hint}", entry.shape)));
    }
    let is_integer = entry.dtype().is_some_and(|dtype| plain::integers(dtype, &[]).is_some());
    if entry.layout().is_none() && entry.dtype().is_none() {
        return Err(entry.unreadable());
    }
    if is_integer == slot.float.is_some() {
        let kind = if is_integer { "floats" } else { "integers or booleans" };
        let expected = format!("{kind} for the parameter `{}`", slot.name);
        return Err(Error::malformed("its type", expected, entry.encoding()));
    }
    Ok(())
}

pub(super) fn check_all_used(file: &Checkpoint, sources: &Sources<'_>) -> Result<()> {
    let used: HashSet<_> = sources.values().map(|source| source.entry.owner()).collect();
    let unused = file.entries.iter().filter(|entry| !used.contains(entry.owner()));
    let names: Vec<_> = unused.map(|entry| entry.name.clone()).collect();
    if names.is_empty() { Ok(()) } else { Err(Error::UnusedTensors { names }) }
}
