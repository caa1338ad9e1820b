//! Saving a checkpoint in the format that a path names.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use super::inputs::{check_keeps, first_replaced};
use crate::{
    Error, OutputFormat, Result,
    files::{
        disk::commit_files,
        formats::{
            gguf::plan_gguf,
            huggingface::{plan_compressed_tensors, write_folder},
            native::plan_native,
            plan::{OnProgress, Plan},
        },
        tensors::{Contents, Spared},
    },
    recipe::spared_notes,
};

/// What saving did.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Saved {
    /// The size of the file of tensors.
    pub bytes: u64,
    /// A sentence for each kind of tensor that the default scheme spared, and for each thing that
    /// the format could not take as it was asked for.
    pub notes: Vec<String>,
}

pub fn save(
    contents: &Contents,
    path: &Path,
    overwrite: bool,
    on_progress: OnProgress<'_>,
) -> Result<Saved> {
    let (mut notes, format) = (Vec::new(), OutputFormat::of(path)?);
    if format == OutputFormat::Folder {
        check_keeps_inputs(contents, path)?;
        let plan = write_folder(contents, path, overwrite, &mut notes, on_progress)?;
        return Ok(saved(contents, &plan, notes));
    }
    let plan = plan(contents, format, &mut notes)?;
    check_replaces_no_input(contents, path, overwrite)?;
    commit_files(&[plan.write(path, on_progress)?], &[])?;
    Ok(saved(contents, &plan, notes))
}

pub fn plan(contents: &Contents, format: OutputFormat, notes: &mut Vec<String>) -> Result<Plan> {
    match format {
        OutputFormat::Safetensors => plan_native(contents, notes),
        OutputFormat::Gguf => plan_gguf(contents, notes),
        OutputFormat::Folder => Ok(plan_compressed_tensors(contents, notes)?.0),
    }
}

pub fn check_keeps_inputs(contents: &Contents, folder: &Path) -> Result<()> {
    let inputs = contents.path.iter().chain(&contents.files).map(PathBuf::as_path);
    check_keeps(contents, &Vec::from_iter(inputs), folder)
}

pub fn check_replaces_no_input(contents: &Contents, path: &Path, overwrite: bool) -> Result<()> {
    // Replacing one file of several would leave a broken model.
    let can_save_over = contents.files.len() == 1 && contents.folder.is_none();
    match first_replaced(contents.files.iter().cloned(), vec![path.into()]) {
        Some(input) if !(overwrite && can_save_over) => {
            Err(Error::ReplacesInput { input, can_save_over }.of_file(path))
        }
        _ => Ok(()),
    }
}

/// A spared tensor is noted only if it was written packed. The format's notes explain the others.
fn saved(contents: &Contents, plan: &Plan, notes: Vec<String>) -> Saved {
    let packed = plan.tensors.iter().filter(|tensor| tensor.entry.layout().is_some());
    let packed: HashSet<_> = packed.map(|tensor| &tensor.entry.name).collect();
    let spared = contents.spared.iter().filter(|tensor| packed.contains(&tensor.name));
    let spared = spared.map(|Spared { name, scheme, reason }| (&name[..], scheme, *reason));
    let mut notes = [spared_notes(spared), contents.notes.clone(), notes].concat();
    let mut seen = HashSet::new();
    notes.retain(|note| seen.insert(note.clone()));
    Saved { bytes: plan.length, notes }
}
