//! Writing tensors a strip of rows at a time, each strip to its place in the file.

use std::{
    ops::Range,
    path::Path,
    sync::{Mutex, PoisonError},
};

use super::{SaveProgress, output::Output, unfinished::Finished};
use crate::{
    Result,
    files::{
        Decoder,
        entry::{Data, Entry, Weight},
        plain,
        strip::{Strips, for_ranges},
    },
};

const COPY_BYTES: usize = 8 << 20;

/// Gives the bytes of each of a packed tensor's parts. See [`Strips`] for those of a strip.
pub(super) type Encoder = fn(&Weight) -> Result<Vec<Vec<u8>>>;

/// A file whose every byte has its place, though none of its tensors was read yet.
pub(super) struct Plan {
    pub header: Vec<u8>,
    /// With the places of each one's parts.
    pub tensors: Vec<(Entry, Vec<Range<u64>>)>,
    pub length: u64,
    pub encode: Encoder,
    /// Strips have a multiple of this many rows, which is a power of two.
    pub rows: usize,
    /// Whether ggml's blocks are written as they are.
    pub takes_blocks: bool,
}

pub(super) type Observer<'a> = &'a mut (dyn FnMut(SaveProgress<'_>) + Send);

impl Plan {
    pub fn write(&self, path: &Path, observer: Observer<'_>) -> Result<Finished> {
        let output = Output::create(path)?;
        output.write_at(0, &self.header)?;
        let places = self.tensors.iter().flat_map(|(_, places)| places);
        let total = places.map(|place| place.end - place.start).sum();
        let progress = Mutex::new((0, observer));
        for (entry, places) in &self.tensors {
            let put = |offset: u64, bytes: &[u8]| {
                output.write_at(offset, bytes)?;
                let (written, observer) =
                    &mut *progress.lock().unwrap_or_else(PoisonError::into_inner);
                *written += bytes.len() as u64;
                observer(SaveProgress { tensor: &entry.name, written: *written, total });
                Ok(())
            };
            self.write_tensor(entry, places, &put).map_err(|error| error.of_tensor(&entry.name))?;
            entry.release();
        }
        output.finish(self.length)
    }

    fn write_tensor(
        &self,
        entry: &Entry,
        places: &[Range<u64>],
        put: &(impl Fn(u64, &[u8]) -> Result<()> + Sync),
    ) -> Result<()> {
        let copy = |bytes: &[u8]| {
            let starts = (places[0].start..).step_by(COPY_BYTES);
            starts.zip(bytes.chunks(COPY_BYTES)).try_for_each(|(start, piece)| put(start, piece))
        };
        // All strips but the last have one size.
        let put_strip = |weight: Weight, index: usize, is_last: bool| {
            (self.encode)(&weight)?.iter().zip(places).try_for_each(|(bytes, place)| {
                let size = bytes.len() as u64;
                match () {
                    // Every strip has the whole of a part that they share.
                    () if index > 0 && size == place.end - place.start => Ok(()),
                    () if is_last => put(place.end - size, bytes),
                    () => put(place.start + index as u64 * size, bytes),
                }
            })
        };
        match &entry.data {
            Data::Plain { read, .. } => copy(&read()?),
            Data::Unknown { bytes, .. } => copy(bytes),
            Data::Blocks { bytes, .. } if self.takes_blocks => copy(bytes),
            Data::Blocks { .. } | Data::Packed { .. } => put_strip(entry.weight()?, 0, true),
            Data::Decoded { source, dtype } => {
                let source = Decoder::new(source)?;
                for_ranges(source.elements(), source.piece_len(), true, |_, range| {
                    let start = places[0].start + plain::size(*dtype, range.start) as u64;
                    put(start, &plain::from_floats(*dtype, &source.read(range)?)?)
                })
            }
            Data::Quantized { source, layout, device } => {
                let source = Decoder::new(source)?;
                let strips = Strips::new(&source, layout, device, self.rows)?;
                strips.for_each(|packed, index, is_last| put_strip(packed.into(), index, is_last))
            }
        }
    }
}
