//! The partial files and new folders of the saves that are under way, so that none is left behind.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{self, Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

use crate::{Error, Result};

static PATHS: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());

fn paths() -> MutexGuard<'static, BTreeSet<PathBuf>> {
    PATHS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A folder stays if it holds anything.
fn remove(path: &Path) {
    _ = if path.is_dir() { fs::remove_dir(path) } else { fs::remove_file(path) };
}

/// A file or a folder that is removed when this is dropped.
pub struct Unfinished(PathBuf);

impl Unfinished {
    /// `create` gives the absolute path of what it made.
    pub fn new<T>(create: impl FnOnce() -> io::Result<(T, PathBuf)>) -> io::Result<(T, Self)> {
        let mut paths = paths();
        let (made, path) = create()?;
        paths.insert(path.clone());
        Ok((made, Self(path)))
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        let mut paths = paths();
        if paths.remove(&self.0) {
            remove(&self.0);
        }
    }
}

/// The folders that a save made, the innermost first.
#[derive(Default)]
pub struct Folders(Vec<Unfinished>);

impl Folders {
    pub fn create(&mut self, folder: &Path) -> Result<()> {
        if !folder.is_dir() {
            let create = || Ok((fs::create_dir(folder)?, path::absolute(folder)?));
            let made =
                Unfinished::new(create).map_err(|error| Error::from(error).of_file(folder))?;
            self.0.insert(0, made.1);
        }
        Ok(())
    }
}

/// A complete file on the disk, still under its temporary name.
pub struct Finished {
    pub path: PathBuf,
    pub partial: Unfinished,
}

/// Renames each file into place and then removes the `stale` ones, holding the lock so that no
/// signal comes between. A link is replaced, not followed, because the hub's cache shares the files
/// behind its links.
pub fn commit_files(files: &[Finished], stale: &[PathBuf]) -> Result<()> {
    let mut paths = paths();
    for Finished { path, partial } in files {
        fs::rename(&partial.0, path).map_err(|error| Error::from(error).of_file(path))?;
        paths.remove(&partial.0);
    }
    stale.iter().try_for_each(|path| {
        fs::remove_file(path).map_err(|error| Error::from(error).of_file(path))
    })
}

/// Removes what every save has written so far, and ends the process with `code`.
pub fn abandon_saves(code: i32) -> ! {
    // The lock is never released, so that no save goes on to create or rename a file.
    let paths = paths();
    paths.iter().rev().for_each(|path| remove(path));
    std::process::exit(code)
}
