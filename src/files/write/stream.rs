//! Writing tensors a strip of rows at a time, each strip to its place in the file.

use std::{
    ops::Range,
    path::Path,
    sync::{Mutex, PoisonError},
};

use rayon::prelude::*;

use super::{
    SaveProgress,
    output::{Finished, Output},
};
use crate::{
    Result,
    files::{
        Decoder,
        entry::{Data, Entry, Weight},
        plain,
        strip::quantize_rows,
    },
    ops::check::is_host,
};

/// A strip's floats stay in a core's cache.
const HOST_STRIP: usize = 1 << 17;
/// Worth a trip to a GPU, and within the buffers that any has.
const DEVICE_STRIP: usize = 1 << 22;
const COPY_BYTES: usize = 8 << 20;

/// Gives the bytes of each of a packed tensor's parts. Those of its strips go end to end.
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
                put(
                    if is_last { place.end - size } else { place.start + index as u64 * size },
                    bytes,
                )
            })
        };
        match &entry.data {
            Data::Plain { read, .. } => copy(&read()?),
            Data::Unknown { bytes, .. } => copy(bytes),
            Data::Blocks { bytes, .. } if self.takes_blocks => copy(bytes),
            Data::Blocks { .. } | Data::Packed { .. } => put_strip(entry.weight()?, 0, true),
            Data::Decoded { source, dtype } => {
                let source = Decoder::new(source)?;
                for_strips(source.elements(), source.piece_len(), true, |_, range| {
                    let start = places[0].start + plain::size(*dtype, range.start) as u64;
                    put(start, &plain::from_floats(*dtype, &source.read(range)?)?)
                })
            }
            Data::Quantized { source, layout, device } => {
                let (source, rows) = (Decoder::new(source)?, layout.shape()[0]);
                let values = if is_host(device) { HOST_STRIP } else { DEVICE_STRIP };
                let height = layout.strip().map_or(rows, |least| {
                    let unit = least << self.rows.ilog2().saturating_sub(least.trailing_zeros());
                    unit * (values / (source.elements() / rows) / unit).max(1)
                });
                for_strips(rows, height, is_host(device), |index, own| {
                    let is_last = own.end == rows;
                    put_strip(quantize_rows(&source, layout, own, device)?.into(), index, is_last)
                })
            }
        }
    }
}

fn for_strips(
    count: usize,
    size: usize,
    is_parallel: bool,
    work: impl Fn(usize, Range<usize>) -> Result<()> + Sync,
) -> Result<()> {
    let mut strips = 0..count.div_ceil(size);
    let work = |index: usize| work(index, index * size..count.min((index + 1) * size));
    if is_parallel && strips.len() > 1 {
        // Unlike halving the range, this goes through the file in order.
        strips.par_bridge().try_for_each(work)
    } else {
        strips.try_for_each(work)
    }
}
