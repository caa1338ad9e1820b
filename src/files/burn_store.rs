//! Files of Burn's `SafetensorsStore`, whose linear layers may be either way round.
//!
//! The store writes `[inputs, outputs]`. `LinearLayout::Col` swaps that, `BurnToPyTorchAdapter`
//! swaps it again, and the file records neither. A checkpoint has its outputs first, so opening
//! turns the matrices that seem to need it, and notes which. A wrong guess changes which way groups
//! run, and no value of a model: loading decides again, by the model's own layers.

use super::{Checkpoint, convert::kind, entry::Entry, rearrange::swapped_axes};
use crate::{LayerKind, Result};

const PRODUCER: &str = "producer";

impl Checkpoint {
    /// Whether the metadata says that `BurnToPyTorchAdapter` was used, or that it was not.
    pub(super) fn declares_adapter(&self) -> Option<bool> {
        match &*self.metadata("format")?.as_str()? {
            "pt" => Some(true),
            "burn" => Some(false),
            _ => None,
        }
    }

    /// Moves the store's mark from the metadata to the matrices, so that a copy in another format
    /// does not have it. Says whether there was one.
    pub(super) fn take_burns_mark(&mut self) -> bool {
        let is_burns = self.metadata(PRODUCER) == Some(&"burn".into());
        if is_burns {
            self.metadata.retain(|(key, _)| key != PRODUCER);
            let matrices = self.entries.iter_mut().filter(|entry| entry.shape.len() == 2);
            matrices.for_each(|entry| entry.extras.from_burn = true);
        }
        is_burns
    }

    pub(super) fn turn_burns_linears(&mut self) -> Result<()> {
        let has = |field: &str| {
            self.entries.iter().any(|own| own.shape.len() == 1 && last_part(own) == field)
        };
        // The adapter also renames a norm's `gamma`.
        let by_norms = [("weight", false), ("gamma", true)].into_iter().find(|own| has(own.0));
        let count = |shown| {
            self.entries.iter().filter(|own| self.has_inputs_first(own) == Some(shown)).count()
        };
        let usual = (self.declares_adapter().map(|is_adapted| !is_adapted))
            .or(by_norms.map(|own| own.1))
            .unwrap_or_else(|| count(true) >= count(false));
        for place in 0..self.entries.len() {
            let entry = &self.entries[place];
            let is_linear = entry.dtype().is_some()
                && entry.shape.len() == 2
                && last_part(entry) == "weight"
                && (self.bias(entry).is_some() || kind(entry) == LayerKind::Linear);
            if is_linear && self.has_inputs_first(entry).unwrap_or(usual) {
                let mut turned = swapped_axes(entry).map_err(|own| own.of_tensor(&entry.name))?;
                turned.extras.turned = true;
                self.entries[place] = turned;
            }
        }
        Ok(())
    }

    /// A file with no packed tensor has its `turned` ones as Burn's store does, so that the store
    /// can load it. This goes between the checkpoint and such a file, in either direction.
    pub(super) fn with_burns_axes(mut self) -> Result<Self> {
        if self.entries.iter().all(|entry| entry.layout().is_none()) {
            for entry in self.entries.iter_mut().filter(|entry| entry.extras.turned) {
                *entry = swapped_axes(entry).map_err(|error| error.of_tensor(&entry.name))?;
            }
        }
        Ok(self)
    }

    fn bias(&self, weight: &Entry) -> Option<&Entry> {
        self.find(&format!("{}bias", weight.name.strip_suffix("weight")?))
    }

    /// A bias shows it, unless the weight is square.
    fn has_inputs_first(&self, weight: &Entry) -> Option<bool> {
        match (&weight.shape[..], &self.bias(weight)?.shape[..]) {
            ([rows, cols], [outputs]) if rows != cols => Some(outputs == cols),
            _ => None,
        }
    }
}

pub(super) fn last_part(entry: &Entry) -> &str {
    entry.name.rsplit('.').next().unwrap_or_default()
}
