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
    DataSource, Descent, Result,
    algorithms::{descent::Trainee, download, kl_terms, statistics::add_to, total},
    ops::check::is_host,
    pipeline::calibration::{
        data::Calibration,
        job::Job,
        threads::{cores, receive, spawn},
        updates::with_weights,
    },
};

/// The most batches on which learned rounding is judged against its start.
const JUDGED_BATCHES: usize = 8;

pub(crate) fn train<M: Module>(job: &mut Job<'_, M>) -> Result<()> {
    let recipe = job.recipe;
    if let Some(options) = recipe.learned_rounding() {
        // Codes near a boundary flip together, so the last step can be worse than none.
        let start = Vec::from_iter(job.layers.iter().map(|layer| layer.packed.clone()));
        let before = divergence(job)?;
        descend(job, "learned_rounding", options)?;
        if divergence(job)? > before {
            job.layers.iter_mut().zip(start).for_each(|(layer, packed)| layer.packed = packed);
        }
    }
    recipe.distill().map_or(Ok(()), |options| descend(job, "distill", options))
}

/// What the steps minimize, summed over some batches.
fn divergence<M: Module>(job: &Job<'_, M>) -> Result<f64> {
    let (data, float) = (job.data()?, job.model.valid());
    let weights = job.layers.iter().filter_map(|layer| Some((layer, layer.packed.as_ref()?)));
    let weights = weights.map(|(layer, packed)| Ok((layer, layer.decoded(packed)?)));
    let packed = with_weights(float.valid(), weights.collect::<Result<Vec<_>>>()?);
    let of_batch = |batch| {
        let expected = data.run_floats().output(&float, batch)?.without_autodiff();
        let actual = data.run.output(&packed, batch)?.without_autodiff();
        match data.has_logits {
            _ if actual.dims().contains(&0) => Ok(0.0),
            true => total(kl_terms(expected, actual)),
            false => total((actual - expected).square()),
        }
    };
    (0..data.batches).step_by(data.batches.div_ceil(JUDGED_BATCHES)).map(of_batch).sum()
}

fn descend<M: Module>(
    job: &mut Job<'_, M>,
    name: &'static str,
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
    // For a weight of experts, the size of each one's gradients so far.
    let mut sizes = vec![None; trainees.len()];
    let mut stage = job.progress.stage(name, steps);
    for step in 0..steps {
        let weights = (&job.layers, &trainees).into_par_iter().with_min_len(min_layers);
        let weights = weights.map(|(layer, trainee)| layer.decoded(&trainee.packed()?));
        let step_batches = (step * batches..).take(batches).map(|batch| batch % data.batches);
        let sums = toward_floats(job, &weights.collect::<Result<Vec<_>>>()?, step_batches)?;
        reached.iter_mut().zip(&sums).for_each(|(all, sum)| *all |= sum.is_some());
        for ((layer, size), sum) in job.layers.iter().zip(&mut sizes).zip(&sums) {
            if let Some((experts, sum)) = layer.experts.zip(sum.clone()) {
                add_to(size, sum.abs().reshape([experts as i32, -1]).sum_dim(1));
            }
        }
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
        stage.advance();
    }
    for ((layer, trainee), sizes) in job.layers.iter_mut().zip(trainees).zip(sizes) {
        layer.packed = Some(trainee.packed()?);
        layer.steps.push(name);
        if layer.source == DataSource::NoData {
            layer.source = DataSource::Gradients;
        }
        if let Some(sizes) = sizes.map(download).transpose()? {
            layer.note_unreached((0..sizes.len()).filter(|&at| sizes[at] == 0.0).collect());
        }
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
                let run = move |model: &M| run.output(model, batch);
                let [teacher, student] = [(); 2].map(|()| (job.model.valid(), alive.clone()));
                let expected = move || {
                    let (teacher, _alive) = teacher;
                    run_floats.output(&teacher, batch).map(|rows| judged(rows.without_autodiff()))
                };
                let expected = spawn(scope, expected)?;
                let weights = job.layers.iter().zip(weights.iter().cloned());
                let upstream = move |output| Ok(judged(output) - joined(expected)?);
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
