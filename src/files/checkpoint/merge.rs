//! Adding a checkpoint's adapters to their weights.

use std::{collections::HashSet, sync::Arc};

use rayon::prelude::*;
use safetensors::Dtype;

use crate::{
    Error, Result,
    files::{
        disk::Bytes,
        plain,
        tensors::{Adapter, Contents, Data, Entry, STATE},
    },
};

/// Each weight that has an adapter becomes `f32`, and the adapter's factors are left out.
pub fn merge_adapters(contents: &mut Contents) -> Result<()> {
    let (mut factors, mut changed) = (HashSet::new(), HashSet::new());
    for index in 0..contents.entries.len() {
        let entry = &contents.entries[index];
        let Some(adapter) = entry.extras.adapter else { continue };
        let [a, b] = ["a", "b"].map(|factor| format!("{}{STATE}lora.{factor}", entry.name));
        let merged = merged(entry, adapter, [contents.entry(&a)?, contents.entry(&b)?]);
        let merged = merged.map_err(|error| error.of_tensor(&entry.name))?;
        factors.extend([a, b]);
        changed.insert(merged.name.clone());
        contents.entries[index] = merged;
    }
    for mut entry in
        contents.take_entries().into_iter().filter(|entry| !factors.contains(&entry.name))
    {
        // A tensor that was tied to a changed one is untied, and keeps the old data.
        entry.tied_to.take_if(|owner| changed.contains(&*owner) || factors.contains(&*owner));
        contents.push(entry)?;
    }
    Ok(())
}

fn merged(entry: &Entry, Adapter { rank, scale }: Adapter, [a, b]: [&Entry; 2]) -> Result<Entry> {
    let (outputs, inputs) = match entry.shape[..] {
        [outputs, inputs]
            if inputs > 0 && a.shape == [inputs, rank] && b.shape == [rank, outputs] =>
        {
            (outputs, inputs)
        }
        _ => {
            let expected = format!("factors of rank {rank} for shape {:?}", entry.shape);
            let actual = format!("{:?} and {:?}", a.shape, b.shape);
            return Err(Error::malformed("its adapter", expected, actual));
        }
    };
    let parts = [entry, a, b].map(Entry::clone);
    let read = Arc::new(move || {
        let values = |at: usize| -> Result<_> { Ok(parts[at].decoder()?.all()?.into_owned()) };
        let (mut weight, a, b) = (values(0)?, values(1)?, values(2)?);
        weight.par_chunks_mut(inputs).enumerate().for_each(|(output, row)| {
            let up = Vec::from_iter((0..rank).map(|at| b[at * outputs + output] * scale as f32));
            for (input, value) in row.iter_mut().enumerate() {
                *value += a[input * rank..].iter().zip(&up).map(|(a, b)| a * b).sum::<f32>();
            }
        });
        Ok(Bytes::owned(plain::from_floats(Dtype::F32, &weight)?))
    });
    let mut merged = Entry::new(&entry.name, &entry.shape, Data::Plain { dtype: Dtype::F32, read });
    merged.extras = entry.extras.clone();
    merged.extras.adapter = None;
    Ok(merged)
}
