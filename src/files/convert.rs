//! Quantizing and decoding a checkpoint's tensors, as they are read.

use std::collections::HashMap;

use ::safetensors::Dtype;
use burn::tensor::{Device, FloatDType};
use cubequant::{Granularity, Layout, Scheme};

use super::{
    Checkpoint,
    entry::{Data, Entry},
    manifest::STATE,
    plain,
};
use crate::{
    Error, LayerKind, Recipe, Result,
    recipe::{Candidate, choose_schemes, scheme_or_none},
};

/// Shorter rows would each pay for a scale and a whole word.
const LEAST_ROW: usize = 32;

impl Checkpoint {
    /// Gives every float tensor of two or more axes the scheme that the recipe has for its name.
    /// The first axis is the outputs, and the last the inputs. A last axis of under 32 is taken for
    /// a convolution's, whose inputs are all axes but the first. Other tensors stay as they are.
    ///
    /// For a rule's [`LayerKind`], a matrix is an embedding if its name says so, as
    /// `embed_tokens`, `token_embd` and `wte` do, and else linear. More axes make a convolution.
    ///
    /// # Errors
    ///
    /// [`Error::UnmatchedRule`], [`Error::Setting`] for a recipe with activations or training, or
    /// for a quantized checkpoint in which nothing would change, and
    /// [`Error::Tensor`] for a scheme that does not suit a tensor or its ties. A value that is not
    /// finite is found only when its tensor is read or saved.
    pub fn quantize(mut self, recipe: &Recipe, device: &Device) -> Result<Self> {
        recipe.check_weights_alone()?;
        let weights = || self.entries.iter().filter(|entry| entry.shape.len() > 1);
        for (layers, _) in recipe.selections() {
            layers.check_matches(weights().map(|entry| (&entry.name[..], kind(entry))))?;
        }
        let is_first = self.entries.iter().all(|entry| entry.layout().is_none());
        let candidates = self.entries.iter().filter(|entry| is_weight(entry)).map(|entry| {
            let shape = packed_shape(entry);
            let inputs = shape[shape.len() - 1];
            let shape = [entry.elements() / inputs, inputs];
            Candidate { name: &entry.name, kind: kind(entry), shape, tie: entry.owner() }
        });
        let candidates = Vec::from_iter(candidates);
        let choices = choose_schemes(recipe, &candidates)?;
        if !is_first && choices.iter().all(|choice| choice.scheme.is_none()) {
            let actual = "only ones that are quantized already; dequantize it first".into();
            return Err(Error::setting("quantizing a file", "a tensor of floats", actual));
        }
        self.spared = (candidates.iter().zip(&choices))
            .filter_map(|(own, choice)| {
                Some((own.name.into(), choice.scheme.clone()?, choice.spared?))
            })
            .collect();
        let mut owners = HashMap::<String, (String, Option<&Scheme>)>::new();
        for (entry, choice) in self.entries.iter_mut().filter(|own| is_weight(own)).zip(&choices) {
            let scheme = choice.scheme.as_ref();
            let owner = owners.entry(entry.owner().into());
            let (other, other_scheme) = owner.or_insert((entry.name.clone(), scheme));
            if scheme != *other_scheme {
                let [scheme, other_scheme] = [scheme, *other_scheme].map(scheme_or_none::name);
                let tied = Error::Tied { scheme, other: other.clone(), other_scheme };
                return Err(tied.of_tensor(&entry.name));
            }
            if let Some(scheme) = scheme {
                *entry = quantized(entry, scheme, device).map_err(|e| e.of_tensor(&entry.name))?;
            }
        }
        self.recipe = is_first.then(|| recipe.clone());
        Ok(self)
    }

    /// Gives every weight in `dtype`, with its adapter added to it. Integers, booleans and the state
    /// of activation quantizers stay as they are.
    ///
    /// # Errors
    ///
    /// [`Error::Tensor`] for a type that is not implemented. A value past the range of `dtype` is
    /// found only when its tensor is read or saved.
    pub fn dequantize(mut self, dtype: FloatDType) -> Result<Self> {
        let dtype = plain::from_burn(dtype.into())?;
        self.merge_adapters()?;
        for entry in self.entries.iter_mut().filter(|entry| !entry.name.contains(STATE)) {
            if changes(entry, dtype).map_err(|error| error.of_tensor(&entry.name))? {
                *entry = entry.derived(|source| Data::Decoded { source, dtype });
            }
            entry.extras.dtype = None;
        }
        (self.recipe, self.spared) = (None, Vec::new());
        Ok(self)
    }
}

fn is_weight(entry: &Entry) -> bool {
    let is_float = entry.dtype().is_some_and(plain::is_float);
    is_float && entry.shape.len() > 1 && entry.elements() > 0 && !entry.name.contains(STATE)
}

pub(super) fn kind(entry: &Entry) -> LayerKind {
    let name = entry.name.to_lowercase();
    let layer = name.strip_suffix(".weight").unwrap_or(&name).rsplit('.').next().unwrap_or("");
    match entry.shape.len() {
        3.. => LayerKind::Conv,
        _ if layer.contains("emb") || ["wte", "wpe", "shared"].contains(&layer) => {
            LayerKind::Embedding
        }
        _ => LayerKind::Linear,
    }
}

/// A convolution is a matrix, as in a model. A stack of matrices, such as experts, keeps its rows.
fn packed_shape(entry: &Entry) -> Vec<usize> {
    match entry.shape[..] {
        [rows, _, .., last] if last < LEAST_ROW => vec![rows, entry.elements() / rows],
        _ => entry.shape.clone(),
    }
}

pub(super) fn quantized(entry: &Entry, scheme: &Scheme, device: &Device) -> Result<Entry> {
    let shape = packed_shape(entry);
    let layout = match (scheme.granularity(), &shape[..]) {
        // Each row of a stack of matrices is an output channel.
        (Granularity::Axis(0), &[_, _, .., inputs]) => {
            Layout::new(&scheme.with_granularity(Granularity::Block(vec![inputs]))?, &shape)?
        }
        _ => Layout::new(scheme, &shape)?,
    };
    let device = device.clone().without_autodiff();
    Ok(entry.derived(|source| Data::Quantized { source, layout, device }))
}

/// Whether a tensor is to be decoded, to be of `dtype`.
fn changes(entry: &Entry, dtype: Dtype) -> Result<bool> {
    let Some(own) = entry.dtype() else {
        return entry.layout().map(|_| true).ok_or_else(|| entry.unreadable());
    };
    plain::floats(own, &[]).map(|_| own != dtype && plain::integers(own, &[]).is_none())
}
