//! What the gradients of a model's weights tell. Every layer has one, however it is called.

mod training;

use burn::{
    module::Module,
    tensor::{Tensor, activation::softmax},
};
use rand::{Rng, SeedableRng, rngs::StdRng};

pub(super) use self::training::train;

use super::{
    job::{Job, Layer, Sensitivity, Visit},
    updates::with_weights,
};
use crate::{
    Error, Result,
    algorithms::{
        dense,
        statistics::{Needs, Statistics, add_to},
        total, upload,
    },
};

/// The most floats of statistics that are held at a time, unless one layer needs more.
const CHUNK: usize = 1 << 27;
/// Few batches are each run several times, to reach this many backward passes.
const LEAST_PASSES: usize = 16;

/// Runs a model with these values for some layers, and gives the gradient of each that it reached.
/// `upstream` makes the output's gradient from the output.
pub(super) fn weight_gradients<'a, M: Module>(
    model: M,
    run: impl FnOnce(&M) -> Result<Tensor<2>>,
    weights: impl Iterator<Item = (&'a Layer, Tensor<2>)>,
    upstream: impl FnOnce(Tensor<2>) -> Result<Tensor<2>>,
) -> Result<Vec<Option<Tensor<2>>>> {
    let leaves = Vec::from_iter(weights.map(|(at, values)| (at, values.autodiff().require_grad())));
    let output = run(&with_weights(model, leaves.iter().cloned()))?;
    if !output.is_tracked() || output.dims().contains(&0) {
        return Ok(vec![None; leaves.len()]);
    }
    let upstream = upstream(output.clone().without_autodiff())?;
    if !total(upstream.clone())?.is_finite() {
        return Err(Error::NonFiniteActivations);
    }
    let mut all = (output * upstream).sum().backward();
    Ok(leaves.iter().map(|(_, leaf)| leaf.grad_remove(&mut all).map(dense)).collect())
}

/// What packing has added to the weight, if it is packed.
fn packing_errors<M: Module>(job: &Job<'_, M>, layer: &Layer) -> Result<Option<Tensor<2>>> {
    let Some(packed) = &layer.packed else { return Ok(None) };
    Ok(Some(layer.decoded(packed)? - job.weight(layer)))
}

/// Gives `add` each layer's gradient for each of some passes. Their covariance is the Fisher
/// information: how fast the output's divergence grows as the weight moves.
fn sample<M: Module>(
    job: &Job<'_, M>,
    layers: &[usize],
    mut add: impl FnMut(usize, Tensor<2>),
) -> Result<()> {
    let (data, mut reached) = (job.data()?, vec![false; layers.len()]);
    let weights = layers.iter().map(|&at| (&job.layers[at], job.weight(&job.layers[at])));
    let weights = Vec::from_iter(weights);
    let passes = LEAST_PASSES.next_multiple_of(data.batches);
    let mut stage = job.progress.stage("gradients", passes);
    for pass in 0..passes {
        let probe = |output| Ok(probe(output, pass, data.has_logits));
        let run = |model: &M| data.run.output(model, pass % data.batches);
        let gradients = weight_gradients(job.model.valid(), run, weights.iter().cloned(), probe)?;
        for (at, gradient) in gradients.into_iter().enumerate() {
            reached[at] |= gradient.map(|gradient| add(at, gradient)).is_some();
        }
        stage.advance();
    }
    check_reached(job, layers.iter().copied().zip(reached))
}

pub(super) fn check_reached<M: Module>(
    job: &Job<'_, M>,
    mut layers: impl Iterator<Item = (usize, bool)>,
) -> Result<()> {
    let missed = layers.find(|(_, is_reached)| !is_reached);
    missed.map_or(Ok(()), |(at, _)| Err(Error::Unreached.of_weight(job.layers[at].name())))
}

fn values(layer: &Layer) -> usize {
    layer.layout.shape().iter().product()
}

/// Splits `layers` into chunks whose statistics fit in [`CHUNK`].
fn chunks<M>(job: &Job<'_, M>, layers: &[usize], floats: fn(&Layer) -> usize) -> Vec<Vec<usize>> {
    let (mut chunks, mut held) = (Vec::<Vec<_>>::new(), CHUNK);
    for &at in layers {
        let size = floats(&job.layers[at]);
        held = held.saturating_add(size);
        match chunks.last_mut().filter(|_| held <= CHUNK) {
            Some(chunk) => chunk.push(at),
            None => _ = (chunks.push(vec![at]), held = size),
        }
    }
    chunks
}

/// A random gradient for the output, whose covariance is the Hessian of the KL divergence, or of
/// the squared error.
pub(crate) fn probe(output: Tensor<2>, seed: usize, has_logits: bool) -> Tensor<2> {
    let (shape, mut rng) = (output.dims(), StdRng::seed_from_u64(seed as u64));
    let words = std::iter::repeat_with(|| rng.next_u32());
    let signs = words.flat_map(|word| (0..32).map(move |bit| (word >> bit & 1) as f32 * 2.0 - 1.0));
    let signs = upload(signs.take(shape[0] * shape[1]).collect(), shape, &output.device());
    if !has_logits {
        // So that an output that is not finite shows.
        return signs + output * 0.0;
    }
    let shares = softmax(output, 1);
    let noise = shares.clone().sqrt() * signs;
    noise.clone() - shares * noise.sum_dim(1)
}

/// A stock `forward` hides a layer's inputs, so their Hessian is estimated from the weight's
/// gradient, each row of which is a random linear combination of them.
pub(crate) fn for_inputs<'a, M: Module>(
    job: &mut Job<'a, M>,
    layers: &[usize],
    needs: Needs,
    visit: Visit<'a, '_, M>,
) -> Result<()> {
    let floats =
        |layer: &Layer| values(layer).max(layer.experts.unwrap_or(1) * layer.inputs().pow(2));
    for chunk in chunks(job, layers, floats) {
        let empty = |layer: &Layer| {
            let device = job.params[layer.name()].device.clone().without_autodiff();
            Statistics::new(layer.inputs(), needs, &device)
        };
        // For each layer, one for each expert, or one for all its rows.
        let mut sums =
            Vec::from_iter(chunk.iter().map(|&at| &job.layers[at]).map(|layer| {
                Vec::from_iter((0..layer.experts.unwrap_or(1)).map(|_| empty(layer)))
            }));
        sample(job, &chunk, |at, gradient| {
            let parts = gradient.chunk(sums[at].len(), 0);
            sums[at].iter_mut().zip(parts).for_each(|(sum, rows)| sum.add(rows, None));
        })?;
        let estimates = chunk.iter().zip(sums).map(|(&at, mut sums)| {
            if job.layers[at].experts.is_none() {
                return Ok(sums.remove(0).estimated());
            }
            let reached = |sum: Statistics| {
                Ok((total(sum.squares.clone().unsqueeze())? != 0.0).then(|| sum.estimated()))
            };
            let experts = sums.into_iter().map(reached).collect::<Result<_>>()?;
            Ok(empty(&job.layers[at]).of_experts(experts))
        });
        let estimates = estimates.collect::<Result<Vec<_>>>()?;
        chunk.into_iter().zip(estimates).try_for_each(|(at, inputs)| visit(job, at, &inputs))?;
    }
    Ok(())
}

/// Gives `visit` each layer's index and its sensitivity.
pub(crate) fn for_sensitivities<M: Module>(
    job: &Job<'_, M>,
    mut visit: impl FnMut(usize, Sensitivity) -> Result<()>,
) -> Result<()> {
    for chunk in chunks(job, &Vec::from_iter(0..job.layers.len()), values) {
        let errors = chunk.iter().map(|&at| packing_errors(job, &job.layers[at]));
        let errors = errors.collect::<Result<Vec<_>>>()?;
        let mut sums = vec![[None::<Tensor<2>>, None]; chunk.len()];
        sample(job, &chunk, |at, gradient| {
            if let Some(errors) = errors[at].clone() {
                add_to(&mut sums[at][1], (errors * gradient.clone()).sum_dim(1).square());
            }
            add_to(&mut sums[at][0], gradient.square());
        })?;
        for (at, [values, rows]) in chunk.into_iter().zip(sums) {
            let of_packed = rows.map(total).transpose()?;
            values.map_or(Ok(()), |of_values| visit(at, Sensitivity { of_values, of_packed }))?;
        }
    }
    Ok(())
}
