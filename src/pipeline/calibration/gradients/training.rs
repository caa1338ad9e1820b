//! The steps that train scales and codes toward the float model's output.

use std::{
    panic::resume_unwind,
    sync::mpsc::channel,
    thread::{self, ScopedJoinHandle},
};

use burn::{
    module::Module,
    tensor::{Tensor, activation::softmax},
};
use rayon::prelude::*;

use super::{check_reached, weight_gradients};
use crate::{
    Descent, Result,
    algorithms::{descent::Trainee, statistics::add_to},
    ops::check::is_host,
    pipeline::calibration::{
        data::Calibration,
        job::Job,
        threads::{cores, receive, spawn},
    },
};

pub(crate) fn train<M: Module>(job: &mut Job<'_, M>) -> Result<()> {
    let recipe = job.recipe;
    if let Some(options) = recipe.learned_rounding() {
        descend(job, "learned_rounding", options)?;
    }
    recipe.distill().map_or(Ok(()), |options| descend(job, "distill", options))
}

fn descend<M: Module>(
    job: &mut Job<'_, M>,
    stage: &str,
    &Descent { steps, batches, rate }: &Descent,
) -> Result<()> {
    let data = job.data()?;
    // The fewest layers that a thread takes. Flex runs an element-wise operation on one core,
    // and any other device is kept busy by one thread.
    let min_layers =
        if job.params.values().all(|param| is_host(&param.device)) { 1 } else { usize::MAX };
    let trainees = job
        .layers
        .iter_mut()
        .filter_map(|layer| Some(Trainee::new(layer.packed.take()?, layer.targets.take())));
    let mut trainees = trainees.collect::<Result<Vec<_>>>()?;
    let mut reached = vec![false; trainees.len()];
    for step in 0..steps {
        let weights = (&job.layers, &trainees).into_par_iter().with_min_len(min_layers);
        let weights = weights.map(|(layer, trainee)| layer.decoded(&trainee.packed()?));
        let step_batches = (step * batches..).take(batches).map(|batch| batch % data.batches);
        let sums = toward_floats(job, &weights.collect::<Result<Vec<_>>>()?, step_batches)?;
        reached.iter_mut().zip(&sums).for_each(|(all, sum)| *all |= sum.is_some());
        // Over all steps, a target moves by half a level at most.
        let rate = rate * (1.0 - step as f32 / steps as f32);
        let layers = (&job.layers, &mut trainees, sums).into_par_iter();
        layers.with_min_len(min_layers).try_for_each(|(layer, trainee, gradient)| {
            let Some(gradient) = gradient else { return Ok(()) };
            trainee.step(layer.transform.input(gradient, 1), rate, rate / steps as f32)
        })?;
        if step + 1 == steps.min(data.batches.div_ceil(batches)) {
            check_reached(job, reached.iter().copied().enumerate())?;
        }
        job.report(stage, step + 1, steps);
    }
    for (layer, trainee) in job.layers.iter_mut().zip(trainees) {
        layer.packed = Some(trainee.packed()?);
    }
    Ok(())
}

/// The gradients of the output's divergence from the float model's, summed over some batches. They
/// all run at once, as each leaves cores idle between its matmuls.
fn toward_floats<M: Module>(
    job: &Job<'_, M>,
    weights: &[Tensor<2>],
    batches: impl Iterator<Item = usize>,
) -> Result<Vec<Option<Tensor<2>>>> {
    let data @ Calibration { run, has_logits, .. } = job.data()?;
    let run_floats = data.run_floats();
    let judged = |output| if *has_logits { softmax(output, 1) } else { output };
    let mut sums = vec![None; weights.len()];
    for batches in Vec::from_iter(batches).chunks(cores()) {
        thread::scope(|scope| -> Result<()> {
            let (alive, ended) = channel::<()>();
            let start = |&batch| {
                let run = move |model: &M| run(model, batch);
                let [teacher, student] = [(); 2].map(|()| (job.model.valid(), alive.clone()));
                let expected = move || {
                    let (teacher, _alive) = teacher;
                    judged(run_floats(&teacher, batch).without_autodiff())
                };
                let expected = spawn(scope, expected)?;
                let weights = job.layers.iter().zip(weights.iter().cloned());
                let upstream = move |output| judged(output) - joined(expected);
                spawn(scope, move || {
                    let (student, _alive) = student;
                    weight_gradients(student, run, weights, upstream)
                })
            };
            let threads: Result<Vec<_>> = batches.iter().map(start).collect();
            drop(alive);
            receive(&ended);
            for thread in threads? {
                for (sum, gradient) in sums.iter_mut().zip(joined(thread)?) {
                    gradient.into_iter().for_each(|gradient| add_to(sum, gradient));
                }
            }
            Ok(())
        })?;
    }
    Ok(sums)
}

fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| resume_unwind(panic))
}
