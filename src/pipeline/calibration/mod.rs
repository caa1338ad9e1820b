//! Carrying out a recipe's steps on a model.

mod blocks;
mod data;
pub(super) mod folds;
#[cfg(feature = "autodiff")]
pub(crate) mod gradients;
mod inputs;
pub(super) mod job;
mod lanes;
#[cfg(not(feature = "autodiff"))]
pub(super) mod no_gradients;
mod progress;
pub(super) mod rounding;
mod run;
mod schedule;
mod sweep;
pub(crate) mod threads;
pub(super) mod transforms;
pub(super) mod updates;

use burn::module::Module;

use self::job::Job;
#[cfg(not(feature = "autodiff"))]
pub(super) use self::no_gradients as gradients;
pub use self::{blocks::BlockCall, data::Calibration, progress::StepProgress};
use super::plan::Plan;
use crate::{
    Error, Recipe, Result, Step,
    layer::{LayerStates, PackedWeight},
};

/// Gives `states` their packed weights. The model that comes back has the folds in it.
pub(crate) fn run<M: Module>(
    model: M,
    recipe: &Recipe,
    calibration: Option<&Calibration<'_, M>>,
    states: &mut LayerStates,
    plan: &mut Plan,
) -> Result<M> {
    if !recipe.folds.is_empty() && recipe.scaling_step().is_none() {
        let actual = "neither".into();
        return Err(Error::setting("a recipe with folds", "`awq` or `smooth_quant`", actual));
    }
    if recipe.steps.is_empty() {
        return Ok(model);
    }
    if let Some(step) = recipe.steps.iter().find(|step| step.needs_data() && calibration.is_none())
    {
        let actual = "none; call `quantize_calibrated`".into();
        return Err(Error::setting(step.name(), "calibration batches", actual));
    }
    let mut job = Job::new(model, recipe, plan, calibration)?;
    rounding::check_hqq(&job)?;
    transforms::rotate(&mut job)?;
    let blocks = calibration.and_then(|data| data.blocks.as_ref());
    let job = match blocks.filter(|_| recipe.steps.iter().any(Step::needs_data)) {
        Some(blocks) => schedule::by_blocks(job, blocks)?,
        None => schedule::all_at_once(job)?,
    };
    for layer in &job.layers {
        let Some(packed) = layer.packed.clone() else { continue };
        let weight = PackedWeight::new(packed).transformed(layer.transform.clone());
        let error = weight.relative_error(job.weight(layer))?;
        plan.report.weights[layer.row].finish(error, layer.transform.bytes());
        plan.report.weights[layer.row].calibrated = layer.calibrated(recipe);
        for holder in &layer.holders {
            let Some(state) = states.0.get_mut(&holder.name) else { continue };
            (state.parts.faked, state.parts.packed) = (None, Some(weight.clone()));
        }
    }
    Ok(job.model)
}
