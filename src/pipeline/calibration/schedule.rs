//! The order in which layers go through the steps: all at once, or block by block.

use std::mem::take;

use burn::module::Module;

use super::{
    blocks::Blocks,
    gradients,
    job::{Job, Layer},
    rounding, transforms,
    updates::with_weights,
};
use crate::{Error, LayerKind, Layers, Result, Step, layer::FloatParam};

/// Takes all the job's layers through the steps that follow the rotation.
pub(super) fn all_at_once<M: Module>(mut job: Job<'_, M>) -> Result<Job<'_, M>> {
    if !job.layers.is_empty() {
        transforms::fold_scales(&mut job)?;
        rounding::round(&mut job)?;
        gradients::train(&mut job)?;
    }
    Ok(job)
}

/// The same for each block's layers in turn, on the outputs of the packed blocks before it.
pub(super) fn by_blocks<'a, M: Module>(
    mut job: Job<'a, M>,
    blocks: &Blocks<'_, M>,
) -> Result<Job<'a, M>> {
    check_blocks(&job, &blocks.layers)?;
    let (recipe, calibration, progress) = (job.recipe, job.calibration, job.progress);
    let (whole, mut stage) = (job.data()?, progress.stage("blocks", blocks.layers.len()));
    let needs_floats = recipe.steps.iter().any(Step::needs_float_model);
    let mut packed = blocks.inputs.clone();
    let mut floats = if needs_floats { packed.clone() } else { Vec::new() };
    let (mut waiting, mut done) = (take(&mut job.layers), Vec::new());
    for (block, selection) in blocks.layers.iter().enumerate() {
        let data = whole.of_block(blocks, block, &packed, &floats);
        let layers = waiting.extract_if(.., |layer| holds(selection, layer)).collect();
        let Job { model, params, layers, .. } =
            all_at_once(Job { layers, calibration: Some(&data), progress: &data.progress, ..job })?;
        drop(data);
        done.extend(layers);
        job = Job { model, params, layers: Vec::new(), recipe, calibration, progress };
        if block + 1 < blocks.layers.len() {
            let layers = done.iter().filter(|layer| holds(selection, layer));
            let weights = layers.filter_map(|layer| Some((layer, layer.packed.as_ref()?)));
            let weights = weights.map(|(layer, weight)| Ok((layer, layer.decoded(weight)?)));
            let model = job.model.valid();
            blocks.advance(&model, block, &mut floats, &whole.run.padding)?;
            let model = with_weights(model, weights.collect::<Result<Vec<_>>>()?);
            blocks.advance(&model, block, &mut packed, &whole.run.padding)?;
        }
        stage.advance();
    }
    drop(stage);
    let steps = recipe.steps.iter().filter(|step| !step.needs_data());
    let without_data = recipe.with_steps(steps.cloned().collect());
    let rest = Job { layers: waiting, recipe: &without_data, calibration: None, ..job };
    let Job { model, params, layers, .. } = all_at_once(rest)?;
    done.extend(layers);
    Ok(Job { model, params, layers: done, recipe, calibration, progress })
}

fn holds(block: &Layers, layer: &Layer) -> bool {
    layer.holders.iter().any(|holder| block.matches(&holder.name, layer.kind))
}

/// Only an embedding, which has no inputs to gather statistics of, may be in no block.
fn check_blocks<M: Module>(job: &Job<'_, M>, blocks: &[Layers]) -> Result<()> {
    let kind = |param: &FloatParam| param.role.map_or(LayerKind::Linear, |role| role.kind);
    let mut names = Vec::from_iter(job.params.values().map(|param| (&param.name[..], kind(param))));
    names.sort_by_key(|&(name, _)| name);
    blocks.iter().try_for_each(|block| block.check_matches(names.iter().copied()))?;
    let is_missed = |layer: &&Layer| {
        layer.kind != LayerKind::Embedding && !blocks.iter().any(|block| holds(block, layer))
    };
    let missed = job.layers.iter().find(is_missed);
    missed.map_or(Ok(()), |layer| Err(Error::Unreached.of_weight(layer.name())))
}
