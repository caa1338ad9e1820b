//! Times whole models with random weights on a GPU: Llama-shaped ones as `llama-bench` does, and
//! Burn's own transformer encoder.

use anyhow::{Result, ensure};
use burn::{
    nn::transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput},
    prelude::*,
    tensor::{DType, Distribution},
};
use burn_cubequant::{
    BackendKind, Replay,
    llm::{self, CacheSchemes, Calls, Decoder, Generator},
    prelude::*,
};
use clap::{Parser, ValueEnum};
use example_support::{llama, timing::seconds};

const GENERATED: usize = 128;
const PROMPT: usize = 512;
const WARM_UPS: usize = 2;
const SAMPLES: usize = 5;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Model {
    /// Llama 3 8B's shape, in a 16-bit type. It needs 25 GB.
    #[value(name = "8b")]
    Large,
    /// SmolLM2-135M's shape, in f32, with a tied embedding.
    #[value(name = "135m")]
    Small,
    /// A stock `TransformerEncoder` of 12 layers by 768, in f32, on 128 tokens.
    Encoder,
}

#[derive(Parser)]
struct Options {
    #[arg(default_value = "135m")]
    model: Model,
    /// The recipe's default scheme, which leaves the embedding and the head 8 bits.
    #[arg(long, default_value = "q4_0")]
    scheme: Scheme,
    /// Also time the model with its blocks' inputs rounded to each of these, such as e4m3-channel.
    #[arg(long, num_args = 1..)]
    inputs: Vec<Scheme>,
    /// The caches to time, each one scheme or KEYS/VALUES.
    #[arg(long, default_value = "f16", num_args = 1..)]
    kv_cache: Vec<String>,
    /// The numbers of tokens to start generating after.
    #[arg(long, default_value = "0", num_args = 1..)]
    depth: Vec<usize>,
    /// Time the float model too.
    #[arg(long)]
    float: bool,
    /// Also time one token op by op, through stock and fused layers, float and packed in turn.
    #[arg(long)]
    op_by_op: bool,
    /// wgpu or cuda [default: the first that has a GPU].
    #[arg(long)]
    backend: Option<BackendKind>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn read(output: Tensor<3>) -> Result<()> {
    let value: f32 = output.slice(s![0, 0, 0]).try_into_scalar()?;
    ensure!(value.is_finite(), "expected a finite output, got {value}");
    Ok(())
}

fn time_generation(name: &str, model: llm::Model, options: &Options) -> Result<()> {
    let model = Decoder::new(model)?;
    let text: Vec<u32> = (0..1 << 20).map(|index| index * 7 % 40_000).collect();
    for schemes in &options.kv_cache {
        let mut generator = Generator::new(model.clone(), &schemes.parse::<CacheSchemes>()?)?;
        let [prompt] = seconds(
            WARM_UPS,
            SAMPLES,
            [&mut || {
                generator.cache.clear();
                Ok(generator.prompt(&text[..PROMPT]).map(drop)?)
            }],
        )?;
        let rate = PROMPT as f64 / prompt;
        println!("{name}, {schemes} cache: a prompt of {PROMPT} at {rate:.0} tokens/s");
        for &depth in &options.depth {
            generator.cache.clear();
            generator.prompt(&text[..depth.max(1)])?;
            let before = generator.replays();
            let [time] = seconds(
                WARM_UPS,
                SAMPLES,
                [&mut || {
                    generator.cache.truncate(0, depth)?;
                    Ok((0..GENERATED).try_for_each(|_| generator.step().map(drop))?)
                }],
            )?;
            let replayed = generator.replays() - before;
            ensure!(
                replayed as usize >= SAMPLES * GENERATED,
                "only {replayed} steps were replayed"
            );
            let rate = GENERATED as f64 / time;
            println!(
                "{name}, {schemes} cache: {GENERATED} tokens after {depth} at {rate:.1} tokens/s"
            );
        }
    }
    Ok(())
}

/// A first token through the fused layers and the cache, with no replay.
fn fused_step(
    model: &llm::Model,
    token: &Tensor<2, Int>,
) -> Result<impl FnMut() -> Result<()> + use<>> {
    let (model, token) = (Decoder::new(model.clone())?, token.clone());
    let mut cache = model.cache().init(&token.device())?;
    Ok(move || {
        cache.clear();
        read(model.logits(model.hidden(token.clone(), &cache.advance(1)?)?))
    })
}

fn time_llama(options: &Options, device: &Device) -> Result<()> {
    let is_large = options.model == Model::Large;
    let context = options.depth.iter().copied().fold(PROMPT, usize::max) + GENERATED;
    let config = if is_large { llama::llama3_8b()? } else { llama::smollm2_135m()? };
    let short = [DType::BF16, DType::F16].into_iter().find(|&dtype| device.supports_dtype(dtype));
    let dtype = short.filter(|_| is_large).unwrap_or(DType::F32);
    let float = llama::random(&config, context, device, dtype)?;
    let recipe = Recipe::new(options.scheme.clone());
    let (packed, _) = float.clone().quantize(&recipe).map_err(burn_cubequant::Error::from)?;
    let names = [dtype.name().into(), format!("{} on {}", options.scheme, dtype.name())];
    if options.op_by_op {
        let token = Tensor::<2, Int>::from_data([[7]], device);
        let run = |model: &llm::Model| {
            read(model.logits(model.forward(token.clone(), Calls::Stock), Calls::Stock))
        };
        let times = seconds(WARM_UPS, 31, [&mut || run(&float), &mut || run(&packed)])?;
        let mut fused = [fused_step(&float, &token)?, fused_step(&packed, &token)?];
        let [float_step, packed_step] = &mut fused;
        for (layers, times) in
            [("stock", times), ("fused", seconds(WARM_UPS, 31, [float_step, packed_step])?)]
        {
            for (name, time) in names.iter().zip(times) {
                println!("{name}, {layers} layers op by op: one token in {:.2} ms", 1e3 * time);
            }
        }
    }
    time_generation(&names[1], packed, options)?;
    for scheme in &options.inputs {
        let recipe = recipe.clone().inputs("layers.*", ActivationQuant::dynamic(scheme.clone()));
        let (rounded, _) = float.clone().quantize(&recipe).map_err(burn_cubequant::Error::from)?;
        time_generation(&format!("{} with {scheme} inputs", options.scheme), rounded, options)?;
    }
    if options.float { time_generation(&names[0], float, options) } else { Ok(()) }
}

fn time_encoder(options: &Options, device: &Device) -> Result<()> {
    let float = TransformerEncoderConfig::new(768, 3072, 12, 12).init(device);
    let recipe = Recipe::new(options.scheme.clone());
    let (packed, _) = float.clone().quantize(&recipe).map_err(burn_cubequant::Error::from)?;
    let input = Tensor::<3>::random([1, 128, 768], Distribution::Normal(0.0, 1.0), device);
    let forward =
        |model: &TransformerEncoder, input| model.forward(TransformerEncoderInput::new(input));
    let [mut float_replay, mut packed_replay] =
        [&float, &packed].map(|model| Replay::new(model.clone(), forward));
    let times = seconds(
        WARM_UPS,
        31,
        [
            &mut || read(forward(&float, input.clone())),
            &mut || read(forward(&packed, input.clone())),
            &mut || read(float_replay.run(input.clone())),
            &mut || read(packed_replay.run(input.clone())),
        ],
    )?;
    ensure!(float_replay.replays().min(packed_replay.replays()) > 0, "no call was replayed");
    let names = ["float, op by op", "packed, op by op", "float, replayed", "packed, replayed"];
    for (name, time) in names.into_iter().zip(times) {
        println!("{name:<18}{:>7.2} ms{:>7.2}x", 1e3 * time, times[0] / time);
    }
    Ok(())
}

fn main() -> Result<()> {
    let options = Options::parse();
    let device = &options.backend.unwrap_or_else(BackendKind::best).device()?;
    ensure!(device.identity().is_some(), "this needs a GPU");
    match options.model {
        Model::Encoder => time_encoder(&options, device),
        Model::Large | Model::Small => time_llama(&options, device),
    }
}
