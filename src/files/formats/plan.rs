//! Writing a file in chunks of rows, each straight to its offset, so that memory stays small.

use std::{
    ops::Range,
    path::Path,
    sync::{Mutex, PoisonError},
};

use crate::{
    Result,
    files::{
        disk::{Finished, Output},
        plain,
        tensors::{Data, Entry, RowChunks, Weight, for_each_chunk},
    },
};

const COPY_BYTES: usize = 8 << 20;

/// How far saving has come.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct SaveProgress<'a> {
    /// The tensor that is being written.
    pub tensor: &'a str,
    /// The bytes of tensors so far.
    pub written: u64,
    /// The bytes of all tensors.
    pub total: u64,
}

/// Gives the bytes of each part of a packed tensor, or of a chunk of one; see [`RowChunks`].
pub type Encoder = fn(&Weight) -> Result<Vec<Vec<u8>>>;

pub struct Placed {
    pub entry: Entry,
    /// The bytes of the file that each of its parts fills.
    pub ranges: Vec<Range<u64>>,
}

/// The layout of a file to be written, which is known before any tensor is read.
pub struct Plan {
    pub header: Vec<u8>,
    pub tensors: Vec<Placed>,
    pub length: u64,
    pub encode: Encoder,
    /// Chunks have a multiple of this many rows, which is a power of two.
    pub row_multiple: usize,
    /// Whether ggml's blocks are written as they are.
    pub copies_ggml_blocks: bool,
}

pub type OnProgress<'a> = &'a mut (dyn FnMut(SaveProgress<'_>) + Send);

impl Plan {
    pub fn write(&self, path: &Path, on_progress: OnProgress<'_>) -> Result<Finished> {
        let output = Output::create(path)?;
        output.write_at(0, &self.header)?;
        let ranges = self.tensors.iter().flat_map(|tensor| &tensor.ranges);
        let total = ranges.map(|range| range.end - range.start).sum();
        let progress = Mutex::new((0, on_progress));
        for Placed { entry, ranges } in &self.tensors {
            let put = |offset: u64, bytes: &[u8]| {
                output.write_at(offset, bytes)?;
                let (written, on_progress) =
                    &mut *progress.lock().unwrap_or_else(PoisonError::into_inner);
                *written += bytes.len() as u64;
                on_progress(SaveProgress { tensor: &entry.name, written: *written, total });
                Ok(())
            };
            self.write_tensor(entry, ranges, &put).map_err(|error| error.of_tensor(&entry.name))?;
            entry.release();
        }
        output.finish(self.length)
    }

    fn write_tensor(
        &self,
        entry: &Entry,
        ranges: &[Range<u64>],
        put: &(impl Fn(u64, &[u8]) -> Result<()> + Sync),
    ) -> Result<()> {
        let copy = |bytes: &[u8]| {
            let starts = (ranges[0].start..).step_by(COPY_BYTES);
            starts.zip(bytes.chunks(COPY_BYTES)).try_for_each(|(start, piece)| put(start, piece))
        };
        // All chunks but the last have one size.
        let put_chunk = |weight: Weight, index: usize, is_last: bool| {
            (self.encode)(&weight)?.iter().zip(ranges).try_for_each(|(bytes, range)| {
                let size = bytes.len() as u64;
                match () {
                    // A scale that all rows share is repeated in every chunk, and written once.
                    () if index > 0 && size == range.end - range.start => Ok(()),
                    () if is_last => put(range.end - size, bytes),
                    () => put(range.start + index as u64 * size, bytes),
                }
            })
        };
        match &entry.data {
            Data::Plain { read, .. } => copy(&read()?),
            Data::Blocks { bytes, .. } | Data::Unknown { bytes, .. } if self.copies_ggml_blocks => {
                copy(&bytes.read()?)
            }
            Data::Blocks { .. } | Data::Unknown { .. } | Data::Packed { .. } => {
                put_chunk(entry.weight()?, 0, true)
            }
            Data::Decoded { source, dtype } => {
                let source = source.decoder()?;
                for_each_chunk(source.elements(), source.piece_len(), true, |_, range| {
                    let start = ranges[0].start + plain::size(*dtype, range.start) as u64;
                    put(start, &plain::from_floats(*dtype, &source.read(range)?)?)
                })
            }
            Data::Quantized { source, layout, rounder } => {
                let source = source.decoder()?;
                let chunks = RowChunks::new(&source, layout, rounder, self.row_multiple)?;
                chunks.for_each(|packed, index, is_last| put_chunk(packed.into(), index, is_last))
            }
        }
    }
}
