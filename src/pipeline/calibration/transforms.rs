//! The steps that change the basis of a layer's inputs, and leave the float function as it is.

use std::collections::{BTreeMap, HashMap, HashSet};

use burn::{module::Module, tensor::Tensor};

use super::{
    folds::{Group, apply_folds, check_rotates, find_groups, inputs_of},
    inputs,
    job::Job,
};
use crate::{
    Error, Result, Step,
    algorithms::{
        scaling::{self, Reader},
        statistics::{Needs, Statistics},
        total,
        transform::Transform,
    },
};

/// How far a folded layer's inputs may be from the expected ones. Rounding to 16-bit floats moves
/// them far less.
const MOST_CHANGE: f64 = 0.03;

pub(super) fn scaling_needs(step: &Step) -> Needs {
    let is_awq = matches!(step, Step::Awq(_));
    Needs { peaks: !is_awq, hessian: is_awq, drift: false }
}

pub(crate) fn scaled_at_run_time<M: Module>(job: &Job<'_, M>) -> Result<Vec<usize>> {
    let layers = |_| Ok(at_run_time(job, &find_groups(&job.params, &job.recipe.folds)?));
    job.recipe.scaling_step().map_or(Ok(Vec::new()), layers)
}

/// The `Linear` layers and the experts that are in none of `groups`, unless the recipe leaves those alone.
fn at_run_time<M: Module>(job: &Job<'_, M>, groups: &[Group]) -> Vec<usize> {
    let folded: HashSet<_> =
        groups.iter().flat_map(|group| &group.readers).map(String::as_str).collect();
    let takes = |&index: &usize| {
        let layer = &job.layers[index];
        layer.linear_id.is_some() && !folded.contains(layer.name()) && !job.recipe.folded_only
    };
    (0..job.layers.len()).filter(takes).collect()
}

pub(crate) fn rotate<M: Module>(job: &mut Job<'_, M>) -> Result<()> {
    let Some(options) = job.recipe.hadamard() else { return Ok(()) };
    let (groups, mut made) =
        (find_groups(&job.params, &options.folds)?, Vec::<(_, Transform)>::new());
    let mut rotation = |job: &Job<'_, M>, name: &str| {
        let param = &job.params[name];
        let Some(size) = options.block_size_for(inputs_of(param)) else {
            return Transform::default();
        };
        let key = (size, param.device.clone());
        if let Some((_, known)) = made.iter().find(|(known, _)| *known == key) {
            return known.clone();
        }
        let transform = Transform::rotating(size, &param.device);
        made.push((key, transform.clone()));
        transform
    };
    for index in at_run_time(job, &groups) {
        job.layers[index].transform = rotation(job, job.layers[index].name());
        let layer = &mut job.layers[index];
        layer.steps.extend(layer.transform.rotation.as_ref().and(Some("hadamard")));
    }
    for group in &groups {
        check_rotates(job, group)?;
    }
    let folds = groups.into_iter().map(|group| (rotation(job, &group.readers[0]), group));
    let folds = folds.map(|(transform, group)| (group, transform)).collect::<Vec<_>>();
    let rotated = folds.iter().filter(|(_, transform)| transform.rotation.is_some());
    let readers = HashSet::<_>::from_iter(rotated.flat_map(|(group, _)| &group.readers));
    for layer in job.layers.iter_mut().filter(|layer| readers.contains(&layer.holders[0].name)) {
        layer.steps.push("hadamard");
    }
    apply_folds(job, folds)
}

/// What `step` divides the inputs by that `layers` share.
pub(crate) fn input_scales<M: Module>(
    job: &Job<'_, M>,
    step: &Step,
    layers: &[usize],
    inputs: &Statistics,
) -> Result<Tensor<1>> {
    let readers = layers.iter().map(|&index| &job.layers[index]).map(|layer| Reader {
        weight: job.weight(layer),
        scheme: layer.scheme(),
        transform: &layer.transform,
    });
    let readers = Vec::from_iter(readers);
    match step {
        Step::SmoothQuant(options) => Ok(scaling::smooth(&readers, inputs, options.strength)),
        Step::Awq(options) => scaling::activation_aware(&readers, inputs, options),
        _ => unreachable!("only these two steps scale inputs"),
    }
}

/// Scales that apply at run time are chosen later, as each layer is rounded.
pub(crate) fn fold_scales<M: Module>(job: &mut Job<'_, M>) -> Result<()> {
    let Some(step) = job.recipe.scaling_step() else { return Ok(()) };
    let indices: HashMap<_, _> =
        job.layers.iter().enumerate().map(|(at, layer)| (layer.name(), at)).collect();
    // Each group and its layers, keyed by the first layer: they all have the same input.
    let mut sets = BTreeMap::new();
    for group in find_groups(&job.params, &job.recipe.folds)? {
        let layers =
            Vec::from_iter(group.readers.iter().filter_map(|name| indices.get(&name[..]).copied()));
        sets.extend(layers.first().copied().map(|first| (first, (layers, group))));
    }
    let (firsts, mut folds) = (Vec::from_iter(sets.keys().copied()), Vec::new());
    let mut expected = HashMap::new();
    let needs = scaling_needs(step);
    inputs::for_each_layer(job, step.name(), &firsts, needs, &mut |job, first, inputs| {
        let Some((layers, group)) = sets.remove(&first) else { return Ok(()) };
        let scales = input_scales(job, step, &layers, inputs)?;
        let source = job.layers[first].source;
        for &reader in &layers {
            job.layers[reader].steps.push(step.name());
            job.layers[reader].source = source;
        }
        expected.insert(first, (scales.clone(), inputs.squares.clone().sqrt()));
        folds.push((group, Transform { scales: Some(scales), rotation: None }));
        Ok(())
    })?;
    apply_folds(job, folds)?;
    // A residual connection can hide a wrong fold from the model's output, but not from its layer.
    inputs::for_each_layer(job, "folds", &firsts, Needs::default(), &mut |_, first, inputs| {
        let Some((scales, before)) = expected.remove(&first) else { return Ok(()) };
        check_scaled(before, inputs.squares.clone().sqrt() * scales)
    })
}

/// Compares the sizes of a layer's inputs before a fold with those after it, scaled back.
fn check_scaled(before: Tensor<1>, after: Tensor<1>) -> Result<()> {
    let size = |values: Tensor<1>| total(values.square().unsqueeze());
    let moved = size(after - before.clone())?;
    let change = (moved / size(before)?).sqrt();
    if change > MOST_CHANGE {
        let actual = format!(
            "ones that are off by {:.0}%; its neighbour's output must be in proportion to that \
             one's weights, which it is not for a gain of `1 + weight`",
            100.0 * change
        );
        return Err(Error::setting("folding", "inputs that are only scaled", actual));
    }
    Ok(())
}
