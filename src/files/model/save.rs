//! A model as a checkpoint.

use std::{collections::HashMap, sync::Arc};

use burn::module::Module;

use super::{
    name_map::NameMap,
    parameters::{Parameter, parameters},
};
use crate::{
    Error, Result, Role,
    files::{
        disk::Bytes,
        plain,
        tensors::{Adapter, Contents, Data, Entry, Extras, Weight},
    },
    layer::{LayerState, PackedWeight},
};

pub fn model_contents(model: &impl Module, names: &NameMap) -> Result<Contents> {
    let (mut contents, parameters) = (Contents::default(), parameters(model));
    contents.keeps_types = true;
    // The first name of each packed weight or parameter id. Later names are tied to it.
    let mut owners = HashMap::new();
    for param in &parameters {
        let Some(name) = names.file_name(&param.name) else { continue };
        let mut add = |name| {
            let mut entry = entry(name, param)?;
            let key = packed(param).map(|weight| weight.registered.token).ok_or(param.id);
            let owner = owners.entry(key).or_insert_with(|| entry.name.clone());
            if let Some(owner) = contents.find(owner)
                && (key.is_ok() || has_same_values(owner, &entry)?)
                && owner.shape == entry.shape
            {
                entry.tied_to = Some(owner.name.clone());
            }
            Ok(entry)
        };
        let entry = add(name).map_err(|error: Error| error.of_weight(&param.name))?;
        contents.push(entry)?;
    }
    let mut recipes = parameters.iter().filter_map(state).map(|state| state.recipe.as_deref());
    let first = recipes.next().flatten();
    contents.recipe = first.filter(|_| recipes.all(|recipe| recipe == first)).cloned();
    Ok(contents)
}

fn state(param: &Parameter) -> Option<&LayerState> {
    param.float.as_ref()?.state.as_ref()
}

fn packed(param: &Parameter) -> Option<&PackedWeight> {
    param.float.as_ref()?.packed()
}

/// A shared id does not prove a tie: `Param::map` keeps the id whatever it does to the values.
fn has_same_values(a: &Entry, b: &Entry) -> Result<bool> {
    Ok(a.dtype() == b.dtype() && *a.bytes()?.1 == *b.bytes()?.1)
}

fn entry(name: String, param: &Parameter) -> Result<Entry> {
    let swapped = state(param).map_or(param.is_linear, |state| state.role.swapped);
    let (dtype, read) = (param.open)(swapped);
    let dtype = plain::from_burn(dtype)?;
    let mut extras = state(param).map(extras).transpose()?.unwrap_or_default();
    extras.swapped = (swapped != param.is_linear).then_some(swapped);
    extras.role = declared_role(param);
    let data = match packed(param).cloned() {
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
        None if param
            .float
            .as_ref()
            .is_some_and(|float| float.role.is_some() && (float.is_placeholder)()) =>
        {
            let actual = "one that `Param::map` or `Param::set_require_grad` has separated from its \
                          codes; freeze its layer with `no_grad`, or `materialize` the model first";
            return Err(Error::setting("saving", "a packed or a float weight", actual.into()));
        }
        None => {
            let read = Arc::new(move || Ok(Bytes::owned(plain::bytes_of(read()?))));
            Data::Plain { dtype, read }
        }
    };
    Ok(Entry { extras, ..Entry::new(name, &param.stored_shape(swapped), data) })
}

/// The role of a weight that is not in one of Burn's layers.
fn declared_role(param: &Parameter) -> Option<Role> {
    let role = param.float.as_ref()?.role.filter(|_| !param.is_in_stock_layer)?;
    Some(role.declared())
}

fn extras(LayerState { parts, .. }: &LayerState) -> Result<Extras> {
    if parts.faked.is_some() {
        let actual = "one that is prepared; `convert` the model, or save it with Burn to train on";
        return Err(Error::setting("saving", "a packed or a float weight", actual.into()));
    }
    if parts.lora.is_some() && parts.packed.is_none() {
        let actual = "one over floats; `merge_adapters` first".into();
        return Err(Error::setting("saving", "an adapter over a packed weight", actual));
    }
    let [input, output] = [&parts.input, &parts.output]
        .map(|quantizer| quantizer.as_ref().map(|quantizer| (*quantizer.settings).clone()));
    let adapter =
        parts.lora.as_ref().map(|lora| Adapter { rank: lora.a.lazy_shape()[1], scale: lora.scale });
    Ok(Extras { input, output, adapter, ..Extras::default() })
}
