//! Finding out what a save would write, without reading a tensor.

use std::{collections::HashMap, path::Path};

use super::save::{check_keeps_inputs, check_replaces_no_input, plan};
use crate::{
    OutputFormat, Result,
    files::{
        disk::Output,
        formats::huggingface::check_folder,
        tensors::{Contents, Data, Entry, Spared, quantized},
    },
};

/// A checkpoint's tensors under the names and in the shapes that a format wants.
pub struct Translated {
    pub contents: Contents,
    /// The name here of each of the source's tensors, or of its first part. Others were left out.
    pub names: HashMap<String, String>,
}

impl Translated {
    /// Puts what `translate` gives in the place of each tensor.
    pub fn new(
        mut contents: Contents,
        mut translate: impl FnMut(Entry) -> Result<Vec<Entry>>,
    ) -> Result<Self> {
        let (mut names, mut spared) = (HashMap::new(), Vec::new());
        for entry in contents.take_entries() {
            let name = entry.name.clone();
            let parts = translate(entry).map_err(|error| error.of_tensor(&name))?;
            names.extend(parts.first().map(|first| (name, first.name.clone())));
            contents.extend(parts)?;
        }
        for tensor in std::mem::take(&mut contents.spared) {
            spared.extend(
                names.get(&tensor.name).map(|name| Spared { name: name.clone(), ..tensor }),
            );
        }
        contents.spared = spared;
        Ok(Self { contents, names })
    }
}

/// Refuses what saving `translated` would. Then gives each of the source's tensors that is yet to
/// be quantized the scheme, or the floats, that it would be written in.
pub fn resolve(
    source: &mut Contents,
    Translated { contents, names }: &Translated,
    path: &Path,
    overwrite: bool,
) -> Result<()> {
    let mut notes = Vec::new();
    let plan = plan(contents, OutputFormat::of(path)?, &mut notes)?;
    check_destination(contents, path, overwrite)?;
    let written = plan.tensors.iter().map(|tensor| (&tensor.entry.name, &tensor.entry));
    let written: HashMap<_, _> = written.collect();
    for entry in &mut source.entries {
        let written = names.get(&entry.name).map(|name| written.get(name).copied());
        // A tensor that is tied to another has no bytes of its own in our file.
        if !matches!(written, Some(None)) {
            *entry = as_written(entry, written.flatten())?;
        }
    }
    source.notes.extend(notes);
    Ok(())
}

/// Refuses a path that saving would, and leaves nothing there.
fn check_destination(contents: &Contents, path: &Path, overwrite: bool) -> Result<()> {
    if OutputFormat::of(path)? == OutputFormat::Folder {
        check_keeps_inputs(contents, path)?;
        return check_folder(contents, path, overwrite);
    }
    check_replaces_no_input(contents, path, overwrite)?;
    Output::create(path).map(drop)
}

fn as_written(entry: &Entry, written: Option<&Entry>) -> Result<Entry> {
    let Data::Quantized { source, rounder, .. } = &entry.data else { return Ok(entry.clone()) };
    match written {
        Some(written) if written.encoding() == entry.encoding() => Ok(entry.clone()),
        _ => match written.and_then(Entry::layout) {
            Some(layout) => quantized(source, layout.scheme(), rounder),
            None => Ok(Entry::clone(source)),
        },
    }
}
