//! Adding a checkpoint's adapters to their weights.

use std::{collections::HashSet, sync::Arc};

use ::safetensors::Dtype;
use rayon::prelude::*;

use super::{
    Checkpoint, Decoder,
    entry::{Data, Entry},
    manifest::{Adapter, STATE},
    plain,
    region::Region,
};
use crate::{Error, Result};

impl Checkpoint {
    /// Each weight that has an adapter becomes `f32`, and the adapter's factors are left out.
    pub(super) fn merge_adapters(&mut self) -> Result<()> {
        let (mut factors, mut changed) = (HashSet::new(), HashSet::new());
        for place in 0..self.entries.len() {
            let entry = &self.entries[place];
            let Some(adapter) = entry.extras.adapter else { continue };
            let [a, b] = ["a", "b"].map(|own| format!("{}{STATE}lora.{own}", entry.name));
            let merged = merged(entry, adapter, [self.entry(&a)?, self.entry(&b)?]);
            let merged = merged.map_err(|error| error.of_tensor(&entry.name))?;
            factors.extend([a, b]);
            changed.insert(merged.name.clone());
            self.entries[place] = merged;
        }
        for mut entry in self.take_entries().into_iter().filter(|own| !factors.contains(&own.name))
        {
            // A tie to a tensor that changes ends, and each keeps the data.
            entry.tied_to.take_if(|owner| changed.contains(&*owner) || factors.contains(&*owner));
            self.push(entry)?;
        }
        Ok(())
    }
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
        let values = |at: usize| -> Result<_> { Ok(Decoder::new(&parts[at])?.all()?.into_owned()) };
        let (mut weight, a, b) = (values(0)?, values(1)?, values(2)?);
        weight.par_chunks_mut(inputs).enumerate().for_each(|(output, row)| {
            let up = Vec::from_iter((0..rank).map(|at| b[at * outputs + output] * scale as f32));
            for (input, value) in row.iter_mut().enumerate() {
                *value += a[input * rank..].iter().zip(&up).map(|(a, b)| a * b).sum::<f32>();
            }
        });
        Ok(Region::owned(plain::from_floats(Dtype::F32, &weight)?))
    });
    let mut merged = Entry::new(&entry.name, &entry.shape, Data::Plain { dtype: Dtype::F32, read });
    merged.extras = entry.extras.clone();
    merged.extras.adapter = None;
    Ok(merged)
}
