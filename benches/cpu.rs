//! Times whole models on Flex: Burn's own modules beside their float selves, and Llama-shaped models
//! beside llama.cpp, which runs the same file on as many threads.

use std::{
    fs,
    hint::black_box,
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use burn::{
    nn::{
        LstmConfig,
        transformer::{TransformerEncoderConfig, TransformerEncoderInput},
    },
    prelude::*,
    tensor::{DType, Distribution},
};
use burn_cubequant::{
    Checkpoint, Error,
    llm::{CacheSchemes, Config, Decoder, Generator, Pretrained},
    prelude::*,
};
use clap::{Parser, ValueEnum};
use example_support::{
    llama,
    timing::{median, seconds},
};

const GENERATED: usize = 128;
const PROMPT: usize = 512;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Model {
    /// A stock `TransformerEncoder` of 6 layers by 640, and an `Lstm` of 512.
    Modules,
    /// SmolLM2-135M's shape.
    #[value(name = "135m")]
    Small,
    /// Four blocks of Llama 3 8B's shape, with a vocabulary of only 1,024.
    #[value(name = "8b-blocks")]
    Blocks,
}

#[derive(Parser)]
struct Options {
    /// [default: all]
    models: Vec<Model>,
    /// llama.cpp's program, built for this machine. Without it only our own speeds are printed.
    #[arg(long)]
    llama_bench: Option<PathBuf>,
    /// [default: those of docs/performance.md]
    #[arg(long, num_args = 1..)]
    schemes: Vec<Scheme>,
    /// How many turns each program gets.
    #[arg(long, default_value = "5")]
    turns: std::num::NonZeroUsize,
    /// Where the GGUF files of random weights are kept from one run to the next.
    #[arg(long, default_value = "target/cpu-bench")]
    folder: PathBuf,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

/// Times `forward` of the float model, `forward` of the packed one, and its `qforward`.
fn compare<M: Module>(
    name: &str,
    [float, packed]: [&M; 2],
    forward: impl Fn(&M) -> Tensor<3>,
    qforward: impl Fn(&M) -> Tensor<3>,
) -> Result<()> {
    let keep = |output: Tensor<3>| {
        black_box(output);
        Ok(())
    };
    let [floats, stock, explicit] = seconds(
        3,
        21,
        [&mut || keep(forward(float)), &mut || keep(forward(packed)), &mut || {
            keep(qforward(packed))
        }],
    )?;
    let [stock, explicit] =
        [stock, explicit].map(|time| format!("{:.2} ms, {:.2}x", 1e3 * time, floats / time));
    println!("{name}: float {:.2} ms; stock forward {stock}; qforward {explicit}", 1e3 * floats);
    Ok(())
}

fn time_modules(scheme: &Scheme, device: &Device) -> Result<()> {
    let random =
        |shape: [usize; 3]| Tensor::<3>::random(shape, Distribution::Normal(0.0, 1.0), device);
    let recipe = Recipe::new(scheme.clone());
    let float = TransformerEncoderConfig::new(640, 2560, 10, 6).init(device);
    let (packed, _) = float.clone().quantize(&recipe).map_err(Error::from)?;
    for rows in [1, 16, 128] {
        let values = random([1, rows, 640]);
        let input = || TransformerEncoderInput::new(values.clone());
        let name = format!("encoder at {scheme}, {rows} rows");
        compare(
            &name,
            [&float, &packed],
            |model| model.forward(input()),
            |model| model.qforward(input()),
        )?;
    }
    let float = LstmConfig::new(512, 512, true).init(device);
    let (packed, _) = float.clone().quantize(&recipe).map_err(Error::from)?;
    let input = random([1, 32, 512]);
    compare(
        &format!("LSTM at {scheme}, 32 steps"),
        [&float, &packed],
        |model| model.forward(input.clone(), None).0,
        |model| model.qforward(input.clone(), None).0,
    )
}

/// It has no tokenizer, which llama-bench does not need.
fn write_gguf(path: &Path, config: &Config, scheme: &Scheme, device: &Device) -> Result<()> {
    let float = llama::random(config, PROMPT, device, DType::F32)?;
    let (packed, _) = float.quantize(&Recipe::new(scheme.clone())).map_err(Error::from)?;
    let mut file = Checkpoint::from_model(&packed, &config.gguf_names())?;
    config.gguf_metadata()?.into_iter().for_each(|(key, value)| file.set_metadata(&key, value));
    file.set_metadata("tokenizer.ggml.model", "none");
    file.save(path)?;
    Ok(())
}

/// Tokens a second, for a prompt and for generating. It warms itself up first.
fn peer_rates(program: &Path, file: &Path) -> Result<[f64; 2]> {
    let counts = [
        ("-p", PROMPT),
        ("-n", GENERATED),
        ("-t", rayon::current_num_threads()),
        ("-r", 1),
        ("-fa", 1),
    ];
    let output = Command::new(program)
        .args(["-o", "json", "-m"])
        .arg(file)
        .args(counts.iter().flat_map(|(flag, count)| [flag.to_string(), count.to_string()]))
        .output()
        .with_context(|| format!("cannot run {}", program.display()))?;
    ensure!(
        output.status.success(),
        "llama-bench failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    let results: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let rate =
        |index: usize| results[index]["avg_ts"].as_f64().context("llama-bench gave no `avg_ts`");
    Ok([rate(0)?, rate(1)?])
}

fn our_rates(generator: &mut Generator) -> Result<[f64; 2]> {
    let text: Vec<u32> = (0..PROMPT as u32).map(|index| index * 7 % 1000).collect();
    generator.cache.clear();
    let start = Instant::now();
    generator.prompt(&text)?;
    let prompt = start.elapsed().as_secs_f64();
    generator.cache.clear();
    let start = Instant::now();
    (0..GENERATED).try_for_each(|_| generator.step().map(drop))?;
    Ok([PROMPT as f64 / prompt, GENERATED as f64 / start.elapsed().as_secs_f64()])
}

fn time_llama(
    name: &str,
    config: &Config,
    scheme: &Scheme,
    options: &Options,
    device: &Device,
) -> Result<()> {
    let path = options.folder.join(format!("{name}-{scheme}.gguf"));
    if !path.exists() {
        fs::create_dir_all(&options.folder)?;
        write_gguf(&path, config, scheme, device)?;
    }
    let model = Pretrained::open(&path)?.load(PROMPT, device)?;
    let mut generator = Generator::new(Decoder::new(model)?, &CacheSchemes::default())?;
    generator.prompt(&[0; 32])?;
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..options.turns.get() {
        ours.push(our_rates(&mut generator)?);
        theirs.extend(
            options.llama_bench.as_ref().map(|program| peer_rates(program, &path)).transpose()?,
        );
    }
    for (index, work) in [format!("a prompt of {PROMPT}"), "generating".into()].iter().enumerate() {
        let rate =
            |turns: &[[f64; 2]]| median(&mut Vec::from_iter(turns.iter().map(|turn| turn[index])));
        print!("{name} at {scheme}, {work}: {:.1} tokens/s", rate(&ours));
        if !theirs.is_empty() {
            print!("; llama.cpp {:.1}; {:.2}x", rate(&theirs), rate(&ours) / rate(&theirs));
        }
        println!();
    }
    Ok(())
}

fn main() -> Result<()> {
    let (options, device) = (Options::parse(), &Device::flex());
    let models = if options.models.is_empty() { Model::value_variants() } else { &options.models };
    let (small, mut blocks) = (llama::smollm2_135m()?, llama::llama3_8b()?);
    (blocks.blocks, blocks.vocabulary) = (4, 1024);
    for model in models {
        let usual: &[&str] = match model {
            Model::Modules => &["uint4-g32"],
            Model::Small => &["q4_0", "q8_0"],
            Model::Blocks => &["q4_0", "q4_k", "q6_k", "iq4_xs"],
        };
        let usual = usual.iter().map(|name| name.parse()).collect::<Result<Vec<Scheme>, _>>()?;
        for scheme in if options.schemes.is_empty() { &usual } else { &options.schemes } {
            match model {
                Model::Modules => time_modules(scheme, device)?,
                Model::Small => time_llama("135m", &small, scheme, &options, device)?,
                Model::Blocks => time_llama("8b-blocks", &blocks, scheme, &options, device)?,
            }
        }
    }
    Ok(())
}
