//! Keeping an output off the files of its inputs.

use std::{
    io,
    path::{Path, PathBuf},
};

use same_file::is_same_file;

use super::{
    contents::{is_nested, is_weights, listed, settings, shard_stem, walk},
    folder,
};
use crate::{Checkpoint, Error, Result, files::open::list};

impl Checkpoint {
    /// Checks that writing `output` would replace or remove no file of `inputs`, by whatever path
    /// or link either is named.
    ///
    /// # Errors
    ///
    /// [`Error::File`], which names the input's file.
    #[doc(hidden)]
    pub fn check_keeps(&self, inputs: &[&Path], output: &Path) -> Result<()> {
        let replaced = match output.is_dir() {
            true => folder::replaced(self, output)?,
            false => vec![output.into()],
        };
        // Opening a pipe to identify it would wait for its writer.
        let sized = |path: PathBuf| {
            path.metadata().ok().filter(|own| own.is_file()).map(|own| (own.len(), path))
        };
        let replaced: Vec<_> = replaced.into_iter().filter_map(sized).collect();
        if replaced.is_empty() {
            return Ok(());
        }
        for input in inputs {
            for (size, file) in files_of(input, output)?.into_iter().filter_map(sized) {
                let mut alike = replaced.iter().filter(|own| own.0 == size);
                if alike.any(|own| is_same_file(&own.1, &file).unwrap_or(false)) {
                    let reason = format!(
                        "it would replace {}, a file of the input; name another output",
                        file.display()
                    );
                    let error = io::Error::new(io::ErrorKind::InvalidInput, reason);
                    return Err(Error::from(error).of_file(output));
                }
            }
        }
        Ok(())
    }
}

/// The files that make up the model, or the other input, at `path`.
fn files_of(path: &Path, output: &Path) -> Result<Vec<PathBuf>> {
    if path.is_dir() {
        return model_files(path, output);
    }
    let beside = path.parent().filter(|own| *own != "").unwrap_or(Path::new("."));
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if is_index(&name) {
        return model_files(beside, output);
    }
    let mut names = Vec::new();
    if is_weights(Path::new(&*name)) {
        names.extend(settings().map(String::from));
    }
    if let Some(stem) = shard_stem(&name) {
        let is_part = |own: &String| is_index(own) || shard_stem(own) == Some(stem);
        names.extend(list(beside)?.into_iter().filter(is_part));
    }
    Ok(names.iter().map(|name| beside.join(name)).chain([path.into()]).collect())
}

fn model_files(folder: &Path, output: &Path) -> Result<Vec<PathBuf>> {
    let mut files = walk(folder, output)?;
    files.retain(|file| !is_nested(file) || Checkpoint::is_side_file(file));
    let indices = files.iter().filter(|file| is_index(&file.to_string_lossy()));
    let shards: Vec<_> = indices.flat_map(|index| listed(&folder.join(index))).collect();
    files.extend(shards.into_iter().map(PathBuf::from));
    Ok(files.iter().map(|file| folder.join(file)).collect())
}

fn is_index(name: &str) -> bool {
    name.to_lowercase().ends_with(".index.json")
}
