//! Fitting a checkpoint's tensors to the layers that a model has.

use std::{ops::Range, sync::Arc};

use cubequant::Layout;
use rayon::prelude::*;

use super::{
    Checkpoint,
    convert::kind,
    entry::{Data, Entry},
    region::Region,
};
use crate::{Error, Layers, Result};

/// Each takes a [pattern](Layers) of the checkpoint's own names. Plain tensors are not read yet.
impl Checkpoint {
    /// Leaves out the tensors that match.
    ///
    /// # Errors
    ///
    /// [`Error::UnmatchedRule`].
    pub fn without(self, pattern: &str) -> Result<Self> {
        self.replaced(pattern, |_| Ok(Vec::new()))
    }

    /// Transposes the matrices that match, for a file whose linear layers are `[inputs, outputs]`,
    /// as GPT-2's are. Their biases stay as they are.
    ///
    /// # Errors
    ///
    /// [`Error::UnmatchedRule`], and [`Error::Tensor`] for a matrix that is packed.
    pub fn transposed(self, pattern: &str) -> Result<Self> {
        self.replaced(pattern, |entry| {
            if entry.shape.len() != 2 {
                return Ok(vec![entry.clone()]);
            }
            let mut swapped = swapped_axes(entry)?;
            swapped.extras.turned = entry.extras.from_burn && !entry.extras.turned;
            Ok(vec![swapped])
        })
    }

    /// Cuts each tensor of a layer into equal parts along its outputs, as for a query, a key and a
    /// value that are stored as one. `layer` is one part of a dotted name, and each of `parts` takes
    /// its place.
    ///
    /// # Errors
    ///
    /// [`Error::UnmatchedRule`], and [`Error::Tensor`] for outputs that do not divide so, a name
    /// that is taken, or a packed tensor that is reordered or transformed.
    pub fn split(self, layer: &str, parts: &[&str]) -> Result<Self> {
        self.replaced(layer, |entry| {
            let rows = entry.shape.first().copied().unwrap_or(1);
            if rows == 0 || entry.shape.is_empty() || !rows.is_multiple_of(parts.len()) {
                let expected = format!("outputs that divide into {} parts", parts.len());
                return Err(Error::malformed("its shape", expected, format!("{:?}", entry.shape)));
            }
            let each = rows / parts.len();
            let part = |(at, &part): (usize, &&str)| {
                let is_layer = |own: &str| own.eq_ignore_ascii_case(layer);
                let name = entry.name.split('.').map(|own| if is_layer(own) { part } else { own });
                let name = Vec::from_iter(name).join(".");
                Ok(Entry { name, ..some_rows(entry, at * each..(at + 1) * each)? })
            };
            parts.iter().enumerate().map(part).collect()
        })
    }

    fn replaced(
        mut self,
        pattern: &str,
        by: impl Fn(&Entry) -> Result<Vec<Entry>>,
    ) -> Result<Self> {
        let layers = Layers::from(pattern);
        layers.check_matches(self.entries.iter().map(|entry| (&entry.name[..], kind(entry))))?;
        let matches = |entry: &Entry| layers.matches(&entry.name, kind(entry));
        let entries = self.take_entries();
        let changed = entries.iter().filter(|own| matches(own)).map(|own| own.name.clone());
        let changed = std::collections::HashSet::<_>::from_iter(changed);
        for mut entry in entries {
            // A tie to a tensor that changes ends, and each keeps the data.
            if changed.contains(&entry.name) || changed.contains(entry.owner()) {
                entry.tied_to = None;
            }
            let name = entry.name.clone();
            let made = if matches(&entry) { by(&entry) } else { Ok(vec![entry]) };
            let made = made.map_err(|error| error.of_tensor(&name))?;
            made.into_iter().try_for_each(|entry| self.push(entry))?;
        }
        self.recipe = None;
        Ok(self)
    }
}

/// A tensor that is not packed, with its first two axes swapped.
pub(super) fn swapped_axes(entry: &Entry) -> Result<Entry> {
    /// So many columns are moved together, so that each line of the cache is read once.
    const BAND: usize = 32;
    let [rows, cols, ref rest @ ..] = entry.shape[..] else {
        return Err(Error::malformed(
            "its shape",
            "two axes or more",
            format!("{:?}", entry.shape),
        ));
    };
    let inner: usize = rest.iter().product();
    from_bytes(entry, [&[cols, rows], rest].concat(), move |bytes, size| {
        let (size, mut swapped) = (size * inner, vec![0; bytes.len()]);
        let bands = swapped.par_chunks_mut((BAND * rows).saturating_mul(size).max(1));
        bands.enumerate().for_each(|(band, swapped)| {
            for (row, own) in bytes.chunks(cols * size).enumerate() {
                for (col, value) in own[band * BAND * size..].chunks(size).take(BAND).enumerate() {
                    swapped[(col * rows + row) * size..][..size].copy_from_slice(value);
                }
            }
        });
        Ok(Region::owned(swapped))
    })
}

/// `change` is given the entry's bytes, and the size of an element.
fn from_bytes(
    entry: &Entry,
    shape: Vec<usize>,
    change: impl Fn(Region, usize) -> Result<Region> + Send + Sync + 'static,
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

fn some_rows(entry: &Entry, rows: Range<usize>) -> Result<Entry> {
    let shape = [&[rows.len()], &entry.shape[1..]].concat();
    let is_sliced = |own: &&Layout| {
        own.shape() == entry.shape && !entry.is_reordered() && entry.transform().is_none()
    };
    if entry.layout().filter(is_sliced).is_none() {
        let row: usize = shape[1..].iter().product();
        return from_bytes(entry, shape, move |bytes, size| {
            let [start, length] = [rows.start, rows.len()].map(|own| (own * row * size) as u64);
            bytes.part("its data", start, length)
        });
    }
    // Its layout is known only once it is cut.
    let ranges = Vec::from_iter([rows].into_iter().chain(shape[1..].iter().map(|&size| 0..size)));
    let part = entry.weight()?.packed.slice(&ranges)?;
    Ok(Entry {
        extras: entry.extras.clone(),
        ..Entry::stored(&entry.name, super::Stored::Packed(part))?
    })
}
