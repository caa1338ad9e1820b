//! Times one decoding step of a Llama-8B-shaped model of stock layers, in bf16 and packed.

#[path = "../examples/llm/llama.rs"]
#[expect(dead_code, reason = "nothing is calibrated here")]
mod llama;

use std::time::Instant;

use anyhow::{Result, ensure};
use burn::{
    module::{ModuleMapper, Param},
    prelude::*,
    tensor::{DType, Distribution, capture},
};
use burn_cubequant::{BackendKind, Usage, prelude::*};
use clap::Parser;

use crate::llama::{Cache, Calls, Llama, LlamaConfig};

const CONTEXT: usize = 128;

/// Needs a GPU with bf16 and 20 GB of memory.
#[derive(Parser)]
struct Options {
    /// The scheme of every linear layer and of the embedding.
    #[arg(long, default_value = "int4-g128")]
    scheme: Scheme,
    /// How many blocks the model has.
    #[arg(long, default_value_t = 32)]
    layers: usize,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn random<const D: usize>(shape: [usize; D], mean: f64, device: &Device) -> Tensor<D> {
    Tensor::<D>::random(shape, Distribution::Normal(mean, 0.01), device).cast(DType::BF16)
}

/// Fills a model in the layout that a checkpoint gives: a `Linear` has a row for each output.
struct Randomizer {
    is_linear: bool,
}

impl ModuleMapper for Randomizer {
    fn enter_module(&mut self, _: &str, container: &str) {
        self.is_linear = container == "Struct:Linear";
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (mut shape, device) = (param.lazy_shape().dims(), &param.lazy_device());
        if !self.is_linear {
            return Param::from_tensor(random(shape, if D == 1 { 1.0 } else { 0.0 }, device));
        }
        shape.reverse();
        Param::from_tensor(random(shape, 0.0, device).transpose())
    }
}

/// The median of steps that each end by reading their result.
fn tokens_per_second(mut step: impl FnMut() -> Tensor<3>) -> Result<f64> {
    let mut seconds = Vec::new();
    for _ in 0..31 {
        let start = Instant::now();
        step().argmax(2).try_into_scalar::<u32>()?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    Ok(1.0 / seconds[seconds.len() / 2])
}

/// Called op by op, and replayed as a graph.
fn measure(model: &Llama, cache: &Cache, device: &Device) -> Result<[f64; 2]> {
    let token = Tensor::<2, Int>::from_data([[7]], device);
    let step = || {
        let hidden = model.forward(token.clone(), &mut cache.clone(), Calls::Stock);
        model.logits(hidden, Calls::Stock)
    };
    let eager = tokens_per_second(step)?;
    let mut graph = capture(device, || (step(), device.flush()));
    ensure!(graph.is_hardware(), "the step could not be captured as a graph");
    // SAFETY: the model, the cache and the token outlive the graph, and no other thread has them.
    let mut replay = || unsafe { graph.replay() }.0.clone();
    let [replayed, expected] = [replay(), step()].map(|logits| logits.cast(DType::F32));
    let gap = (replayed - expected.clone()).abs().max() / expected.abs().max();
    ensure!(gap.try_into_scalar::<f32>()? < 0.05, "the graph does not give the step's logits");
    Ok([eager, tokens_per_second(replay)?])
}

fn main() -> Result<()> {
    let options = Options::parse();
    let device = &BackendKind::best().device()?;
    ensure!(
        device.identity().is_some() && device.supports_dtype(DType::BF16),
        "this needs a GPU with bf16"
    );
    let config = LlamaConfig {
        vocab_size: 128_256,
        hidden_size: 4096,
        intermediate_size: 14_336,
        num_hidden_layers: options.layers,
        num_attention_heads: 32,
        num_key_value_heads: 8,
        max_position_embeddings: CONTEXT,
        rms_norm_eps: 1e-5,
        rope_theta: 5e5,
        tie_word_embeddings: false,
        has_adjacent_pairs: false,
    };
    let model = Llama::new(&config, device, DType::BF16)?.map(&mut Randomizer { is_linear: false });
    let past = |_| Some([0, 1].map(|_| random([1, 8, CONTEXT - 1, 128], 0.0, device)));
    let layers = (0..options.layers).map(past).collect();
    let cache = Cache { position: CONTEXT - 1, layers, is_whole: false };

    let float = measure(&model, &cache, device)?;
    let (model, _) = model.quantize(&Recipe::new(options.scheme.clone()))?;
    let packed = measure(&model, &cache, device)?;
    let usage: Usage = model.packed_usage().into_values().sum();
    ensure!(usage.decoded == 0, "{} calls decoded their weight", usage.decoded);
    println!("tokens/s{:>10}{:>12}   ratio", "bf16", options.scheme);
    for ((name, float), packed) in ["op by op", "graph"].into_iter().zip(float).zip(packed) {
        println!("{name:<8}{float:>10.1}{packed:>12.1}{:>7.2}x", packed / float);
    }
    Ok(())
}
