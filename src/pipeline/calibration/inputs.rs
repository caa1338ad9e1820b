//! Gathering the statistics of each layer's inputs, in whichever way the layer allows.

use burn::module::Module;

use super::{
    gradients,
    job::{Job, Visit},
    sweep,
};
use crate::{
    Result,
    algorithms::statistics::{Needs, Statistics},
};

/// Calls `visit` once for each of `layers`, with the statistics of its inputs before any transform.
/// A layer that `visit` packs then runs packed for the later ones.
pub(super) fn for_each_layer<'a, M: Module>(
    job: &mut Job<'a, M>,
    stage: &str,
    layers: &[usize],
    needs: Needs,
    visit: Visit<'a, '_, M>,
) -> Result<()> {
    if layers.is_empty() {
        return Ok(());
    }
    let (mut done, total) = (0, layers.len());
    let mut visit = |job: &mut Job<'a, M>, layer: usize, inputs: &Statistics| {
        let visited = inputs.check_finite().and_then(|()| visit(job, layer, inputs));
        done += 1;
        job.report(stage, done, total);
        visited.map_err(|error| error.of_weight(job.layers[layer].name()))
    };
    let captured = sweep::order(job, layers)?;
    let hidden = Vec::from_iter(layers.iter().copied().filter(|layer| !captured.contains(layer)));
    gradients::for_inputs(job, &hidden, needs, &mut visit)?;
    sweep::for_inputs(job, &captured, needs, &mut visit)
}
