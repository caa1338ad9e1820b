//! Which tensor of a checkpoint each parameter is loaded from.

use std::collections::{HashMap, HashSet};

use super::{axes, name_map::NameMap, parameters::Parameter};
use crate::{
    Error, Result,
    error::nearest,
    files::{
        names::{last_part, sibling},
        plain,
        tensors::{Contents, Entry},
    },
};

/// What Burn calls a norm's parameters, and what PyTorch does.
const ALIASES: [(&str, &str); 2] = [("gamma", "weight"), ("beta", "bias")];

#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub entry: &'a Entry,
    /// Whether the entry has the parameter's first two axes swapped.
    pub swapped: bool,
}

/// By the parameter's name. A skipped one has none.
pub type Sources<'a> = HashMap<String, Source<'a>>;

pub fn sources<'a>(
    file: &'a Contents,
    parameters: &[Parameter],
    names: &NameMap,
) -> Result<Sources<'a>> {
    let wanted =
        || parameters.iter().filter_map(|param| Some((param, names.file_name(&param.name)?)));
    // Files leave out all but one name of a tied tensor.
    let by_id: HashMap<_, _> =
        wanted().filter_map(|(param, name)| Some((param.id, find(file, &name)?))).collect();
    let pairs = wanted().map(|(param, name)| {
        let found = find(file, &name).or_else(|| by_id.get(&param.id).copied());
        Ok((param, found.ok_or_else(|| missing(file, param, &name))?))
    });
    let pairs = pairs.collect::<Result<Vec<_>>>()?;
    let is_adapted = axes::is_adapted(file, &pairs)?;
    let source = |(param, entry): (&Parameter, &'a Entry)| {
        let swapped = axes::is_swapped(param, entry, is_adapted);
        check(param, entry, swapped).map_err(|error| error.of_tensor(&entry.name))?;
        Ok((param.name.clone(), Source { entry, swapped }))
    };
    pairs.into_iter().map(source).collect()
}

/// Suggests only tensors of the parameter's size, if there are any.
fn missing(file: &Contents, param: &Parameter, name: &str) -> Error {
    let fits = |entry: &&Entry| entry.elements() == param.shape.iter().product::<usize>();
    let any_fits = file.entries.iter().any(|entry| fits(&entry));
    let others = file.entries.iter().filter(|entry| fits(entry) || !any_fits);
    let nearest = nearest(name, others.map(|entry| &entry.name[..]));
    Error::MissingTensor { name: name.into(), nearest }
}

fn find<'a>(file: &'a Contents, name: &str) -> Option<&'a Entry> {
    let alias = ALIASES.iter().find(|pair| pair.0 == last_part(name));
    file.find(name).or_else(|| file.find(&sibling(name, alias?.1)))
}

fn check(param: &Parameter, entry: &Entry, swapped: bool) -> Result<()> {
    let shape = param.stored_shape(swapped);
    // Burn has no tensor without axes.
    if shape != entry.shape && !(entry.shape.is_empty() && shape == [1]) {
        let expected = format!("{shape:?} for the parameter `{}`", param.name);
        let is_transposed = shape.len() == 2 && shape.iter().rev().eq(&entry.shape);
        let hint = if is_transposed { "; see `Checkpoint::transposed`" } else { "" };
        return Err(Error::malformed("its shape", expected, format!("{:?}{hint}", entry.shape)));
    }
    let is_integer = entry.dtype().is_some_and(|dtype| plain::integers(dtype, &[]).is_some());
    if entry.layout().is_none() && entry.dtype().is_none() {
        return Err(entry.unreadable());
    }
    if is_integer == param.float.is_some() {
        let kind = if is_integer { "floats" } else { "integers or booleans" };
        let expected = format!("{kind} for the parameter `{}`", param.name);
        return Err(Error::malformed("its type", expected, entry.encoding()));
    }
    Ok(())
}

pub fn check_all_used(file: &Contents, sources: &Sources<'_>) -> Result<()> {
    let used: HashSet<_> = sources.values().map(|source| source.entry.owner()).collect();
    let unused = file.entries.iter().filter(|entry| !used.contains(entry.owner()));
    let names: Vec<_> = unused.map(|entry| entry.name.clone()).collect();
    if names.is_empty() { Ok(()) } else { Err(Error::UnusedTensors { names }) }
}
