//! Saving a checkpoint in the format that a path names.

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
};

use super::inputs::{check_keeps, first_replaced};
use crate::{
    Error, Result,
    files::{
        disk::commit_files,
        formats::{
            gguf::plan_gguf,
            huggingface::write_folder,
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
    let mut notes = Vec::new();
    let is_folder = path.is_dir() || path.to_string_lossy().ends_with(std::path::is_separator);
    let extension = path.extension().map(|text| text.to_string_lossy().to_lowercase());
    let plan = match extension.as_deref() {
        Some("safetensors") => plan_native(contents, &mut notes)?,
        Some("gguf") => plan_gguf(contents, &mut notes)?,
        Some(other) if !is_folder => {
            let expected = "`.safetensors`, `.gguf`, or a folder with a `/` at its end";
            return Err(Error::malformed("its name", expected, format!("`.{other}`")).of_file(path));
        }
        _ => {
            let inputs = contents.path.iter().chain(&contents.files).map(PathBuf::as_path);
            check_keeps(contents, &Vec::from_iter(inputs), path)?;
            let plan = write_folder(contents, path, overwrite, &mut notes, on_progress)?;
            return Ok(saved(contents, &plan, notes));
        }
    };
    if let Some(input) = first_replaced(contents.files.iter().cloned(), vec![path.into()]) {
        // Replacing one file of several would leave a broken model.
        let can_save_over = contents.files.len() == 1 && contents.folder.is_none();
        if !(overwrite && can_save_over) {
            return Err(Error::ReplacesInput { input, can_save_over }.of_file(path));
        }
    }
    commit_files(&[plan.write(path, on_progress)?], &[])?;
    Ok(saved(contents, &plan, notes))
}

/// A spared tensor is noted only if it was written packed. The format's notes explain the others.
fn saved(contents: &Contents, plan: &Plan, notes: Vec<String>) -> Saved {
    let packed = plan.tensors.iter().filter(|tensor| tensor.entry.layout().is_some());
    let packed: HashSet<_> = packed.map(|tensor| &tensor.entry.name).collect();
    let spared = contents.spared.iter().filter(|tensor| packed.contains(&tensor.name));
    let spared = spared.map(|Spared { name, scheme, reason }| (&name[..], scheme, *reason));
    Saved { bytes: plan.length, notes: [spared_notes(spared), notes].concat() }
}
