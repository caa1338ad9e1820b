//! What is learned from the gradients of a model's weights, which any layer has however it is called.

use std::{
    panic::resume_unwind,
    sync::mpsc::channel,
    thread::{self, ScopedJoinHandle},
};

use burn::{
    module::Module,
    tensor::{Tensor, activation::softmax},
};
use rand::{Rng, SeedableRng, rngs::StdRng};
use rayon::prelude::*;

use super::{
    data::Calibration,
    job::{Job, Layer, Sensitivity, Visit},
    threads::{cores, receive, spawn},
    updates::with_weights,
};
use crate::{
    Descent, Error, Result, Step,
    algorithms::{
        dense,
        descent::Trainee,
        statistics::{Needs, Statistics, add_to},
        total, upload,
    },
    layer::matrix_shape,
    ops::check::is_host,
};

/// The most floats of sums that exist at a time, unless one layer has more.
const CHUNK: usize = 1 << 27;
/// Few batches are each run several times, to reach this many backward passes.
const LEAST_PASSES: usize = 16;

/// Runs a model with these values for some layers, and gives the gradient of each that it reached.
/// `upstream` makes the output's gradient from the output.
fn gradients<'a, M: Module>(
    (model, run): (M, impl FnOnce(&M) -> Tensor<2>),
    weights: impl Iterator<Item = (&'a Layer, Tensor<2>)>,
    upstream: impl FnOnce(Tensor<2>) -> Tensor<2>,
) -> Result<Vec<Option<Tensor<2>>>> {
    let leaves = Vec::from_iter(weights.map(|(at, own)| (at, own.autodiff().require_grad())));
    let output = run(&with_weights(model, leaves.iter().cloned()));
    if !output.is_tracked() || output.dims().contains(&0) {
        return Ok(vec![None; leaves.len()]);
    }
    let upstream = upstream(output.clone().without_autodiff());
    if !total(upstream.clone())?.is_finite() {
        return Err(Error::NonFiniteActivations);
    }
    let mut all = (output * upstream).sum().backward();
    Ok(leaves.iter().map(|(_, leaf)| leaf.grad_remove(&mut all).map(dense)).collect())
}

fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}

impl<M: Module> Job<'_, M> {
    /// What packing has added to the weight, if it is packed.
    fn errors(&self, layer: &Layer) -> Result<Option<Tensor<2>>> {
        let Some(packed) = &layer.packed else { return Ok(None) };
        Ok(Some(layer.decoded(packed)? - self.weight(layer)))
    }

    /// Gives `add` each layer's gradient for each of some passes. Their covariance is the Fisher
    /// information: how fast the output's divergence grows as the weight moves.
    fn sample(&self, layers: &[usize], mut add: impl FnMut(usize, Tensor<2>)) -> Result<()> {
        let (data, mut reached) = (self.data()?, vec![false; layers.len()]);
        let weights = layers.iter().map(|&at| (&self.layers[at], self.weight(&self.layers[at])));
        let weights = Vec::from_iter(weights);
        let passes = LEAST_PASSES.next_multiple_of(data.batches);
        for pass in 0..passes {
            let probe = |output| probe(output, pass, data.has_logits);
            let run = |model: &M| (data.run)(model, pass % data.batches);
            let gradients = gradients((self.model.valid(), run), weights.iter().cloned(), probe)?;
            for (at, gradient) in gradients.into_iter().enumerate() {
                reached[at] |= gradient.map(|own| add(at, own)).is_some();
            }
            self.report("gradients", pass + 1, passes);
        }
        self.check_reached(layers.iter().copied().zip(reached))
    }

    fn check_reached(&self, mut layers: impl Iterator<Item = (usize, bool)>) -> Result<()> {
        let missed = layers.find(|(_, is_reached)| !is_reached);
        missed.map_or(Ok(()), |(at, _)| Err(Error::Unreached.of_weight(self.layers[at].name())))
    }

    /// Runs of `layers` whose sums fit in [`CHUNK`].
    fn chunks(&self, layers: &[usize], floats: fn([usize; 2]) -> usize) -> Vec<Vec<usize>> {
        let (mut chunks, mut held) = (Vec::<Vec<_>>::new(), CHUNK);
        for &at in layers {
            let own = floats(matrix_shape(self.layers[at].layout.shape(), false));
            held = held.saturating_add(own);
            match chunks.last_mut().filter(|_| held <= CHUNK) {
                Some(chunk) => chunk.push(at),
                None => _ = (chunks.push(vec![at]), held = own),
            }
        }
        chunks
    }

    pub(crate) fn train(&mut self) -> Result<()> {
        for rounds in [true, false] {
            for step in self.recipe.steps() {
                if let (Step::LearnedRounding(own), true) | (Step::Distill(own), false) =
                    (step, rounds)
                {
                    self.descend(step.name(), own)?;
                }
            }
        }
        Ok(())
    }

    fn descend(&mut self, stage: &str, &Descent { steps, batches, rate }: &Descent) -> Result<()> {
        let data = self.data()?;
        // The fewest layers that a thread takes. Flex runs an element-wise operation on one core,
        // and any other device is kept busy by one thread.
        let grain =
            if self.found.values().all(|own| is_host(&own.device)) { 1 } else { usize::MAX };
        let trainees = self
            .layers
            .iter_mut()
            .filter_map(|own| Some(Trainee::new(own.packed.take()?, own.targets.take())));
        let mut trainees = trainees.collect::<Result<Vec<_>>>()?;
        let mut reached = vec![false; trainees.len()];
        for step in 0..steps {
            let weights = (&self.layers, &trainees).into_par_iter().with_min_len(grain);
            let weights = weights.map(|(layer, own)| layer.decoded(&own.packed()?));
            let own = (step * batches..).take(batches).map(|batch| batch % data.batches);
            let sums = self.toward_floats(&weights.collect::<Result<Vec<_>>>()?, own)?;
            reached.iter_mut().zip(&sums).for_each(|(all, own)| *all |= own.is_some());
            // In all, a target moves by half a level at most.
            let rate = rate * (1.0 - step as f32 / steps as f32);
            let layers = (&self.layers, &mut trainees, sums).into_par_iter();
            layers.with_min_len(grain).try_for_each(|(layer, trainee, gradient)| {
                let Some(gradient) = gradient else { return Ok(()) };
                trainee.step(layer.transform.input(gradient, 1), rate, rate / steps as f32)
            })?;
            if step + 1 == steps.min(data.batches.div_ceil(batches)) {
                self.check_reached(reached.iter().copied().enumerate())?;
            }
            self.report(stage, step + 1, steps);
        }
        for (layer, trainee) in self.layers.iter_mut().zip(trainees) {
            layer.packed = Some(trainee.packed()?);
        }
        Ok(())
    }

    /// The gradients of the output's divergence from the float model's, summed over some batches.
    /// All those runs are at once, as each leaves cores idle between its matmuls.
    fn toward_floats(
        &self,
        weights: &[Tensor<2>],
        batches: impl Iterator<Item = usize>,
    ) -> Result<Vec<Option<Tensor<2>>>> {
        let data @ Calibration { run, has_logits, .. } = self.data()?;
        let run_floats = data.run_floats();
        let judged = |output| if *has_logits { softmax(output, 1) } else { output };
        let mut sums = vec![None; weights.len()];
        for batches in Vec::from_iter(batches).chunks(cores()) {
            thread::scope(|scope| -> Result<()> {
                let (alive, ended) = channel::<()>();
                let start = |&batch| {
                    let run = move |model: &M| run(model, batch);
                    let [teacher, student] = [(); 2].map(|()| (self.model.valid(), alive.clone()));
                    let expected = move || {
                        let (teacher, _alive) = teacher;
                        judged(run_floats(&teacher, batch).without_autodiff())
                    };
                    let expected = spawn(scope, expected)?;
                    let weights = self.layers.iter().zip(weights.iter().cloned());
                    let upstream = move |output| judged(output) - joined(expected);
                    spawn(scope, move || {
                        let (student, _alive) = student;
                        gradients((student, run), weights, upstream)
                    })
                };
                let threads: Result<Vec<_>> = batches.iter().map(start).collect();
                drop(alive);
                receive(&ended);
                for thread in threads? {
                    for (sum, own) in sums.iter_mut().zip(joined(thread)?) {
                        own.into_iter().for_each(|own| add_to(sum, own));
                    }
                }
                Ok(())
            })?;
        }
        Ok(sums)
    }
}

/// A random gradient for the output, whose covariance is the curvature of its divergence.
fn probe(output: Tensor<2>, seed: usize, has_logits: bool) -> Tensor<2> {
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

/// For layers whose inputs cannot be seen. Each row of a weight's gradient is a random mix of them.
pub(crate) fn for_inputs<'a, M: Module>(
    job: &mut Job<'a, M>,
    layers: &[usize],
    needs: Needs,
    visit: Visit<'a, '_, M>,
) -> Result<()> {
    for chunk in job.chunks(layers, |[rows, cols]| cols * rows.max(cols)) {
        let mut sums = Vec::from_iter(chunk.iter().map(|_| (None, 0)));
        job.sample(&chunk, |at, rows| {
            let [count, cols] = rows.dims();
            let inputs =
                sums[at].0.get_or_insert_with(|| Statistics::new(cols, needs, &rows.device()));
            inputs.add(rows, None);
            sums[at].1 += count;
        })?;
        for (layer, (inputs, rows)) in chunk.into_iter().zip(sums) {
            inputs.map_or(Ok(()), |own| visit(job, layer, &own.estimated(rows)))?;
        }
    }
    Ok(())
}

/// Gives `visit` each layer's index and its sensitivity.
pub(crate) fn for_sensitivities<M: Module>(
    job: &Job<'_, M>,
    mut visit: impl FnMut(usize, Sensitivity) -> Result<()>,
) -> Result<()> {
    for chunk in job.chunks(&Vec::from_iter(0..job.layers.len()), |[rows, cols]| rows * cols) {
        let errors = chunk.iter().map(|&at| job.errors(&job.layers[at]));
        let errors = errors.collect::<Result<Vec<_>>>()?;
        let mut sums = vec![[None::<Tensor<2>>, None]; chunk.len()];
        job.sample(&chunk, |at, own| {
            if let Some(errors) = errors[at].clone() {
                add_to(&mut sums[at][1], (errors * own.clone()).sum_dim(1).square());
            }
            add_to(&mut sums[at][0], own.square());
        })?;
        for (at, [values, rows]) in chunk.into_iter().zip(sums) {
            let of_packed = rows.map(total).transpose()?;
            values.map_or(Ok(()), |of_values| visit(at, Sensitivity { of_values, of_packed }))?;
        }
    }
    Ok(())
}
