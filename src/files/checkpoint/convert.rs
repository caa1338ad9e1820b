//! Quantizing and decoding a checkpoint's tensors, as they are read.

use std::collections::HashMap;

use burn::tensor::{Device, FloatDType};
use cubequant::Scheme;
use safetensors::Dtype;

use super::{merge::merge_adapters, roles::declare};
use crate::{
    Error, Recipe, Result,
    files::{
        plain,
        tensors::{Contents, Entry, STATE, Spared, packed_shape, quantized},
    },
    recipe::{Candidate, choose_schemes, scheme_or_none},
};

pub fn quantize(contents: &mut Contents, recipe: &Recipe, device: &Device) -> Result<()> {
    recipe.check_weights_alone()?;
    declare(contents, recipe, is_weight)?;
    let weights = || contents.entries.iter().filter(|entry| entry.shape.len() > 1);
    for (layers, _) in recipe.selections() {
        layers.check_matches(weights().map(|entry| (&entry.name[..], entry.layer_kind())))?;
    }
    let is_first = !contents.has_packed();
    let candidates = contents.entries.iter().filter(|entry| is_weight(entry)).map(|entry| {
        let shape = packed_shape(entry);
        let inputs = shape[shape.len() - 1];
        let shape = [entry.elements() / inputs, inputs];
        Candidate {
            name: &entry.name,
            kind: entry.layer_kind(),
            shape,
            experts: entry.shape[0],
            tie: entry.owner(),
        }
    });
    let candidates = Vec::from_iter(candidates);
    let choices = choose_schemes(recipe, &candidates)?;
    if !is_first && choices.iter().all(|choice| choice.scheme.is_none()) {
        let actual = "only ones that are quantized already; dequantize it first".into();
        return Err(Error::setting("quantizing a file", "a tensor of floats", actual));
    }
    contents.spared = (candidates.iter().zip(&choices))
        .filter_map(|(candidate, choice)| {
            let (scheme, reason) = (choice.scheme.clone()?, choice.spared?);
            Some(Spared { name: candidate.name.into(), scheme, reason })
        })
        .collect();
    let mut owners = HashMap::<String, (String, Option<&Scheme>)>::new();
    for (entry, choice) in
        contents.entries.iter_mut().filter(|entry| is_weight(entry)).zip(&choices)
    {
        let scheme = choice.scheme.as_ref();
        let owner = owners.entry(entry.owner().into());
        let (other, other_scheme) = owner.or_insert((entry.name.clone(), scheme));
        if scheme != *other_scheme {
            let [scheme, other_scheme] = [scheme, *other_scheme].map(scheme_or_none::name);
            let tied = Error::Tied { scheme, other: other.clone(), other_scheme };
            return Err(tied.of_tensor(&entry.name));
        }
        if let Some(scheme) = scheme {
            *entry =
                quantized(entry, scheme, device).map_err(|error| error.of_tensor(&entry.name))?;
        }
    }
    contents.recipe = is_first.then(|| recipe.clone());
    Ok(())
}

pub fn dequantize(contents: &mut Contents, dtype: FloatDType) -> Result<()> {
    let dtype = plain::from_burn(dtype.into())?;
    merge_adapters(contents)?;
    for entry in contents.entries.iter_mut().filter(|entry| !entry.name.contains(STATE)) {
        if needs_decoding(entry, dtype).map_err(|error| error.of_tensor(&entry.name))? {
            *entry = entry.decoded(dtype);
        }
        entry.extras.dtype = None;
    }
    (contents.recipe, contents.spared) = (None, Vec::new());
    Ok(())
}

fn is_weight(entry: &Entry) -> bool {
    let is_float = entry.dtype().is_some_and(plain::is_float);
    is_float && entry.shape.len() > 1 && entry.elements() > 0 && !entry.name.contains(STATE)
}

/// Whether a tensor must be decoded to become `dtype`. Integers and booleans never are.
fn needs_decoding(entry: &Entry, dtype: Dtype) -> Result<bool> {
    let Some(stored) = entry.dtype() else {
        return entry.layout().map(|_| true).ok_or_else(|| entry.unreadable());
    };
    plain::floats(stored, &[]).map(|_| stored != dtype && plain::integers(stored, &[]).is_none())
}
