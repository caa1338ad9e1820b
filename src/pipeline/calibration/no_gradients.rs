//! What a build without the `autodiff` feature has in the place of `gradients.rs`.

use burn::module::Module;

use super::job::{Job, Sensitivity, Visit};
use crate::{Error, Result, Step, algorithms::statistics::Needs};

fn lacking(what: &'static str) -> Error {
    Error::setting(what, "the `autodiff` feature", "a build without it".into())
}

pub(crate) fn for_inputs<'a, M: Module>(
    job: &mut Job<'a, M>,
    layers: &[usize],
    _: Needs,
    _: Visit<'a, '_, M>,
) -> Result<()> {
    let error = lacking("a layer that is not called once by `Linear::qforward`");
    layers.first().map_or(Ok(()), |&own| Err(error.of_weight(job.layers[own].name())))
}

pub(crate) fn for_sensitivities<M: Module>(
    _: &Job<'_, M>,
    _: impl FnMut(usize, Sensitivity) -> Result<()>,
) -> Result<()> {
    Err(lacking("measuring sensitivity"))
}

impl<M: Module> Job<'_, M> {
    pub(crate) fn train(&mut self) -> Result<()> {
        let trains = |step: &&Step| matches!(step, Step::LearnedRounding(_) | Step::Distill(_));
        self.recipe.steps().iter().find(trains).map_or(Ok(()), |step| Err(lacking(step.name())))
    }
}
