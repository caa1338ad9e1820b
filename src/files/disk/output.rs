//! A file that takes its name only once it is whole.

use std::{
    fs::File,
    io::{self, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    sync::{
        Mutex, PoisonError,
        mpsc::{self, SyncSender},
    },
    thread::{self, JoinHandle},
};

use tempfile::Builder;

use super::unfinished::{Finished, Unfinished};
use crate::{Error, Result};

/// A background flush starts after every so many bytes.
const FLUSH_BYTES: u64 = 64 << 20;

/// Dropping it leaves no trace.
pub struct Output {
    path: PathBuf,
    partial: Unfinished,
    writer: Mutex<Writer>,
}

struct Writer {
    file: File,
    unflushed: u64,
    /// Started only for a large file.
    flusher: Option<(SyncSender<()>, JoinHandle<io::Result<()>>)>,
}

impl Output {
    pub fn create(path: &Path) -> Result<Self> {
        Self::beside(path).map_err(|error| error.of_file(path))
    }

    fn beside(path: &Path) -> Result<Self> {
        let old = path.metadata().ok();
        if old.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(Error::malformed("the output", "a file", "a folder, a pipe or a device"));
        }
        let mut builder = Builder::new();
        // The permissions of an ordinary new file, not the private ones of a temporary file.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let folder = path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
        folder.metadata()?;
        builder.prefix(".cubequant-").suffix(".partial");
        let (file, partial) = Unfinished::new(|| Ok(builder.tempfile_in(folder)?.keep()?))?;
        old.into_iter().try_for_each(|old| file.set_permissions(old.permissions()))?;
        Ok(Self {
            path: path.into(),
            partial,
            writer: Mutex::new(Writer { file, unflushed: 0, flusher: None }),
        })
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut writer = self.writer.lock().unwrap_or_else(PoisonError::into_inner);
        writer.write_at(offset, bytes).map_err(|error| Error::from(error).of_file(&self.path))
    }

    /// Pads the file with zeros up to `length`, and syncs it.
    pub fn finish(self, length: u64) -> Result<Finished> {
        let Self { path, partial, writer } = self;
        let writer = writer.into_inner().unwrap_or_else(PoisonError::into_inner);
        writer.finish(length).map_err(|error| Error::from(error).of_file(&path))?;
        Ok(Finished { path, partial })
    }

    pub fn whole(path: &Path, bytes: &[u8]) -> Result<Finished> {
        let output = Self::create(path)?;
        output.write_at(0, bytes)?;
        output.finish(bytes.len() as u64)
    }
}

impl Writer {
    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(offset))?;
        self.file.write_all(bytes)?;
        self.unflushed += bytes.len() as u64;
        if self.unflushed >= FLUSH_BYTES {
            self.unflushed = 0;
            self.start_flush()?;
        }
        Ok(())
    }

    /// Lets the disk work while tensors are quantized, and not only at the end.
    fn start_flush(&mut self) -> io::Result<()> {
        if self.flusher.is_none() {
            let (file, (sender, requests)) = (self.file.try_clone()?, mpsc::sync_channel(1));
            let flush = move || requests.iter().try_for_each(|()| file.sync_data());
            self.flusher = Some((sender, thread::Builder::new().spawn(flush)?));
        }
        // One request waiting is enough, and a failure is reported at the end.
        self.flusher.iter().for_each(|(sender, _)| _ = sender.try_send(()));
        Ok(())
    }

    fn finish(self, length: u64) -> io::Result<()> {
        if let Some((sender, flusher)) = self.flusher {
            drop(sender);
            flusher.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        }
        self.file.set_len(length)?;
        self.file.sync_all()
    }
}
