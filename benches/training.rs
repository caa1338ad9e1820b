//! Times a training step of a stock transformer in floats and with fake-quantized weights, and
//! measures the memory of LoRA and QLoRA.

use std::time::Instant;

use anyhow::Result;
use burn::{
    module::Lora,
    nn::transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput},
    optim::{AdamConfig, GradientsParams},
    prelude::*,
    tensor::Distribution,
};
use burn_cubequant::{BackendKind, prelude::*};
use clap::{Parser, value_parser};
use example_support::memory;

#[global_allocator]
static HEAP: memory::CountingAllocator = memory::CountingAllocator;

/// The defaults are the size of BERT-large's blocks, and suit a GPU.
#[derive(Parser)]
struct Options {
    /// The scheme of every linear layer.
    #[arg(long, default_value = "int4-g128")]
    scheme: Scheme,
    /// How many blocks the model has.
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u16).range(1..))]
    layers: u16,
    /// How many heads of 64 it has.
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u16).range(1..))]
    heads: u16,
    /// How many sequences of 256 tokens a batch has.
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u16).range(1..))]
    batch: u16,
    /// Measure the memory of LoRA and QLoRA instead.
    #[arg(long)]
    memory: bool,
    /// flex, wgpu, cuda or cpu [default: a real GPU if there is one, else flex].
    #[arg(long)]
    backend: Option<BackendKind>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn loss(model: &TransformerEncoder, input: &Tensor<3>) -> Tensor<1> {
    model.forward(TransformerEncoderInput::new(input.clone())).square().mean()
}

/// The median of steps with Adam that each wait for the device.
fn step_seconds(mut model: TransformerEncoder, input: &Tensor<3>) -> Result<f64> {
    let (mut optimizer, mut seconds) = (AdamConfig::new().init(), Vec::new());
    for _ in 0..15 {
        let start = Instant::now();
        let grads = GradientsParams::from_grads(loss(&model, input).backward(), &model);
        model = optimizer.step(1e-5, model, grads);
        input.device().sync()?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[seconds.len() / 2])
}

/// The bytes held at rest, when the forward pass ends, and on the heap at the step's peak.
fn step_bytes(
    make: impl FnOnce() -> Result<TransformerEncoder>,
    input: &Tensor<3>,
) -> Result<[usize; 3]> {
    let device = &input.device();
    let idle = memory::in_use(device)?;
    let model = make()?;
    let rest = memory::in_use(device)?;
    let (forward, rise) = memory::with_heap_rise(|| {
        let loss = loss(&model, input);
        memory::in_use(device).inspect(|_| drop(loss.backward()))
    });
    Ok([rest, forward?, rest + rise].map(|bytes| bytes.saturating_sub(idle)))
}

fn main() -> Result<()> {
    let options = Options::parse();
    let device = &options.backend.unwrap_or_else(BackendKind::best).device()?.autodiff();
    let (heads, recipe) = (usize::from(options.heads), Recipe::new(options.scheme));
    let config =
        TransformerEncoderConfig::new(64 * heads, 256 * heads, heads, options.layers.into())
            .with_dropout(0.0);
    let input = &Tensor::random(
        [options.batch.into(), 256, 64 * heads],
        Distribution::Normal(0.0, 1.0),
        device,
    );

    if options.memory {
        let lora = Lora::new(16, 16.0);
        let float = step_bytes(|| Ok(config.init(device).apply_lora(lora.clone())), input)?;
        let packed = step_bytes(
            || Ok(config.init(device).quantize(&recipe)?.0.add_adapters(&lora)?),
            input,
        )?;
        println!("{:<20}{:>10}{:>10}", "MB", "LoRA", "QLoRA");
        // Only the heap's peak can be seen, and a device's tensors are not on it.
        let rows = ["at rest", "after forward", "peak"]
            .into_iter()
            .take(if device.identity().is_some() { 2 } else { 3 });
        for (index, name) in rows.enumerate() {
            println!(
                "{name:<20}{:>10.0}{:>10.0}",
                float[index] as f64 / 1e6,
                packed[index] as f64 / 1e6
            );
        }
        return Ok(());
    }
    let float = step_seconds(config.init(device), input)?;
    println!("{:<20}{:>10.2} ms", "float", 1e3 * float);
    for (name, recipe) in
        [("QAT", recipe.clone()), ("QAT, learned scales", recipe.learn(Learned::Scale))]
    {
        let seconds = step_seconds(config.init(device).prepare_qat(&recipe)?, input)?;
        println!("{name:<20}{:>10.2} ms{:>7.2}x", 1e3 * seconds, seconds / float);
    }
    Ok(())
}
