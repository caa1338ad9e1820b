//! Any tensor's values as `f32`, a piece at a time.

use std::{borrow::Cow, fmt, ops::Range};

use ::safetensors::Dtype;
use cubequant::{Host, Layout};

use super::{
    entry::{Entry, Weight},
    plain,
    region::Region,
};
use crate::{Error, Result, algorithms::transform::HostTransform};

/// Reads a tensor's values in row-major order, without decoding the whole of it.
pub struct Decoder {
    source: Source,
    elements: usize,
    regions: Vec<Region>,
}

enum Source {
    Plain(Dtype, Region),
    Packed(Weight, HostTransform),
}

/// The values in one index of the first axis, and the indices that a slice must start at multiples of.
fn steps(layout: &Layout) -> (usize, usize) {
    let side = if layout.grid()[0] == 1 { 1 } else { layout.block()[0] };
    (layout.shape()[1..].iter().product(), side)
}

impl Decoder {
    pub(super) fn new(entry: &Entry) -> Result<Self> {
        let source = match entry.layout() {
            Some(_) if entry.elements() == 0 => {
                Source::Plain(Dtype::F32, Region::owned(Vec::new()))
            }
            Some(layout) if layout.shape().len() > 1 => {
                Source::Packed(entry.weight()?, entry.transform().cloned().unwrap_or_default())
            }
            Some(_) => {
                let values = Host::new().dequantize(&entry.weight()?.packed);
                Source::Plain(Dtype::F32, Region::owned(plain::from_floats(Dtype::F32, &values)?))
            }
            None => {
                let (dtype, bytes) = entry.bytes()?;
                plain::floats(dtype, &[])?;
                Source::Plain(dtype, bytes)
            }
        };
        Ok(Self { source, elements: entry.elements(), regions: entry.regions.clone() })
    }

    /// How many values the tensor has.
    pub fn elements(&self) -> usize {
        self.elements
    }

    /// A good number of values to read at a time: nothing is then decoded twice.
    pub fn piece_len(&self) -> usize {
        const VALUES: usize = 1 << 17;
        match &self.source {
            Source::Plain(..) => VALUES,
            Source::Packed(weight, _) => {
                let (inner, side) = steps(weight.packed.layout());
                VALUES.next_multiple_of(inner * side)
            }
        }
    }

    /// The values at these row-major indices.
    ///
    /// # Errors
    ///
    /// [`Error::Malformed`] for a range that is not inside the tensor.
    pub fn read(&self, range: Range<usize>) -> Result<Cow<'_, [f32]>> {
        if range.start > range.end || range.end > self.elements {
            let expected = format!("one within {} values", self.elements);
            return Err(Error::malformed("the range", expected, format!("{range:?}")));
        }
        match &self.source {
            Source::Plain(dtype, bytes) => {
                let [start, end] = [range.start, range.end].map(|at| plain::size(*dtype, at));
                plain::floats(*dtype, &bytes[start..end])
            }
            Source::Packed(weight, transform) => decode(weight, transform, range).map(Cow::Owned),
        }
    }

    pub(super) fn all(&self) -> Result<Cow<'_, [f32]>> {
        self.read(0..self.elements)
    }
}

fn decode(
    Weight { packed, columns }: &Weight,
    transform: &HostTransform,
    range: Range<usize>,
) -> Result<Vec<f32>> {
    let (inner, side) = steps(packed.layout());
    let mut ranges: Vec<_> = packed.layout().shape().iter().map(|&size| 0..size).collect();
    ranges[0] = range.start / inner / side * side..range.end.div_ceil(inner);
    let mut values = Host::new().dequantize(&packed.slice(&ranges)?);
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
