//! The folder beside the output that holds a run's progress, so that it can resume.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Read, Seek, Write},
    path::{Path, PathBuf},
};

use crate::{Checkpoint, Error, Result, files::UNFINISHED};

/// Holds the run's fingerprint, and is locked while that runs.
const RUN: &str = "cubequant-run";

pub(super) struct WorkFolder {
    path: PathBuf,
    lock: File,
}

impl WorkFolder {
    /// Another run's progress is dropped only if `overwrite`.
    pub fn open(output: &Path, fingerprint: &str, overwrite: bool) -> Result<Self> {
        let path = beside(output).map_err(|error| Error::from(error).of_file(output))?;
        Self::claim(path.clone(), fingerprint, overwrite).map_err(|error| error.of_file(&path))
    }

    fn claim(path: PathBuf, fingerprint: &str, overwrite: bool) -> Result<Self> {
        let refused = |expected, actual| Err(Error::malformed("the work folder", expected, actual));
        fs::create_dir_all(&path)?;
        if !path.join(RUN).exists() && fs::read_dir(&path)?.next().is_some() {
            return refused("an unfinished run", "other files; move them, or name another output");
        }
        let mut options = File::options();
        let lock = options.read(true).write(true).create(true).open(path.join(RUN))?;
        // Some file systems have no locks.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return refused("one run at a time", "another that is still going");
        }
        let (mut folder, mut found) = (Self { path, lock }, Vec::new());
        folder.lock.read_to_end(&mut found)?;
        if found == fingerprint.as_bytes() {
            return Ok(folder);
        }
        if folder.is_done(0) && !overwrite {
            let actual = "an unfinished one of others; delete the folder, or use `--force`";
            return refused("a run of this model, text and options", actual);
        }
        folder.clear()?;
        folder.lock.set_len(0)?;
        folder.lock.rewind()?;
        folder.lock.write_all(fingerprint.as_bytes())?;
        folder.lock.sync_all()?;
        Ok(folder)
    }

    pub fn is_done(&self, stage: usize) -> bool {
        self.marker(stage).exists()
    }

    /// Call it once all that the stage made is saved.
    pub fn mark_done(&self, stage: usize) -> Result<()> {
        let path = self.marker(stage);
        fs::write(&path, []).map_err(|error| Error::from(error).of_file(&path))
    }

    pub fn save(&self, name: &str, tensors: &Checkpoint) -> Result<()> {
        tensors.save(self.file(name)).map(drop)
    }

    pub fn read(&self, name: &str) -> Result<Checkpoint> {
        Checkpoint::open(self.file(name))
    }

    /// Frees the disk early. What this fails to delete goes at the end.
    pub fn discard(&self, name: &str) {
        _ = fs::remove_file(self.file(name));
    }

    /// The output is complete, so a failure here is none of the run's.
    pub fn remove(self) {
        if self.clear().is_ok() {
            #[allow(clippy::drop_non_drop, reason = "only on WebAssembly, which has no files")]
            drop(self.lock);
            _ = fs::remove_file(self.path.join(RUN)).and_then(|()| fs::remove_dir(&self.path));
        }
    }

    fn marker(&self, stage: usize) -> PathBuf {
        self.path.join(format!("{stage}.done"))
    }

    fn file(&self, name: &str) -> PathBuf {
        self.path.join(format!("{name}.work.safetensors"))
    }

    /// Deletes only files that a run makes. The markers go first, so that none outlives its stage's
    /// files.
    fn clear(&self) -> io::Result<()> {
        for ending in [".done", ".work.safetensors", ".partial"] {
            for entry in fs::read_dir(&self.path)? {
                let entry = entry?;
                if entry.file_name().to_string_lossy().ends_with(ending) {
                    fs::remove_file(entry.path())?;
                }
            }
        }
        Ok(())
    }
}

/// `model.gguf.unfinished` for `model.gguf`, and `folder.unfinished` for `folder/`.
fn beside(output: &Path) -> io::Result<PathBuf> {
    let output =
        if output.file_name().is_some() { output.into() } else { output.canonicalize()? };
    Ok(output.with_added_extension(UNFINISHED))
}
