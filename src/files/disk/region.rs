//! Bytes of a mapped file, or of memory.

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
pub struct Region {
    backing: Arc<Backing>,
    range: Range<usize>,
}

impl Region {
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

    /// `what` names the bytes for the error of a file that ends before them.
    pub fn part(&self, what: &str, start: u64, length: u64) -> Result<Self> {
        let end = u128::from(start) + u128::from(length);
        if end > self.len() as u128 {
            let actual = format!("a file of {} bytes; it is cut short or damaged", self.len());
            return Err(Error::malformed(what, format!("bytes {start} to {end}"), actual));
        }
        let range = self.range.start + start as usize..self.range.start + end as usize;
        Ok(Self { backing: self.backing.clone(), range })
    }

    /// Lets the system take back the pages that were read, so that a large file is never resident.
    pub fn release(&self) {
        #[cfg(unix)]
        if let Backing::Mapped(map) = &*self.backing {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the map is shared and read-only, so its pages come back as they were.
            _ = unsafe { map.unchecked_advise_range(advice, self.range.start, self.len()) };
        }
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let all: &[u8] = match &*self.backing {
            Backing::Mapped(map) => map,
            Backing::Owned(bytes) => bytes,
        };
        &all[self.range.clone()]
    }
}

/// Checks that no two named regions of one file share a byte.
pub fn check_disjoint<'a>(named: impl Iterator<Item = (&'a str, &'a Region)>) -> Result<()> {
    let mut named: Vec<_> = named.filter(|(_, region)| !region.is_empty()).collect();
    named.sort_by_key(|(_, region)| region.range.start);
    for [(before, first), (name, second)] in named.array_windows() {
        if second.range.start < first.range.end {
            let actual = format!("{:?}, which overlap those of `{before}`", second.range);
            return Err(Error::malformed("its data", "bytes of its own", actual).of_tensor(name));
        }
    }
    Ok(())
}
