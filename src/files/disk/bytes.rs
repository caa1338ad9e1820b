//! Bytes that can be addressed: those of a mapped file, or of memory.

use std::{
    fs::File,
    ops::{Deref, Range},
    path::Path,
    sync::Arc,
};

use memmap2::Mmap;

use crate::{Error, Result};

enum Backing {
    Mapped(Mmap),
    Owned(Box<dyn Deref<Target = [u8]> + Send + Sync>),
}

#[derive(Clone)]
pub struct Bytes {
    backing: Arc<Backing>,
    range: Range<usize>,
}

impl Bytes {
    pub fn map(path: &Path) -> Result<Self> {
        // Opening a pipe would wait for its writer.
        if !path.metadata()?.is_file() {
            return Err(Error::malformed("the path", "a file", "a folder, a pipe or a device"));
        }
        // SAFETY: `Checkpoint::open` says that the file must not change.
        let map = unsafe { Mmap::map(&File::open(path)?) }?;
        Ok(Self { range: 0..map.len(), backing: Arc::new(Backing::Mapped(map)) })
    }

    pub fn owned(bytes: impl Deref<Target = [u8]> + Send + Sync + 'static) -> Self {
        Self { range: 0..bytes.len(), backing: Arc::new(Backing::Owned(Box::new(bytes))) }
    }

    pub fn part(&self, start: usize, length: usize) -> Self {
        assert!(start + length <= self.len());
        let start = self.range.start + start;
        Self { backing: self.backing.clone(), range: start..start + length }
    }

    /// Lets the system take back the pages that were read, so that a large file is never resident.
    pub(super) fn release(&self) {
        #[cfg(unix)]
        if let Backing::Mapped(map) = &*self.backing {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the map is shared and read-only, so its pages come back as they were.
            _ = unsafe { map.unchecked_advise_range(advice, self.range.start, self.len()) };
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let all: &[u8] = match &*self.backing {
            Backing::Mapped(map) => map,
            Backing::Owned(bytes) => bytes,
        };
        &all[self.range.clone()]
    }
}
