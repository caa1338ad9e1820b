//! Writing a model's folder: its weights, its settings and the source's other files.

use std::{
    io,
    path::{Path, PathBuf},
};

use super::{
    compressed,
    contents::{INDEX, is_nested, is_weights, listed, settings, shard_stem, walk},
    output::Output,
    stream::{Observer, Plan},
    unfinished::{self, Folders},
};
use crate::{
    Checkpoint, Error, Result,
    files::{
        foreign::CONFIG,
        open::{WEIGHTS, list},
        region::Region,
    },
};

pub(super) fn write(
    checkpoint: &Checkpoint,
    folder: &Path,
    may_replace: bool,
    notes: &mut Vec<String>,
    observer: Observer<'_>,
) -> Result<Plan> {
    let (plan, config) = compressed::plan(checkpoint, notes)?;
    checkpoint.check_keeps(checkpoint.folder.as_deref().as_slice(), folder)?;
    let copies = side_files(checkpoint, folder, notes)?;
    let check = || if may_replace { Ok(()) } else { check_vacant(folder, &copies) };
    check()?;

    let mut made = Folders::default();
    made.create(folder)?;
    let mut files = vec![Output::whole(&folder.join(CONFIG), format!("{config:#}\n").as_bytes())?];
    for Copied { from, name } in &copies {
        let parents: Vec<_> = name.ancestors().skip(1).collect();
        parents.iter().rev().try_for_each(|parent| made.create(&folder.join(parent)))?;
        let bytes = Region::map(from).map_err(|error| error.of_file(from))?;
        files.push(Output::whole(&folder.join(name), &bytes)?);
    }
    files.push(plan.write(&folder.join(WEIGHTS), observer)?);
    // Writing may have taken hours.
    check()?;
    unfinished::commit(&files, &stale(folder)?)?;
    Ok(plan)
}

struct Copied {
    from: PathBuf,
    /// Its path within either folder.
    name: PathBuf,
}

fn side_files(
    checkpoint: &Checkpoint,
    folder: &Path,
    notes: &mut Vec<String>,
) -> Result<Vec<Copied>> {
    let Some(source) = &checkpoint.folder else { return Ok(Vec::new()) };
    let (mut copies, mut left) = (Vec::new(), Vec::new());
    for name in walk(source, folder)? {
        let from = source.join(&name);
        match Checkpoint::is_side_file(&name) {
            true if from.is_file() => copies.push(Copied { from, name }),
            true => notes.push(format!("{} is not copied: it leads to no file", name.display())),
            false if is_nested(&name) && is_weights(&name) => left.push(name),
            false => {}
        }
    }
    if !left.is_empty() {
        notes.push(format!("other weights are not copied: {}", some_of(&left)));
    }
    Ok(copies)
}

/// What is in `folder` now, and would be replaced or removed.
pub(super) fn replaced(checkpoint: &Checkpoint, folder: &Path) -> Result<Vec<PathBuf>> {
    in_the_way(folder, &side_files(checkpoint, folder, &mut Vec::new())?)
}

fn in_the_way(folder: &Path, copies: &[Copied]) -> Result<Vec<PathBuf>> {
    let names = [CONFIG, WEIGHTS].map(Path::new).into_iter();
    let names = names.chain(copies.iter().map(|own| own.name.as_path()));
    let written = names.map(|name| folder.join(name)).filter(|own| own.symlink_metadata().is_ok());
    Ok(written.chain(stale(folder)?).collect())
}

/// The shards, index and settings of older weights, which a reader would take for the new ones'.
fn stale(folder: &Path) -> Result<Vec<PathBuf>> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let shards = listed(&folder.join(INDEX));
    let is_stale = |name: &String| match name.as_str() {
        CONFIG | WEIGHTS => false,
        _ if name.ends_with(".safetensors") => {
            shards.contains(name) || matches!(shard_stem(name), Some("model" | WEIGHTS))
        }
        _ => name == INDEX || settings().any(|own| name == own),
    };
    let names = list(folder).map_err(|error| error.of_file(folder))?;
    Ok(names.into_iter().filter(is_stale).map(|name| folder.join(name)).collect())
}

fn check_vacant(folder: &Path, copies: &[Copied]) -> Result<()> {
    let old = in_the_way(folder, copies)?;
    if old.is_empty() {
        return Ok(());
    }
    let reason = format!(
        "it would replace {}; name another folder, or allow that by `save_over` or the command's `--force`",
        some_of(&old)
    );
    Err(Error::from(io::Error::new(io::ErrorKind::AlreadyExists, reason)).of_file(folder))
}

fn some_of(paths: &[PathBuf]) -> String {
    const SHOWN: usize = 3;
    let shown: Vec<_> = paths.iter().take(SHOWN).map(|path| path.to_string_lossy()).collect();
    match paths.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        rest => format!("{} and {rest} more", shown.join(", ")),
    }
}
