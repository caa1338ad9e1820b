//! Renaming a tensor and moving its rows, whether it is plain, packed or yet to be quantized.

use std::sync::{Arc, Mutex, PoisonError};

use cubequant::Layout;

use super::{
    derived::{from_bytes, quantized},
    entry::{Data, Entry, Lazy},
    extras::Extras,
    stacked::joined,
    stored::Weight,
};
use crate::{Result, files::disk::Bytes};

/// The tensor under another name. So is its source, which a writer may take in its place.
pub fn renamed(mut entry: Entry, name: &str) -> Entry {
    if let Data::Quantized { source, .. } | Data::Decoded { source, .. } = &mut entry.data {
        *source = Arc::new(renamed(Entry::clone(source), name));
    }
    Entry { name: name.into(), tied_to: None, ..entry }
}

/// A matrix or a vector whose row `i` is row `order[i]` of `entry`. A packed one keeps its codes,
/// and must have no scale that rows share.
pub fn permuted_rows(entry: &Entry, order: Vec<usize>) -> Result<Entry> {
    if let Data::Quantized { source, layout, rounder } = &entry.data {
        return quantized(&permuted_rows(source, order)?, layout.scheme(), rounder);
    }
    let row: usize = entry.shape[1..].iter().product();
    let Some(layout) = entry.layout().cloned() else {
        return from_bytes(entry, entry.shape.clone(), move |bytes, size| {
            let rows = order.iter().map(|&at| &bytes[at * row * size..][..row * size]);
            Ok(Bytes::owned(Vec::from_iter(rows).concat()))
        });
    };
    let (source, whole) = (entry.clone(), layout.clone());
    let read = move || {
        let packed = source.weight()?.packed;
        let rows = order.iter().map(|&at| Ok(packed.slice(&[at..at + 1, 0..row])?));
        Ok(joined(rows, &whole)?.into())
    };
    Ok(Entry { data: packed_like(entry, layout, Arc::new(read)), ..entry.clone() })
}

/// The matrices of a stack of `[experts, outputs, inputs]`. `name` names each by its number.
pub fn unstacked(entry: &Entry, name: &impl Fn(usize) -> String) -> Result<Vec<Entry>> {
    if let Data::Quantized { source, layout, rounder } = &entry.data {
        let parts = unstacked(source, name)?;
        return parts.iter().map(|part| quantized(part, layout.scheme(), rounder)).collect();
    }
    let &[count, rows, cols] = &entry.shape[..] else { return Ok(vec![entry.clone()]) };
    let part = |at: usize, data: Data| Entry {
        extras: Extras { role: None, ..entry.extras.clone() },
        ..Entry::new(name(at), &[rows, cols], data)
    };
    if let Some(dtype) = entry.dtype() {
        let stack = read_once(entry, count, |entry| Ok(entry.bytes()?.1));
        let matrix = |at: usize| {
            let stack = stack.clone();
            let read = Arc::new(move || {
                let bytes = stack()?;
                let size = bytes.len() / count;
                Ok(bytes.part(at * size, size))
            });
            part(at, Data::Plain { dtype, read })
        };
        return Ok((0..count).map(matrix).collect());
    }
    let scheme = entry.layout().ok_or_else(|| entry.unreadable())?.scheme();
    let layout = Layout::new(scheme, &[rows, cols])?;
    let stack = read_once(entry, count, move |entry| {
        Ok(Arc::new(entry.weight()?.packed.reshape(&[count * rows, cols])?))
    });
    let matrix = |at: usize| {
        let stack = stack.clone();
        let read =
            Arc::new(move || Ok(stack()?.slice(&[at * rows..(at + 1) * rows, 0..cols])?.into()));
        part(at, packed_like(entry, layout.clone(), read))
    };
    Ok((0..count).map(matrix).collect())
}

/// Packed data that says what `entry` does of its order and its transform, so that a writer that
/// cannot hold those still refuses it.
fn packed_like(entry: &Entry, layout: Layout, read: Lazy<Weight>) -> Data {
    let transform = entry.transform().cloned().unwrap_or_default();
    Data::Packed { layout, is_reordered: entry.is_reordered(), transform, read }
}

/// Reads a stack for the first of its `readers`, and keeps it until the last has had it.
fn read_once<T: Clone + Send + 'static>(
    entry: &Entry,
    readers: usize,
    read: impl Fn(&Entry) -> Result<T> + Send + Sync + 'static,
) -> Lazy<T> {
    let (entry, kept) = (entry.clone(), Mutex::new(None::<(T, usize)>));
    Arc::new(move || {
        let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
        let (stack, served) =
            kept.take().map_or_else(|| read(&entry).map(|stack| (stack, 0)), Ok)?;
        match served + 1 < readers {
            true => *kept = Some((stack.clone(), served + 1)),
            false => entry.release(),
        }
        Ok(stack)
    })
}
