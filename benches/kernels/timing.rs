//! Timing a call over more buffers than any cache holds.

use std::{sync::OnceLock, time::Instant};

use burn::tensor::{DType, Device, Distribution, Int, Tensor, capture};
use burn_cubequant::BackendKind;
use rayon::prelude::*;

const WORKING_SET: usize = 256 << 20;
/// A sweep has this many calls where their outputs fit in `MOST_OUTPUT_BYTES`.
const CALLS: usize = 16;
const MOST_OUTPUT_BYTES: usize = 1 << 30;

/// The backend that is timed.
pub static BACKEND: OnceLock<BackendKind> = OnceLock::new();

/// The seconds of the warm-up, and of a sample in which the wait at its end does not count.
///
/// Under Vulkan a GPU lowers its clock while a kernel compiles, and wgpu is slow to start and to wait.
fn durations() -> (f64, f64) {
    if BACKEND.get() == Some(&BackendKind::Wgpu) { (1.0, 0.1) } else { (0.5, 0.01) }
}

/// The first value is the largest, so that a sample of rows has the scale of the whole tensor.
pub fn random(shape: [usize; 2], dtype: DType, device: &Device) -> Tensor<2> {
    let values = Tensor::<2>::random(shape, Distribution::Normal(0.0, 1.0), (device, DType::F32));
    values.slice_fill([0..1, 0..1], 8.0).cast(dtype)
}

pub fn values(tensor: Tensor<2>) -> anyhow::Result<Vec<f32>> {
    Ok(tensor.cast(DType::F32).try_into_vec_as()?)
}

pub fn select(tensor: Tensor<2>, axis: usize, indices: &[usize]) -> Tensor<2> {
    let indices: Vec<_> = indices.iter().map(|&index| index as i32).collect();
    let indices = Tensor::<1, Int>::from_data(&indices[..], &tensor.device());
    tensor.select(axis, indices)
}

/// Enough buffers of this size to pass the working set.
pub fn rotation<T>(bytes: usize, make: impl FnMut() -> T) -> Vec<T> {
    std::iter::repeat_with(make).take(WORKING_SET / bytes + 2).collect()
}

/// The median seconds of `work`, which `wait` waits for.
fn median(mut work: impl FnMut(), wait: impl Fn()) -> f64 {
    let mut sample = |repeats: usize| {
        let start = Instant::now();
        (0..repeats).for_each(|_| work());
        wait();
        start.elapsed().as_secs_f64() / repeats as f64
    };
    let (warm_seconds, sample_seconds) = durations();
    let (start, mut first) = (Instant::now(), sample(1));
    while start.elapsed().as_secs_f64() < warm_seconds {
        first = sample(1);
    }
    let (repeats, count) = ((sample_seconds / first).ceil(), if first > 0.5 { 3 } else { 9 });
    let mut samples: Vec<_> = (0..count).map(|_| sample(repeats as usize)).collect();
    samples.sort_by(f64::total_cmp);
    samples[count / 2]
}

/// The seconds of one call. A sweep over the inputs is replayed as a graph where the backend has
/// them, so that the host's work is not counted.
pub fn time<I, O>(
    device: &Device,
    inputs: &[I],
    output_bytes: usize,
    call: impl Fn(&I) -> O,
) -> f64 {
    let passes =
        CALLS.div_ceil(inputs.len()).min(MOST_OUTPUT_BYTES / (output_bytes * inputs.len()));
    let calls = inputs.len() * if device.identity().is_some() { passes.max(1) } else { 1 };
    let wait = || device.sync().expect("the device failed");
    wait();
    let mut graph = capture(device, || {
        let outputs: Vec<_> = inputs.iter().cycle().take(calls).map(&call).collect();
        device.flush().expect("the device failed");
        outputs
    });
    // SAFETY: the inputs outlive the graph, and only this thread uses the device.
    median(|| _ = unsafe { graph.replay() }, wait) / calls as f64
}

/// The bytes that a copy reads and writes in a second.
pub fn copy_rate(backend: BackendKind, device: &Device, side: usize) -> f64 {
    let bytes = 4 * side * side;
    let seconds = if backend == BackendKind::Flex || backend == BackendKind::Cpu {
        let mut pairs = rotation(bytes, || (vec![1u8; bytes], vec![2u8; bytes]));
        let (count, share) = (pairs.len(), bytes.div_ceil(rayon::current_num_threads()));
        let sweep = || {
            for (from, to) in &mut pairs {
                let shares = to.par_chunks_mut(share).zip(from.par_chunks(share));
                shares.for_each(|(to, from)| to.copy_from_slice(from));
            }
        };
        median(sweep, || ()) / count as f64
    } else {
        let inputs = rotation(bytes, || random([side, side], DType::F32, device));
        time(device, &inputs, bytes, |input| {
            let copy = -input.clone();
            // Burn would fuse the calls of a sweep.
            device.flush().expect("the device failed");
            copy
        })
    };
    2.0 * bytes as f64 / seconds
}
