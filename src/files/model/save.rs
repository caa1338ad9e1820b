//! A model as a checkpoint.

use std::{collections::HashMap, sync::Arc};

use burn::module::Module;

use super::{
    NameMap,
    slots::{Slot, slots},
};
use crate::{
    Checkpoint, Error, Result,
    files::{
        entry::{Data, Entry, Weight},
        manifest::{Adapter, Extras},
        plain,
        region::Region,
    },
    layer::{LayerState, PackedWeight},
};

impl Checkpoint {
    /// A model's parameters, with its packed weights as they are. Each stays on its device until it
    /// is read or saved.
    ///
    /// # Errors
    ///
    /// [`Error::Weight`] for one that is prepared for training and not converted, and
    /// [`Error::Tensor`] for two that get one name.
    pub fn from_model(model: &impl Module, names: &NameMap) -> Result<Self> {
        let (mut checkpoint, slots) = (Self::new(), slots(model));
        checkpoint.keeps_types = true;
        // The first holder of each packed weight, and of each other parameter.
        let mut owners = HashMap::new();
        for slot in &slots {
            let Some(name) = names.file_name(&slot.name) else { continue };
            let mut add = |name| {
                let mut entry = entry(name, slot)?;
                let key = packed(slot).map(|weight| weight.registered.token).ok_or(slot.id);
                let owner = owners.entry(key).or_insert_with(|| entry.name.clone());
                if let Some(owner) = checkpoint.find(owner)
                    && (key.is_ok() || has_same_values(owner, &entry)?)
                    && owner.shape == entry.shape
                {
                    entry.tied_to = Some(owner.name.clone());
                }
                Ok(entry)
            };
            let entry = add(name).map_err(|error: Error| error.of_weight(&slot.name))?;
            checkpoint.push(entry)?;
        }
        let mut recipes = slots.iter().filter_map(state).map(|state| state.recipe.as_deref());
        let first = recipes.next().flatten();
        checkpoint.recipe = first.filter(|_| recipes.all(|own| own == first)).cloned();
        Ok(checkpoint)
    }
}

fn state(slot: &Slot) -> Option<&LayerState> {
    slot.float.as_ref()?.state.as_ref()
}

fn packed(slot: &Slot) -> Option<&PackedWeight> {
    slot.float.as_ref()?.packed()
}

/// A shared id is not proof: `Param::map` keeps the id whatever it does to the values.
fn has_same_values(a: &Entry, b: &Entry) -> Result<bool> {
    Ok(a.dtype() == b.dtype() && *a.bytes()?.1 == *b.bytes()?.1)
}

fn entry(name: String, slot: &Slot) -> Result<Entry> {
    let swapped = state(slot).map_or(slot.is_linear, |state| state.role.swapped);
    let (dtype, read) = (slot.open)(swapped);
    let dtype = plain::from_burn(dtype)?;
    let mut extras = state(slot).map(extras).transpose()?.unwrap_or_default();
    extras.swapped = (swapped != slot.is_linear).then_some(swapped);
    let data = match packed(slot).cloned() {
        Some(weight) => {
            extras.dtype = Some(dtype);
            let (layout, is_reordered) = (weight.matrix.layout().clone(), weight.order.is_some());
            let transform = weight.transform.to_host()?;
            let read = Arc::new(move || {
                let columns = weight.order.as_ref().map(|order| order.to_host()).transpose()?;
                Ok(Weight { packed: weight.matrix.to_host()?, columns })
            });
            Data::Packed { layout, is_reordered, transform, read }
        }
        None if slot
            .float
            .as_ref()
            .is_some_and(|found| found.role.is_some() && (found.is_placeholder)()) =>
        {
            let actual = "one that `Param::map` or `Param::set_require_grad` has parted from its \
                          codes; freeze its layer with `no_grad`, or `materialize` the model first";
            return Err(Error::setting("saving", "a packed or a float weight", actual.into()));
        }
        None => {
            let read = Arc::new(move || Ok(Region::owned(plain::bytes_of(read()?))));
            Data::Plain { dtype, read }
        }
    };
    Ok(Entry { extras, ..Entry::new(name, &slot.stored_shape(swapped), data) })
}

fn extras(LayerState { parts, .. }: &LayerState) -> Result<Extras> {
    if parts.fake_quant.is_some() {
        let actual = "one that is prepared; `convert` the model, or save it with Burn to train on";
        return Err(Error::setting("saving", "a packed or a float weight", actual.into()));
    }
    if parts.lora.is_some() && parts.packed.is_none() {
        let actual = "one over floats; `merge_adapters` first".into();
        return Err(Error::setting("saving", "an adapter over a packed weight", actual));
    }
    let [input, output] =
        [&parts.input, &parts.output].map(|own| own.as_ref().map(|own| (*own.settings).clone()));
    let adapter =
        parts.lora.as_ref().map(|own| Adapter { rank: own.a.lazy_shape()[1], scale: own.scale });
    Ok(Extras { input, output, adapter, ..Extras::default() })
}
