//! Runs a small stock transformer for long, and at ten times its depth. It fails if memory grows
//! with time or with calibration's depth, or time much faster than depth.

use std::time::Instant;

use anyhow::{Result, ensure};
use burn::{
    nn::transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput},
    optim::{AdamConfig, GradientsParams},
    prelude::*,
    tensor::Distribution,
};
use burn_cubequant::{BackendKind, BlockCall, Descent, Gptq, prelude::*};
use clap::Parser;
use example_support::memory;

#[global_allocator]
static HEAP: memory::CountingAllocator = memory::CountingAllocator;

const WIDTH: usize = 64;
/// Less than a leak of one small allocation a round.
const MOST_BYTES_A_ROUND: usize = 16;
const MOST_TIME_RATIO: f64 = 13.0;
/// Ten times the blocks have ten times the names and packed weights, but nothing else.
const MOST_HEAP_RATIO: f64 = 1.5;

#[derive(Parser)]
struct Options {
    /// flex, wgpu, cuda or cpu [default: a real GPU if there is one, else flex].
    #[arg(long)]
    backend: Option<BackendKind>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn encoder(layers: usize, device: &Device) -> TransformerEncoder {
    TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 2, layers).with_dropout(0.0).init(device)
}

fn forward(model: &TransformerEncoder, input: &Tensor<3>) -> Tensor<3> {
    model.forward(TransformerEncoderInput::new(input.clone()))
}

/// Compares the memory held after `rounds` with that before, once a tenth as many have warmed up.
fn endure(name: &str, rounds: usize, device: &Device, mut round: impl FnMut()) -> Result<()> {
    let [before, after] = [rounds / 10, rounds].map(|count| {
        (0..count).for_each(|_| round());
        memory::in_use(device)
    });
    let (before, after) = (before?, after?);
    println!("{rounds} {name}: {before} bytes held before, and {after} after");
    ensure!(after <= before + MOST_BYTES_A_ROUND * rounds, "memory grew");
    Ok(())
}

/// The least seconds of quantizing, saving, loading and a forward pass, in a few runs.
fn stage_seconds(layers: usize, recipe: &Recipe, input: &Tensor<3>) -> Result<[f64; 4]> {
    let (device, folder) = (&input.device(), tempfile::tempdir()?);
    let (path, mut least) = (folder.path().join("model.safetensors"), [f64::INFINITY; 4]);
    for _ in 0..5 {
        let float = encoder(layers, device);
        drop(forward(&float, input));
        let mut ends = Vec::new();
        let mut lap = || device.sync().map(|()| ends.push(Instant::now()));
        lap()?;
        let (model, _) = float.quantize(recipe)?;
        lap()?;
        model.save_quantized(&path)?;
        lap()?;
        let model = encoder(layers, device).load_quantized(&path)?;
        lap()?;
        drop(forward(&model, input).into_data());
        lap()?;
        for (least, [start, end]) in least.iter_mut().zip(ends.array_windows()) {
            *least = least.min(end.duration_since(*start).as_secs_f64());
        }
    }
    Ok(least)
}

/// How far the heap rises while GPTQ and both steps that train go through the blocks, on Flex.
fn calibration_bytes(layers: usize) -> Result<usize> {
    let (device, descent) = (&BackendKind::Flex.device()?, Descent::default().steps(4));
    let recipe = Recipe::new("uint4-g32".parse()?)
        .step(Step::Gptq(Gptq::default()))
        .step(Step::LearnedRounding(descent.clone()))
        .step(Step::Distill(descent));
    let batches = (0..8).map(|_| Tensor::random([8, 64, WIDTH], Distribution::Default, device));
    let run = |model: &TransformerEncoder, call: BlockCall, hidden| {
        model.layers[call.block].forward(hidden, None, None)
    };
    let data = Calibration::by_blocks((0..layers).map(|at| format!("layers.{at}")), batches, run);
    // Weights are made when they are first read.
    let float = encoder(layers, device);
    drop(forward(&float, &Tensor::zeros([1, 1, WIDTH], device)));
    let (quantized, rise) =
        memory::with_heap_rise(|| float.clone().quantize_calibrated(&recipe, &data));
    quantized?;
    Ok(rise)
}

fn main() -> Result<()> {
    let device = &Options::parse().backend.unwrap_or_else(BackendKind::best).device()?;
    let recipe = Recipe::new("uint4-g32".parse()?);
    let input = &Tensor::random([1, 4, WIDTH], Distribution::Default, device);

    let (packed, _) = encoder(1, device).quantize(&recipe)?;
    endure("forward passes", 10_000, device, || drop(forward(&packed, input).into_data()))?;

    let training = &device.clone().autodiff();
    let mut model = encoder(1, training).prepare_qat(&recipe.clone().learn(Learned::Scale))?;
    let (mut optimizer, batch) = (AdamConfig::new().init(), input.clone().autodiff());
    endure("QAT steps", 1000, device, || {
        let loss = forward(&model, &batch).square().mean();
        let grads = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(1e-4, model.clone(), grads);
    })?;

    let [few, many] = [20, 200].map(|layers| stage_seconds(layers, &recipe, input));
    let stages = ["quantizing", "saving", "loading", "a forward pass"];
    for (stage, (few, many)) in stages.into_iter().zip(few?.into_iter().zip(many?)) {
        let (ratio, [few, many]) = (many / few, [few, many].map(|seconds| 1e3 * seconds));
        println!("{stage}: {few:.1} ms for 20 blocks and {many:.1} for 200, or {ratio:.1}x");
        ensure!(ratio <= MOST_TIME_RATIO, "time grew faster than depth");
    }

    let [few, many] =
        [calibration_bytes(4)?, calibration_bytes(40)?].map(|bytes| bytes as f64 / 1e6);
    println!("calibrating by blocks: {few:.1} MB more heap for 4 blocks and {many:.1} for 40");
    ensure!(many <= MOST_HEAP_RATIO * few, "memory grew with depth");
    Ok(())
}
