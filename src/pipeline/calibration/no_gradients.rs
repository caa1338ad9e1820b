//! What a build without the `autodiff` feature has in the place of `gradients`.

use burn::module::Module;

use super::job::{Job, Sensitivity, Visit};
use crate::{Error, Result, algorithms::statistics::Needs};

fn lacking(what: &'static str) -> Error {
    Error::setting(what, "the `autodiff` feature", "a build without it".into())
}

pub(super) fn for_inputs<'a, M: Module>(
    job: &mut Job<'a, M>,
    layers: &[usize],
    _: Needs,
    _: Visit<'a, '_, M>,
) -> Result<()> {
    let error = lacking(
        "a layer that is not called once by `qforward` or `qmatmul`, in the shape of any mask",
    );
    layers.first().map_or(Ok(()), |&index| Err(error.of_weight(job.layers[index].name())))
}

pub(crate) fn for_sensitivities<M: Module>(
    _: &Job<'_, M>,
    _: impl FnMut(usize, Sensitivity) -> Result<()>,
) -> Result<()> {
    Err(lacking("measuring sensitivity"))
}

pub(crate) fn train<M: Module>(job: &mut Job<'_, M>) -> Result<()> {
    let steps = [
        job.recipe.learned_rounding().and(Some("learned_rounding")),
        job.recipe.distill().and(Some("distill")),
    ];
    steps.into_iter().flatten().next().map_or(Ok(()), |step| Err(lacking(step)))
}
