//! Any tensor's values as `f32`, a piece at a time.

use std::{borrow::Cow, fmt, io, ops::Range};

use ::safetensors::Dtype;
use cubequant::{FloatType, Host, Layout, Packed};

use super::{
    entry::{Entry, Weight},
    plain,
    region::Region,
};
use crate::{Error, Result, algorithms::transform::HostTransform};

/// For more values than this, memory may run out, which must be an error and no abort.
const MANY: usize = 1 << 24;

/// Reads a tensor's values in row-major order, without decoding the whole of it.
pub struct Decoder {
    name: String,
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
                let values = dequantize(&entry.weight()?.packed)?;
                Source::Plain(Dtype::F32, Region::owned(plain::from_floats(Dtype::F32, &values)?))
            }
            None => {
                let (dtype, bytes) = entry.bytes()?;
                plain::floats(dtype, &[])?;
                Source::Plain(dtype, bytes)
            }
        };
        let (name, regions) = (entry.name.clone(), entry.regions.clone());
        Ok(Self { name, source, elements: entry.elements(), regions })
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
    /// [`Error::Malformed`] for a range that is not inside the tensor, and [`Error::Tensor`] for a
    /// value past the range of `f32`, or for more values than memory holds.
    pub fn read(&self, range: Range<usize>) -> Result<Cow<'_, [f32]>> {
        if range.start > range.end || range.end > self.elements {
            let expected = format!("one within {} values", self.elements);
            return Err(Error::malformed("the range", expected, format!("{range:?}")));
        }
        let is_borrowed = matches!(self.source, Source::Plain(Dtype::F32, _));
        let values = match range.len() > MANY && !is_borrowed {
            true => self.by_pieces(range).map(Cow::Owned),
            false => self.piece(range),
        };
        values.map_err(|error| error.of_tensor(&self.name))
    }

    fn by_pieces(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let (mut values, size) = (Vec::new(), MANY.next_multiple_of(self.piece_len()));
        values.try_reserve_exact(range.len()).map_err(|_| {
            let reason = format!("there is no memory for {} floats at once", range.len());
            io::Error::new(io::ErrorKind::OutOfMemory, reason)
        })?;
        for start in range.clone().step_by(size) {
            values.extend_from_slice(&self.piece(start..range.end.min(start + size))?);
        }
        Ok(values)
    }

    fn piece(&self, range: Range<usize>) -> Result<Cow<'_, [f32]>> {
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

/// Finite scales can still give a product that is not.
fn dequantize(packed: &Packed) -> Result<Vec<f32>> {
    let (values, scheme) = (Host::new().dequantize(packed), packed.layout().scheme());
    let has_infinite_codes = scheme.float_type() == Some(FloatType::E5M2)
        || (scheme.bits() == 16 && scheme.mapping().is_none());
    // Unlike `any`, this vectorizes.
    match !has_infinite_codes && values.iter().fold(false, |any, own| any | own.is_infinite()) {
        true => Err(plain::out_of_range(Dtype::F32, "a code times its scale that is past it")),
        false => Ok(values),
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
