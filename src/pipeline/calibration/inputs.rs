//! Gathering the statistics of each layer's inputs, in whichever way the layer allows.

use burn::module::Module;

use super::{
    gradients,
    job::{Job, Visit},
    sweep,
};
use crate::{
    DataSource, Result,
    algorithms::statistics::{Needs, Statistics},
};

/// Calls `visit` once for each of `layers`, with the statistics of its inputs before any transform.
/// A layer that `visit` packs then runs packed for the later ones.
pub(super) fn for_each_layer<'a, M: Module>(
    job: &mut Job<'a, M>,
    stage: &'static str,
    layers: &[usize],
    needs: Needs,
    visit: Visit<'a, '_, M>,
) -> Result<()> {
    if layers.is_empty() {
        return Ok(());
    }
    let captured = sweep::order(job, layers)?;
    let hidden = Vec::from_iter(layers.iter().copied().filter(|layer| !captured.contains(layer)));
    let mut stage = job.progress.stage(stage, layers.len());
    let mut visit = |job: &mut Job<'a, M>, layer: usize, inputs: &Statistics| {
        job.layers[layer].source =
            if hidden.contains(&layer) { DataSource::Gradients } else { DataSource::Inputs };
        job.layers[layer].note_unreached(inputs.unreached_experts());
        let visited = inputs.check_finite().and_then(|()| visit(job, layer, inputs));
        stage.advance();
        visited.map_err(|error| error.of_weight(job.layers[layer].name()))
    };
    gradients::for_inputs(job, &hidden, needs, &mut visit)?;
    sweep::for_inputs(job, &captured, needs, &mut visit)
}
