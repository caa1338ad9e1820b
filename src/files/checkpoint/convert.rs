//! Quantizing and decoding a checkpoint's tensors, as they are read.

use std::collections::{HashMap, HashSet};

use burn::tensor::{Device, FloatDType};
use cubequant::{Layout, Scheme};
use safetensors::Dtype;

use super::{merge::merge_adapters, roles::declare};
use crate::{
    Error, LayerKind, Recipe, Result,
    algorithms::search::check_any_is_asymmetric,
    files::{
        plain,
        tensors::{Contents, Entry, Rounder, STATE, Spared, packed_shape, quantized, rotated},
    },
    recipe::{Candidate, choose_schemes, scheme_or_none},
};

pub fn quantize(contents: &mut Contents, recipe: &Recipe, device: &Device) -> Result<()> {
    recipe.check_for_file()?;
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
    if recipe.hqq().is_some() {
        check_any_is_asymmetric(choices.iter().filter_map(|choice| choice.scheme.as_ref()))?;
    }
    let rounder = Rounder::new(recipe, device);
    let tied = contents.entries.iter().filter_map(|entry| entry.tied_to.clone());
    let tied: HashSet<_> = tied.collect();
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
            let rotation = rotation(entry, scheme, recipe);
            let pending = match rotation.filter(|_| !tied.contains(entry.owner())) {
                Some(size) => rotated(entry, size, scheme, &rounder),
                None => quantized(entry, scheme, &rounder),
            };
            *entry = pending.map_err(|error| error.of_tensor(&entry.name))?;
        }
    }
    contents.recipe = is_first.then(|| recipe.clone());
    Ok(())
}

/// The block size by which a linear layer's inputs are to be rotated.
fn rotation(entry: &Entry, scheme: &Scheme, recipe: &Recipe) -> Option<usize> {
    let (&[_, inputs], LayerKind::Linear) = (&entry.shape[..], entry.layer_kind()) else {
        return None;
    };
    let has_scales = Layout::new(scheme, &entry.shape).is_ok_and(|it| it.param_floats().is_ok());
    recipe.hadamard().filter(|_| has_scales && !recipe.folded_only)?.block_size_for(inputs)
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
