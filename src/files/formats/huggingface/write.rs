//! Writing a model's folder: its weights, its settings and the source's other files.

use std::{
    io,
    path::{Path, PathBuf},
};

use super::{
    compressed_tensors::plan_compressed_tensors,
    folder_files::{INDEX, WEIGHTS, is_nested, is_side_file, is_weights, settings_files, walk},
    settings::CONFIG,
};
use crate::{
    Error, Result,
    error::listed,
    files::{
        disk::{Bytes, Folders, Output, commit_files, file_names, shard_stem, shards_in_index},
        formats::plan::{OnProgress, Plan},
        tensors::Contents,
    },
};

pub fn write_folder(
    contents: &Contents,
    folder: &Path,
    overwrite: bool,
    notes: &mut Vec<String>,
    on_progress: OnProgress<'_>,
) -> Result<Plan> {
    let (plan, config) = plan_compressed_tensors(contents, notes)?;
    let copies = side_files(contents, folder, notes)?;
    let check = || if overwrite { Ok(()) } else { check_vacant(folder, &copies) };
    check()?;

    let mut made = Folders::default();
    made.create(folder)?;
    let mut files = vec![Output::whole(&folder.join(CONFIG), format!("{config:#}\n").as_bytes())?];
    for Copied { from, name } in &copies {
        let parents: Vec<_> = name.ancestors().skip(1).collect();
        parents.iter().rev().try_for_each(|parent| made.create(&folder.join(parent)))?;
        let bytes = match from {
            Origin::File(path) => Bytes::map(path).map_err(|error| error.of_file(path))?,
            Origin::Text(text) => Bytes::owned(text.clone().into_bytes()),
        };
        files.push(Output::whole(&folder.join(name), &bytes)?);
    }
    files.push(plan.write(&folder.join(WEIGHTS), on_progress)?);
    // Again, because writing may have taken hours.
    check()?;
    commit_files(&files, &stale(folder)?)?;
    Ok(plan)
}

/// Refuses a folder that [`write_folder`] would, and leaves nothing there.
#[cfg(feature = "llm")]
pub fn check_folder(contents: &Contents, folder: &Path, overwrite: bool) -> Result<()> {
    if !overwrite {
        check_vacant(folder, &side_files(contents, folder, &mut Vec::new())?)?;
    }
    let mut made = Folders::default();
    made.create(folder)?;
    Output::create(&folder.join(WEIGHTS)).map(drop)
}

enum Origin {
    File(PathBuf),
    Text(String),
}

struct Copied {
    from: Origin,
    /// Its path within either folder.
    name: PathBuf,
}

fn side_files(contents: &Contents, folder: &Path, notes: &mut Vec<String>) -> Result<Vec<Copied>> {
    let Some(source) = &contents.folder else {
        let texts = contents.side_files.iter().filter(|(name, _)| is_side_file(name.as_ref()));
        let copied = |(name, text): &(&str, String)| Copied {
            from: Origin::Text(text.clone()),
            name: name.into(),
        };
        return Ok(texts.map(copied).collect());
    };
    let (mut copies, mut left) = (Vec::new(), Vec::new());
    for name in walk(source, folder)? {
        let from = source.join(&name);
        match is_side_file(&name) {
            true if from.is_file() => copies.push(Copied { from: Origin::File(from), name }),
            true => notes.push(format!(
                "{} is not copied: it is a broken link, or not a regular file",
                name.display()
            )),
            false if is_nested(&name) && is_weights(&name) => left.push(name),
            false => {}
        }
    }
    if !left.is_empty() {
        notes.push(some_of("other weights are not copied:", &left));
    }
    Ok(copies)
}

/// What is in `folder` now, and would be replaced or removed.
pub fn files_replaced(contents: &Contents, folder: &Path) -> Result<Vec<PathBuf>> {
    in_the_way(folder, &side_files(contents, folder, &mut Vec::new())?)
}

fn in_the_way(folder: &Path, copies: &[Copied]) -> Result<Vec<PathBuf>> {
    let names = [CONFIG, WEIGHTS].map(Path::new).into_iter();
    let names = names.chain(copies.iter().map(|copy| copy.name.as_path()));
    let written =
        names.map(|name| folder.join(name)).filter(|path| path.symlink_metadata().is_ok());
    Ok(written.chain(stale(folder)?).collect())
}

/// The shards, index and settings of older weights, which a reader would take for the new ones'.
fn stale(folder: &Path) -> Result<Vec<PathBuf>> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let shards = shards_in_index(&folder.join(INDEX));
    let is_stale = |name: &String| match name.as_str() {
        CONFIG | WEIGHTS => false,
        _ if name.ends_with(".safetensors") => {
            shards.contains(Path::new(name)) || matches!(shard_stem(name), Some("model" | WEIGHTS))
        }
        _ => name == INDEX || settings_files().any(|file| name == file),
    };
    let names = file_names(folder).map_err(|error| error.of_file(folder))?;
    Ok(names.into_iter().filter(is_stale).map(|name| folder.join(name)).collect())
}

fn check_vacant(folder: &Path, copies: &[Copied]) -> Result<()> {
    let old = in_the_way(folder, copies)?;
    if old.is_empty() {
        return Ok(());
    }
    let reason = format!(
        "{}; name another folder, or allow it with `save_over` or the command's `--force`",
        some_of("it would replace", &old)
    );
    Err(Error::from(io::Error::new(io::ErrorKind::AlreadyExists, reason)).of_file(folder))
}

fn some_of(start: &str, paths: &[PathBuf]) -> String {
    listed(start, &Vec::from_iter(paths.iter().map(|path| path.display().to_string())))
}
