//! Which scheme each weight gets, where a default spares those that it would ruin.
//!
//! `docs/quality.md` has the measurements behind the rule.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    hash::Hash,
};

use cubequant::{Granularity, Scheme};

use super::{Recipe, selection::LayerKind};
use crate::{Result, error::listed};

/// A convolution with fewer inputs for each output has too few for its errors to cancel.
const THIN: usize = 256;

/// A weight of a model or of a file.
pub(crate) struct Candidate<'a, K> {
    pub name: &'a str,
    pub kind: LayerKind,
    /// Its outputs, and the inputs of each.
    pub shape: [usize; 2],
    /// How many experts those outputs belong to, if its kind is `Experts`.
    pub experts: usize,
    /// Equal for weights that are tied.
    pub tie: K,
}

#[derive(Clone, Default)]
pub(crate) struct Choice {
    pub scheme: Option<Scheme>,
    /// Why the default scheme was not used, unless a rule chose this one.
    pub spared: Option<&'static str>,
}

/// A choice for each of a model's weights.
pub(crate) fn choose_schemes<K: Eq + Hash>(
    recipe: &Recipe,
    weights: &[Candidate<'_, K>],
) -> Result<Vec<Choice>> {
    let rules =
        Vec::from_iter(weights.iter().map(|weight| recipe.rule_for(weight.name, weight.kind)));
    let ruled_ties: HashMap<_, _> = (weights.iter().zip(&rules))
        .filter_map(|(weight, rule)| Some((&weight.tie, rule.as_ref()?)))
        .collect();
    let mut counts = HashMap::<_, usize>::new();
    weights.iter().for_each(|weight| *counts.entry((weight.kind, weight.shape)).or_default() += 1);
    // A head is told by its shape or by being in no block. A position embedding may share its shape
    // with a layer that every block has.
    let is_table_or_head = |weight: &Candidate<'_, K>| {
        let count = |kind| counts.get(&(kind, weight.shape)).copied().unwrap_or(0);
        let is_in_block = weight.name.split(['.', '_']).any(|part| part.parse::<usize>().is_ok());
        let is_repeated = is_in_block && count(LayerKind::Linear) > count(LayerKind::Embedding);
        weight.kind == LayerKind::Embedding || count(LayerKind::Embedding) > 0 && !is_repeated
    };
    let routers = Routers::new(weights);
    let choose = |(weight, rule): (&Candidate<'_, K>, &Option<_>)| {
        let tied_rule = ruled_ties.get(&weight.tie).copied().filter(|_| recipe.spares());
        if let Some(scheme) = rule.as_ref().or(tied_rule) {
            return Ok(Choice { scheme: Option::clone(scheme), spared: None });
        }
        let scheme = recipe.default_scheme();
        let wider = (scheme.as_ref().filter(|_| recipe.spares())).and_then(|scheme| {
            spare(scheme, weight, is_table_or_head(weight), routers.has(weight))
        });
        Ok(match wider {
            Some((name, reason)) => Choice { scheme: Some(name.parse()?), spared: Some(reason) },
            None => Choice { scheme, spared: None },
        })
    };
    weights.iter().zip(&rules).map(choose).collect()
}

/// What tells the layer that chooses a mixture's experts. A small error there picks other experts.
struct Routers<'a> {
    /// One output for each of a stack's experts, and that stack's inputs.
    shapes: HashSet<[usize; 2]>,
    /// The modules that have a field `experts`.
    mixtures: HashSet<&'a str>,
}

impl<'a> Routers<'a> {
    fn new<K>(weights: &[Candidate<'a, K>]) -> Self {
        let stacks = weights.iter().filter(|weight| weight.kind == LayerKind::Experts);
        let mixtures = weights.iter().filter_map(|weight| weight.name.split_once("experts."));
        Self {
            shapes: stacks.map(|stack| [stack.experts, stack.shape[1]]).collect(),
            mixtures: mixtures.map(|(mixture, _)| mixture).collect(),
        }
    }

    fn has<K>(&self, weight: &Candidate<'_, K>) -> bool {
        let layer = weight.name.strip_suffix(".weight").unwrap_or(weight.name);
        self.shapes.contains(&weight.shape)
            || layer.split('.').any(|part| ["router", "ffn_gate_inp"].contains(&part))
            || layer.strip_suffix("gate").is_some_and(|mixture| self.mixtures.contains(mixture))
    }
}

/// The name of a scheme to take the place of `default`, and the reason.
fn spare<K>(
    default: &Scheme,
    weight: &Candidate<'_, K>,
    is_table_or_head: bool,
    is_router: bool,
) -> Option<(&'static str, &'static str)> {
    let has_fine_steps = default.is_integer() && *default.granularity() != Granularity::Tensor;
    if default.bits() > 8 || (default.bits() == 8 && has_fine_steps) {
        return None;
    }
    // A GGUF file holds only ggml's types.
    let wide = |name| if default.is_ggml() { "q8_0" } else { name };
    match weight.kind {
        LayerKind::Conv if weight.shape[1] < THIN => {
            Some((wide("int8-channel"), "a convolution of under 256 inputs an output"))
        }
        LayerKind::Embedding | LayerKind::Linear if is_table_or_head => {
            Some((wide("int8-g32"), "an embedding or an output head"))
        }
        LayerKind::Linear if is_router => Some((wide("int8-g32"), "a router of experts")),
        _ => None,
    }
}

/// A sentence for each reason. Each weight comes with its scheme and why it was spared.
pub(crate) fn spared_notes<'a>(
    weights: impl Iterator<Item = (&'a str, &'a Scheme, &'a str)>,
) -> Vec<String> {
    let mut names = BTreeMap::<_, Vec<_>>::new();
    for (name, scheme, reason) in weights {
        names.entry((scheme.to_string(), reason)).or_default().push(name.to_owned());
    }
    let sentence = |((scheme, reason), names): (_, Vec<_>)| {
        format!(
            "{reason} needs more bits than the default's{}",
            listed(&format!(", so `{scheme}` went to"), &names)
        )
    };
    names.into_iter().map(sentence).collect()
}
