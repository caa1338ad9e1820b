//! Carrying out a recipe's steps on a model.

mod blocks;
mod budget;
mod calibration;
mod changes;
mod costs;
#[cfg_attr(not(feature = "autodiff"), path = "no_gradients.rs")]
mod gradients;
mod job;
mod lanes;
mod neighbours;
mod options;
mod rounding;
mod spelling;
mod sweep;
mod threads;
mod transforms;

use burn::module::Module;

use self::job::Job;
pub(super) use self::spelling::read_steps;
pub use self::{
    blocks::BlockCall,
    budget::Budget,
    calibration::{Calibration, StepProgress},
    options::{Descent, Fold, Gptq, Hadamard, SmoothQuant, Step},
};
use super::{PackedWeight, Recipe, States, pack::relative_error, plan::Plan};
use crate::{Error, Result};

/// Gives `states` their packed weights. The model that comes back has the folds in it.
pub(super) fn run<M: Module>(
    model: M,
    recipe: &Recipe,
    calibration: Option<&Calibration<'_, M>>,
    (states, plan): (&mut States, &mut Plan),
) -> Result<M> {
    if !recipe.folds().is_empty() && transforms::scaling_step(recipe).is_none() {
        return Err(Error::setting(
            "a recipe with folds",
            "`awq` or `smooth_quant`",
            "neither".into(),
        ));
    }
    if recipe.steps().is_empty() {
        return Ok(model);
    }
    if let Some(step) =
        recipe.steps().iter().find(|step| step.needs_data() && calibration.is_none())
    {
        let actual = "none; call `quantize_calibrated`".into();
        return Err(Error::setting(step.name(), "calibration batches", actual));
    }
    let mut job = Job::new(model, recipe, plan, calibration)?;
    job.check_origins()?;
    job.rotate()?;
    let blocks = calibration.and_then(|own| own.blocks.as_ref());
    let job = match blocks.filter(|_| recipe.steps().iter().any(Step::needs_data)) {
        Some(blocks) => job.finish_by_blocks(blocks)?,
        None => job.finish()?,
    };
    for layer in &job.layers {
        let Some(packed) = layer.packed.clone() else { continue };
        let weight = PackedWeight::new(packed).transformed(layer.transform.clone());
        let error = relative_error(job.weight(layer), &weight)?;
        plan.report.weights[layer.row].finish(error, layer.transform.bytes());
        for (name, _) in &layer.holders {
            let Some(state) = states.0.get_mut(name) else { continue };
            (state.parts.faked, state.parts.packed) = (None, Some(weight.clone()));
        }
    }
    Ok(job.model)
}
