//! Tensors that are computed from another when they are read: quantized, transposed or sliced.

use std::{ops::Range, sync::Arc};

use cubequant::{Granularity, Layout, Scheme};
use rayon::prelude::*;
use safetensors::Dtype;

use super::{
    entry::{Data, Entry, LEAST_ROW},
    rounder::Rounder,
    stored::Stored,
};
use crate::{
    Error, Result,
    algorithms::transform::HostTransform,
    files::{disk::Bytes, plain},
    recipe::WeightRole,
};

/// A convolution is a matrix, as in a model. A stack of matrices, such as experts, keeps its rows.
pub fn packed_shape(entry: &Entry) -> Vec<usize> {
    // The entry has its outputs first, whichever way round its parameter has them.
    if let Some(role) = entry.extras.role.and_then(|role| role.of_rank(entry.shape.len())) {
        return WeightRole { swapped: false, ..role }.matrix_shape(&entry.shape).into();
    }
    match entry.shape[..] {
        [rows, _, .., last] if last < LEAST_ROW => vec![rows, entry.elements() / rows],
        _ => entry.shape.clone(),
    }
}

pub fn quantized(entry: &Entry, scheme: &Scheme, rounder: impl Into<Rounder>) -> Result<Entry> {
    let shape = packed_shape(entry);
    let layout = match (scheme.granularity(), &shape[..]) {
        // Each row of a stack of matrices is an output channel.
        (Granularity::Axis(0), &[_, _, .., inputs]) => {
            Layout::new(&scheme.with_granularity(Granularity::Block(vec![inputs]))?, &shape)?
        }
        _ => Layout::new(scheme, &shape)?,
    };
    Ok(entry.derived(|source| Data::Quantized { source, layout, rounder: rounder.into() }))
}

/// A matrix that is quantized after a Hadamard rotation of its rows, in blocks of this size.
pub fn rotated(entry: &Entry, size: usize, scheme: &Scheme, rounder: &Rounder) -> Result<Entry> {
    let transform = HostTransform { scales: None, rotation: Some(size) };
    let rotation = transform.clone();
    let floats = entry.derived(|source| {
        let read = move || {
            let mut values = source.decoder()?.all()?.into_owned();
            // The rotation is its own inverse.
            values.par_chunks_mut(source.shape[1]).for_each(|row| rotation.restore(row));
            Ok(Bytes::owned(plain::from_floats(Dtype::F32, &values)?))
        };
        Data::Plain { dtype: Dtype::F32, read: Arc::new(read) }
    });
    let (layout, pending) =
        (Layout::new(scheme, &entry.shape)?, quantized(&floats, scheme, rounder)?);
    let read = Arc::new(move || pending.weight());
    Ok(entry.derived(|_| Data::Packed { layout, is_reordered: false, transform, read }))
}

/// A tensor that is not packed, with its first two axes swapped.
pub fn swapped_axes(entry: &Entry) -> Result<Entry> {
    /// This many columns are moved together, so that each cache line is read once.
    const BAND: usize = 32;
    let [rows, cols, ref rest @ ..] = entry.shape[..] else {
        let actual = format!("{:?}", entry.shape);
        return Err(Error::malformed("its shape", "two axes or more", actual));
    };
    let inner: usize = rest.iter().product();
    from_bytes(entry, [&[cols, rows], rest].concat(), move |bytes, size| {
        let (size, mut swapped) = (size * inner, vec![0; bytes.len()]);
        let bands = swapped.par_chunks_mut((BAND * rows).saturating_mul(size).max(1));
        bands.enumerate().for_each(|(band, swapped)| {
            for (row, values) in bytes.chunks(cols * size).enumerate() {
                for (col, value) in values[band * BAND * size..].chunks(size).take(BAND).enumerate()
                {
                    swapped[(col * rows + row) * size..][..size].copy_from_slice(value);
                }
            }
        });
        Ok(Bytes::owned(swapped))
    })
}

/// A plain tensor whose bytes `change` computes from those of `entry` and from the size of an
/// element.
pub fn from_bytes(
    entry: &Entry,
    shape: Vec<usize>,
    change: impl Fn(Bytes, usize) -> Result<Bytes> + Send + Sync + 'static,
) -> Result<Entry> {
    let Some(dtype) = entry.dtype().filter(|dtype| dtype.bitsize().is_multiple_of(8)) else {
        let expected = "plain values of whole bytes; `dequantize` it first";
        return Err(Error::malformed("its type", expected, entry.encoding()));
    };
    let data = |source: Arc<Entry>| {
        let read = Arc::new(move || change(source.bytes()?.1, dtype.bitsize() / 8));
        Data::Plain { dtype, read }
    };
    Ok(Entry { shape, regions: entry.regions.clone(), ..entry.derived(data) })
}

pub fn some_rows(entry: &Entry, rows: Range<usize>) -> Result<Entry> {
    let shape = [&[rows.len()], &entry.shape[1..]].concat();
    let is_sliced = |layout: &&Layout| {
        layout.shape() == entry.shape && !entry.is_reordered() && entry.transform().is_none()
    };
    if entry.layout().filter(is_sliced).is_none() {
        let row: usize = shape[1..].iter().product();
        return from_bytes(entry, shape, move |bytes, size| {
            Ok(bytes.part(rows.start * row * size, rows.len() * row * size))
        });
    }
    // A packed tensor is sliced now, because the slice decides its layout.
    let ranges = Vec::from_iter([rows].into_iter().chain(shape[1..].iter().map(|&size| 0..size)));
    let part = entry.weight()?.packed.slice(&ranges)?;
    Ok(Entry { extras: entry.extras.clone(), ..Entry::stored(&entry.name, Stored::Packed(part))? })
}
