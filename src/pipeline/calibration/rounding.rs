//! The steps that choose each weight's scales and codes.

use std::collections::HashSet;

use burn::module::Module;
use cubequant::Scheme;

use super::{
    inputs,
    job::Job,
    transforms::{input_scales, scaled_at_run_time, scaling_needs},
};
use crate::{
    Error, LayerKind, QuantizeTensor, Result, Step,
    algorithms::{
        gptq, search,
        statistics::{Needs, Statistics},
    },
};

fn is_asymmetric(scheme: &Scheme) -> bool {
    scheme.has_offsets() || scheme.has_zero_points()
}

pub(super) fn check_hqq<M: Module>(job: &Job<'_, M>) -> Result<()> {
    if job.recipe.hqq().is_some() && !job.layers.iter().any(|layer| is_asymmetric(layer.scheme())) {
        let expected = "a scheme with offsets or zero points, such as `uint4-g64-offset`";
        return Err(Error::setting("hqq", expected, "none".into()));
    }
    Ok(())
}

pub(crate) fn round<M: Module>(job: &mut Job<'_, M>) -> Result<()> {
    let scaled = HashSet::<_>::from_iter(scaled_at_run_time(job)?);
    let scaling = job.recipe.scaling_step().filter(|_| !scaled.is_empty());
    let weighs_inputs = job.recipe.gptq().is_some() || job.recipe.importance().is_some();
    // An embedding has no inputs to gather statistics of.
    let (calibrated, plain): (Vec<_>, Vec<_>) = (0..job.layers.len()).partition(|index| {
        scaled.contains(index) || (weighs_inputs && job.layers[*index].kind != LayerKind::Embedding)
    });
    for (&index, done) in plain.iter().zip(1..) {
        let rounded = round_layer(job, index, None);
        rounded.map_err(|error| error.of_weight(job.layers[index].name()))?;
        job.report("rounding", done, plain.len());
    }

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
    let mut scales = None;
    let start =
        |found: Option<_>| found.map_or_else(|| weight.clone().fit_scales(layer.scheme()), Ok);
    let importance = job.recipe.importance().zip(inputs);
    if let Some(options) = importance.map(|(options, _)| options).or(job.recipe.mse()) {
        let importance = importance.map(|(_, inputs)| inputs.importance());
        scales = Some(search::least_error(&weight, start(scales)?, importance, options)?);
    }
    if let Some(options) = job.recipe.hqq().filter(|_| is_asymmetric(layer.scheme())) {
        scales = Some(search::half_quadratic(&weight, start(scales)?, options)?);
    }
    let mut targets = weight.clone();
    if let Some((options, inputs)) = job.recipe.gptq().zip(inputs) {
        let chosen = start(scales)?;
        (targets, scales) = (gptq::targets(&weight, &chosen, inputs, options)?, Some(chosen));
    }
    let packed = match scales {
        Some(scales) => targets.clone().quantize_with(&scales)?,
        None => weight.quantize_to(layer.scheme())?,
    };
    let learns = job.recipe.learned_rounding().is_some();
    let layer = &mut job.layers[index];
    (layer.packed, layer.targets) = (Some(packed), learns.then_some(targets));
    Ok(())
}
