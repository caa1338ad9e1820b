//! Taking all windows through one block, a few at a time, and summing its layers' Hessians.

use std::{panic::resume_unwind, sync::mpsc::channel, thread};

use burn::tensor::{Device, Tensor};
use rayon::prelude::*;

use super::{
    layer::{Layer, empty_hessian, group_size},
    probe::{Probed, Rows, Watched},
    states::States,
};
use crate::{
    Result,
    algorithms::{select_rows, statistics::Statistics},
    ops::check::is_host,
    pipeline::calibration::threads::{cores, receive, spawn},
};

/// The windows whose activations are held at a time. It is fixed, so that the sums do not depend on
/// the number of cores.
pub(super) const BATCH: usize = 8;

/// Gives what `probe` passes on for each window, and the watched layers with their Hessians.
pub(super) fn sweep(
    windows: &[usize],
    watched: &[Watched],
    device: &Device,
    probe: impl Fn(usize) -> Result<Probed> + Sync,
    mut on_batch: impl FnMut(usize),
) -> Result<(States, Vec<Layer>)> {
    let (mut states, mut sums) = (States::default(), Vec::from_iter(watched.iter().map(Sums::new)));
    for batch in windows.chunks(BATCH) {
        let mut by_layer = Vec::from_iter(watched.iter().map(|_| Vec::new()));
        for (&window, (state, calls)) in batch.iter().zip(side_by_side(batch, device, &probe)?) {
            states.insert(window, state)?;
            calls.into_iter().for_each(|(layer, rows)| by_layer[layer].push(rows));
        }
        let layers = sums.par_iter_mut().zip(by_layer).with_min_len(layers_a_thread(device));
        layers.for_each(|(sums, rows)| sums.add(&rows));
        on_batch(batch.len());
    }
    let layers = watched.iter().zip(sums).map(|(layer, sums)| sums.finish(layer));
    Ok((states, layers.collect::<Result<_>>()?))
}

/// Flex runs an element-wise operation on one core. Any other device is kept busy by one thread.
pub(super) fn layers_a_thread(device: &Device) -> usize {
    if is_host(device) { 1 } else { usize::MAX }
}

/// These are not Rayon's threads, on which a matmul could start another window under this one's hook.
pub(super) fn side_by_side<T: Send>(
    windows: &[usize],
    device: &Device,
    work: &(impl Fn(usize) -> Result<T> + Sync),
) -> Result<Vec<T>> {
    let all = |windows: &[usize]| windows.iter().map(|&at| work(at)).collect::<Result<Vec<_>>>();
    if !is_host(device) {
        return all(windows);
    }
    thread::scope(|scope| {
        let (alive, ended) = channel::<()>();
        let start = |windows| {
            let alive = alive.clone();
            spawn(scope, move || (all(windows), drop(alive)).0)
        };
        let threads: Result<Vec<_>> =
            windows.chunks(windows.len().div_ceil(cores())).map(start).collect();
        drop(alive);
        receive(&ended);
        let mut results = Vec::new();
        for thread in threads? {
            results.extend(thread.join().unwrap_or_else(|panic| resume_unwind(panic))?);
        }
        Ok(results)
    })
}

struct Sums {
    /// One for each expert, or one in all. Each is `None` until a row comes.
    inputs: Vec<Option<Statistics>>,
    outputs: Vec<Statistics>,
}

impl Sums {
    fn new(layer: &Watched) -> Self {
        let inputs = (0..layer.experts.unwrap_or(1)).map(|_| None).collect();
        Self { inputs, outputs: Vec::new() }
    }

    fn add(&mut self, calls: &[Rows]) {
        if calls.is_empty() {
            return;
        }
        let inputs = Tensor::cat(calls.iter().map(|rows| rows.inputs.clone()).collect(), 0);
        let ([count, cols], device) = (inputs.dims(), inputs.device());
        let mut routed = vec![Vec::new(); self.inputs.len()];
        let experts = calls.iter().flat_map(|rows| rows.experts.iter().copied());
        for (row, expert) in experts.chain(std::iter::repeat(0)).take(count).enumerate() {
            routed[expert].push(row);
        }
        for (sums, rows) in self.inputs.iter_mut().zip(routed).filter(|pair| !pair.1.is_empty()) {
            let sums = sums.get_or_insert_with(|| empty_hessian(cols, &device));
            sums.add(select_rows(inputs.clone(), &rows), None);
        }

        let outputs = Vec::from_iter(calls.iter().filter_map(|rows| rows.outputs.clone()));
        let Some(size) = outputs.first().map(|rows| group_size(rows.dims()[1])) else { return };
        for (group, rows) in Tensor::cat(outputs, 0).split(size, 1).into_iter().enumerate() {
            if group == self.outputs.len() {
                self.outputs.push(empty_hessian(rows.dims()[1], &device));
            }
            self.outputs[group].add(rows, None);
        }
    }

    fn finish(mut self, layer: &Watched) -> Result<Layer> {
        let empty = empty_hessian(layer.weight.dims()[1], &layer.weight.device());
        let inputs = match layer.experts {
            Some(_) => empty.of_experts(self.inputs),
            None => self.inputs.remove(0).unwrap_or(empty),
        };
        Layer::new(layer.name.clone(), layer.weight.clone(), inputs, self.outputs)
    }
}
