//! Any tensor's values as `f32`, a piece at a time.

use std::{borrow::Cow, fmt, io, ops::Range};

use cubequant::{FloatType, Host, Layout, Packed};
use rayon::prelude::*;
use safetensors::Dtype;

use super::stored::Weight;
use crate::{
    Error, Result,
    algorithms::transform::HostTransform,
    files::{
        disk::{Bytes, Region},
        plain,
    },
};

/// A longer read takes all cores. It reserves its memory fallibly, so that running out is an error
/// and not an abort.
const LARGE_READ: usize = 1 << 20;

/// Reads a tensor's values in row-major order, without decoding the whole of it.
///
/// ```
/// use burn_cubequant::{Checkpoint, Stored};
///
/// let mut checkpoint = Checkpoint::new();
/// checkpoint.insert("w", Stored::Plain([[1f32, 2.], [3., 4.]].into()))?;
/// assert_eq!(*checkpoint.decoder("w")?.read(1..3)?, [2., 3.]);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
pub struct Decoder {
    pub(super) name: String,
    pub(super) source: Encoded,
    pub(super) elements: usize,
    /// Their pages are released when the decoder is dropped.
    pub(super) regions: Vec<Region>,
}

pub enum Encoded {
    Plain(Dtype, Bytes),
    Packed(Weight, HostTransform),
}

/// The values in a row, and the rows in a block. A slice must start at the first row of a block.
fn row_and_block_sizes(layout: &Layout) -> (usize, usize) {
    let block_rows = if layout.grid()[0] == 1 { 1 } else { layout.block()[0] };
    (layout.shape()[1..].iter().product(), block_rows)
}

impl Decoder {
    /// How many values the tensor has.
    pub fn elements(&self) -> usize {
        self.elements
    }

    /// The number of values to read at a time, so that no block is decoded twice.
    pub fn piece_len(&self) -> usize {
        const VALUES: usize = 1 << 17;
        match &self.source {
            Encoded::Plain(..) => VALUES,
            Encoded::Packed(weight, _) => {
                let (inner, block_rows) = row_and_block_sizes(weight.packed.layout());
                VALUES.next_multiple_of(inner * block_rows)
            }
        }
    }

    /// The values at these row-major indices.
    ///
    /// # Errors
    ///
    /// [`Error::Malformed`] for a range that is not inside the tensor, and [`Error::Tensor`] for a
    /// value past the range of `f32`, or for more values than memory holds.
    pub fn read(&self, range: Range<usize>) -> Result<Cow<'_, [f32]>> {
        if range.start > range.end || range.end > self.elements {
            let expected = format!("one within {} values", self.elements);
            return Err(Error::malformed("the range", expected, format!("{range:?}")));
        }
        let is_borrowed = matches!(self.source, Encoded::Plain(Dtype::F32, _));
        let values = match range.len() > LARGE_READ && !is_borrowed {
            true => self.by_pieces(range).map(Cow::Owned),
            false => self.piece(range),
        };
        values.map_err(|error| error.of_tensor(&self.name))
    }

    fn by_pieces(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let mut values = bytemuck::try_zeroed_vec(range.len()).map_err(|()| {
            let reason = format!("there is no memory for {} floats at once", range.len());
            io::Error::new(io::ErrorKind::OutOfMemory, reason)
        })?;
        let size = self.piece_len();
        values.par_chunks_mut(size).enumerate().try_for_each(|(index, values)| {
            let start = range.start + index * size;
            self.piece(start..start + values.len()).map(|piece| values.copy_from_slice(&piece))
        })?;
        Ok(values)
    }

    fn piece(&self, range: Range<usize>) -> Result<Cow<'_, [f32]>> {
        match &self.source {
            Encoded::Plain(dtype, bytes) => {
                let [start, end] = [range.start, range.end].map(|at| plain::size(*dtype, at));
                plain::floats(*dtype, &bytes[start..end])
            }
            Encoded::Packed(weight, transform) => decode(weight, transform, range).map(Cow::Owned),
        }
    }

    pub(crate) fn all(&self) -> Result<Cow<'_, [f32]>> {
        self.read(0..self.elements)
    }
}

/// Refuses a code times its scale that overflows, which finite scales do not rule out.
pub fn dequantize(packed: &Packed) -> Result<Vec<f32>> {
    let (values, scheme) = (Host::new().dequantize(packed), packed.layout().scheme());
    let has_infinite_codes = scheme.float_type() == Some(FloatType::E5M2)
        || (scheme.bits() == 16 && scheme.mapping().is_none());
    // Unlike `any`, this vectorizes.
    match !has_infinite_codes && values.iter().fold(false, |any, value| any | value.is_infinite()) {
        true => Err(plain::out_of_range(Dtype::F32, "a code times its scale that is past it")),
        false => Ok(values),
    }
}

fn decode(
    Weight { packed, columns }: &Weight,
    transform: &HostTransform,
    range: Range<usize>,
) -> Result<Vec<f32>> {
    let (inner, block_rows) = row_and_block_sizes(packed.layout());
    let mut ranges: Vec<_> = packed.layout().shape().iter().map(|&size| 0..size).collect();
    ranges[0] = range.start / inner / block_rows * block_rows..range.end.div_ceil(inner);
    let mut values = dequantize(&packed.slice(&ranges)?)?;
    if let Some(columns) = columns {
        for row in values.chunks_mut(inner) {
            let sorted = row.to_vec();
            sorted.iter().zip(columns).for_each(|(&x, &col)| row[col as usize] = x);
        }
    }
    values.chunks_mut(inner).for_each(|row| transform.restore(row));
    values.drain(..range.start - ranges[0].start * inner);
    values.truncate(range.len());
    Ok(values)
}

impl Drop for Decoder {
    fn drop(&mut self) {
        self.regions.iter().for_each(Region::release);
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Decoder").field("elements", &self.elements).finish_non_exhaustive()
    }
}
