//! Keeping an output off the files of its inputs.

use std::{
    fs,
    path::{Path, PathBuf},
};

use same_file::is_same_file;

use crate::{
    Error, Result,
    files::{
        disk::{file_names, is_index, shard_stem, shards_in_index},
        formats::huggingface::{
            files_replaced, is_nested, is_side_file, is_weights, settings_files, walk,
        },
        tensors::Contents,
    },
};

/// Refuses an `output` that would replace or remove a file of the models or other files at `inputs`.
pub fn check_keeps(contents: &Contents, inputs: &[&Path], output: &Path) -> Result<()> {
    let replaced = match output.is_dir() {
        true => files_replaced(contents, output)?,
        false => vec![output.into()],
    };
    if !replaced.iter().any(|path| path.is_file()) {
        return Ok(());
    }
    let files: Vec<_> =
        inputs.iter().map(|input| files_of(input, output)).collect::<Result<_>>()?;
    match first_replaced(files.into_iter().flatten(), replaced) {
        Some(input) => Err(Error::ReplacesInput { input, can_save_over: false }.of_file(output)),
        None => Ok(()),
    }
}

/// The first of `inputs` that is also among `replaced`, by whatever path or link.
pub fn first_replaced(
    inputs: impl Iterator<Item = PathBuf>,
    replaced: Vec<PathBuf>,
) -> Option<PathBuf> {
    // Only regular files are opened to identify them, because opening a pipe would block.
    let sized =
        |path: PathBuf| Some((path.metadata().ok().filter(fs::Metadata::is_file)?.len(), path));
    let replaced: Vec<_> = replaced.into_iter().filter_map(sized).collect();
    inputs.filter_map(sized).find_map(|(size, input)| {
        let mut alike = replaced.iter().filter(|(other_size, _)| *other_size == size);
        alike.any(|(_, path)| is_same_file(path, &input).unwrap_or(false)).then_some(input)
    })
}

/// The files that make up the model, or the other input, at `path`.
fn files_of(path: &Path, output: &Path) -> Result<Vec<PathBuf>> {
    if path.is_dir() {
        return model_files(path, output);
    }
    let beside = path.parent().filter(|parent| *parent != "").unwrap_or(Path::new("."));
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if is_index(&name) {
        return model_files(beside, output);
    }
    let mut names = Vec::new();
    if is_weights(Path::new(&*name)) {
        names.extend(settings_files().map(String::from));
    }
    if let Some(stem) = shard_stem(&name) {
        let is_part = |other: &String| is_index(other) || shard_stem(other) == Some(stem);
        names.extend(file_names(beside).unwrap_or_default().into_iter().filter(is_part));
    }
    Ok(names.iter().map(|name| beside.join(name)).chain([path.into()]).collect())
}

fn model_files(folder: &Path, output: &Path) -> Result<Vec<PathBuf>> {
    let mut files = walk(folder, output)?;
    files.retain(|file| !is_nested(file) || is_side_file(file));
    let indices = files.iter().filter(|file| is_index(&file.to_string_lossy()));
    let shards: Vec<_> = indices.flat_map(|index| shards_in_index(&folder.join(index))).collect();
    files.extend(shards);
    Ok(files.iter().map(|file| folder.join(file)).collect())
}
