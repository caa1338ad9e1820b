//! The steps that choose each weight's scales and codes.

use std::collections::HashSet;

use burn::module::Module;

use super::{
    inputs,
    job::{Job, Layer},
    transforms::{input_scales, scaled_at_run_time, scaling_needs},
};
use crate::{
    LayerKind, QuantizeTensor, Result, Step,
    algorithms::{
        gptq,
        search::{self, is_asymmetric},
        statistics::{Needs, Statistics},
    },
};

pub(super) fn check_hqq<M: Module>(job: &Job<'_, M>) -> Result<()> {
    let check = |_| search::check_any_is_asymmetric(job.layers.iter().map(Layer::scheme));
    job.recipe.hqq().map_or(Ok(()), check)
}

pub(crate) fn round<M: Module>(job: &mut Job<'_, M>) -> Result<()> {
    let scaled = HashSet::<_>::from_iter(scaled_at_run_time(job)?);
    let scaling = job.recipe.scaling_step().filter(|_| !scaled.is_empty());
    let weighs_inputs = job.recipe.gptq().is_some() || job.recipe.importance().is_some();
    // An embedding has no inputs to gather statistics of.
    let (calibrated, plain): (Vec<_>, Vec<_>) = (0..job.layers.len()).partition(|index| {
        scaled.contains(index) || (weighs_inputs && job.layers[*index].kind != LayerKind::Embedding)
    });
    let mut stage = job.progress.stage("rounding", plain.len());
    for &index in &plain {
        let rounded = round_layer(job, index, None);
        rounded.map_err(|error| error.of_weight(job.layers[index].name()))?;
        stage.advance();
    }
    drop(stage);

    let is_rotated = job.layers.iter().any(|layer| layer.transform.rotation.is_some());
    let for_scaling = scaling.map(scaling_needs).unwrap_or_default();
    let needs = Needs {
        hessian: for_scaling.hessian
            || job.recipe.gptq().is_some()
            || (weighs_inputs && is_rotated),
        drift: job.recipe.gptq().is_some_and(|gptq| gptq.correction > 0.0),
        ..for_scaling
    };
    let stage = job.recipe.gptq().map_or(scaling.map_or("importance", Step::name), |_| "gptq");
    inputs::for_each_layer(job, stage, &calibrated, needs, &mut |job, index, inputs| {
        if let Some(step) = scaling.filter(|_| scaled.contains(&index)) {
            job.layers[index].transform.scales = Some(input_scales(job, step, &[index], inputs)?);
            job.layers[index].steps.push(step.name());
        }
        let inputs = weighs_inputs.then(|| inputs.transformed(&job.layers[index].transform));
        round_layer(job, index, inputs.as_ref())
    })
}

fn round_layer<M: Module>(
    job: &mut Job<'_, M>,
    index: usize,
    inputs: Option<&Statistics>,
) -> Result<()> {
    let layer = &job.layers[index];
    let weight = layer.transform.store(job.weight(layer), 1);
    let (mut scales, mut steps) = (None, Vec::new());
    let start =
        |found: Option<_>| found.map_or_else(|| weight.clone().fit_scales(layer.scheme()), Ok);
    let importance = job.recipe.importance().zip(inputs);
    if let Some(options) = importance.map(|(options, _)| options).or(job.recipe.mse()) {
        steps.extend(job.recipe.mse().and(Some("mse")));
        steps.extend(importance.and(Some("importance")));
        let importance =
            importance.map(|(_, inputs)| inputs.importance_of_values(weight.dims()[0]));
        scales = Some(search::least_error(&weight, start(scales)?, importance, options)?);
    }
    if let Some(options) = job.recipe.hqq().filter(|_| is_asymmetric(layer.scheme())) {
        steps.push("hqq");
        scales = Some(search::half_quadratic(&weight, start(scales)?, options)?);
    }
    let mut targets = weight.clone();
    if let Some((options, inputs)) = job.recipe.gptq().zip(inputs) {
        steps.push("gptq");
        let chosen = start(scales)?;
        (targets, scales) = (gptq::targets(&weight, &chosen, inputs, options)?, Some(chosen));
    }
    let packed = match scales {
        Some(scales) => targets.clone().quantize_with(&scales)?,
        None => weight.quantize_to(layer.scheme())?,
    };
    let learns = job.recipe.learned_rounding().is_some();
    let layer = &mut job.layers[index];
    layer.steps.extend(steps);
    (layer.packed, layer.targets) = (Some(packed), learns.then_some(targets));
    Ok(())
}
