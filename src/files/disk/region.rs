//! A range of a file, which is read only when its bytes are needed.

use std::{
    io::{self, Read, Seek, SeekFrom},
    ops::Range,
    sync::{Arc, Mutex, PoisonError},
};

use super::bytes::Bytes;
use crate::{Error, Result};

trait Reader: Read + Seek + Send {}

impl<R: Read + Seek + Send> Reader for R {}

#[derive(Clone)]
enum Source {
    Bytes(Bytes),
    Reader(Arc<Mutex<dyn Reader>>),
}

#[derive(Clone)]
pub struct Region {
    source: Source,
    /// In 64 bits, as a browser can load onto its GPU a file that it could not address.
    range: Range<u64>,
}

impl From<Bytes> for Region {
    fn from(bytes: Bytes) -> Self {
        Self { range: 0..bytes.len() as u64, source: Source::Bytes(bytes) }
    }
}

impl Region {
    /// All that `reader` has.
    pub fn of_reader(mut reader: impl Read + Seek + Send + 'static) -> Result<Self> {
        let range = 0..reader.seek(SeekFrom::End(0))?;
        Ok(Self { source: Source::Reader(Arc::new(Mutex::new(reader))), range })
    }

    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// `what` names the bytes for the error of a file that ends before them.
    pub fn part(&self, what: &str, start: u64, length: u64) -> Result<Self> {
        let end = u128::from(start) + u128::from(length);
        if end > self.size().into() {
            let actual = format!("a file of {} bytes; it is cut short or damaged", self.size());
            return Err(Error::malformed(what, format!("bytes {start} to {end}"), actual));
        }
        let start = self.range.start + start;
        Ok(Self { source: self.source.clone(), range: start..start + length })
    }

    /// Its first `length` bytes, or all of fewer.
    pub fn read_start(&self, length: usize) -> Result<Bytes> {
        self.part("its start", 0, self.size().min(length as u64))?.read()
    }

    /// Copies nothing unless it belongs to a reader.
    pub fn read(&self) -> Result<Bytes> {
        let reader = match &self.source {
            Source::Bytes(bytes) => return Ok(self.within(bytes)),
            Source::Reader(reader) => reader,
        };
        let length = usize::try_from(self.size()).map_err(drop);
        let mut bytes: Vec<u8> = length.and_then(bytemuck::try_zeroed_vec).map_err(|()| {
            let reason = format!("there is no memory for {} bytes at once", self.size());
            io::Error::new(io::ErrorKind::OutOfMemory, reason)
        })?;
        let mut reader = reader.lock().unwrap_or_else(PoisonError::into_inner);
        reader.seek(SeekFrom::Start(self.range.start))?;
        reader.read_exact(&mut bytes)?;
        Ok(Bytes::owned(bytes))
    }

    fn within(&self, all: &Bytes) -> Bytes {
        all.part(self.range.start as usize, self.size() as usize)
    }

    /// Lets the system take back the mapped pages that were read.
    pub fn release(&self) {
        if let Source::Bytes(bytes) = &self.source {
            self.within(bytes).release();
        }
    }
}

/// Checks that no two named regions of one file share a byte.
pub fn check_disjoint<'a>(named: impl Iterator<Item = (&'a str, &'a Region)>) -> Result<()> {
    let mut named: Vec<_> = named.filter(|(_, region)| region.size() > 0).collect();
    named.sort_by_key(|(_, region)| region.range.start);
    for [(before, first), (name, second)] in named.array_windows() {
        if second.range.start < first.range.end {
            let actual = format!("{:?}, which overlap those of `{before}`", second.range);
            return Err(Error::malformed("its data", "bytes of its own", actual).of_tensor(name));
        }
    }
    Ok(())
}
