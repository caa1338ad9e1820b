//! The `cubequant` command.

mod compare;
mod convert;
mod hub;
mod inspect;
mod page;
mod print;

use std::{
    io::ErrorKind,
    num::NonZeroU16,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use burn::tensor::FloatDType;
use burn_cubequant::{BackendKind, Checkpoint, Recipe, Scheme};
use clap::{Parser, Subcommand, ValueEnum, error::ErrorKind as Usage};

/// Quantizes, decodes, lists and compares the tensors of model files.
///
/// An input is a safetensors or GGUF file, a model's folder, or a name on the Hugging Face hub.
#[derive(Parser)]
#[command(name = "cubequant", version)]
struct Options {
    #[command(subcommand)]
    command: Command,
    /// Where tensors are quantized: flex (the CPU), wgpu, cuda or cpu. All give the same codes.
    #[arg(long, global = true, default_value = "flex")]
    backend: BackendKind,
    /// How many threads to use [default: one for each core].
    #[arg(long, global = true)]
    threads: Option<NonZeroU16>,
}

#[derive(Subcommand)]
enum Command {
    /// Quantize every float tensor of two or more axes, and copy the rest.
    Quantize {
        input: PathBuf,
        /// Such as uint4-g32, int8-channel, nf4-g64, mxfp4 or q4_k.
        #[arg(long, required_unless_present = "recipe")]
        scheme: Option<Scheme>,
        /// A TOML or JSON file with a default scheme and rules.
        #[arg(long, value_name = "FILE", conflicts_with = "scheme")]
        recipe: Option<PathBuf>,
        /// NAME.safetensors, NAME.gguf, or a folder for compressed-tensors.
        #[arg(short, long)]
        output: PathBuf,
    },
    /// Decode every tensor to floats.
    Dequantize {
        input: PathBuf,
        /// NAME.safetensors, NAME.gguf or a folder.
        #[arg(short, long)]
        output: PathBuf,
        #[arg(long, default_value = "f32", ignore_case = true)]
        dtype: Float,
    },
    /// List the names, shapes, schemes and sizes of the tensors.
    Inspect {
        file: PathBuf,
        /// Print JSON, with the metadata.
        #[arg(long)]
        json: bool,
    },
    /// Measure each tensor's error in B against A.
    Compare {
        a: PathBuf,
        b: PathBuf,
        /// Print JSON.
        #[arg(long)]
        json: bool,
        /// Also write a page with a chart of the worst tensors and their histograms.
        #[arg(long, value_name = "FILE")]
        html: Option<PathBuf>,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Float {
    F32,
    F16,
    Bf16,
    F64,
}

/// What a reader needs beside the weights, and what a written folder takes along.
const SETTINGS: [&str; 1] = ["config.json"];
const WHOLE_MODEL: [&str; 9] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
];

fn main() -> ExitCode {
    // A write past `ulimit -f` then fails as one on a full disk does, and the partial file is removed.
    #[cfg(unix)]
    // SAFETY: ignoring a signal installs no handler.
    unsafe {
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN)
    };
    let options = match Options::try_parse() {
        Ok(options) => options,
        Err(error)
            if !error.use_stderr()
                || error.kind() == Usage::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            error.exit()
        }
        Err(error) => {
            let text = error.to_string();
            let kept = text
                .split("\n\n")
                .take_while(|part| !part.starts_with("Usage") && !part.starts_with("For more"));
            let parts: Vec<_> =
                kept.map(|part| Vec::from_iter(part.split_whitespace()).join(" ")).collect();
            print::aside(&parts.join("; "));
            return ExitCode::from(2);
        }
    };
    match run(options) {
        // Whoever reads the output has seen enough.
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|own| own.kind() == ErrorKind::BrokenPipe) => {}
        Err(error) => {
            print::aside(&format!("error: {error:#}"));
            return ExitCode::FAILURE;
        }
        Ok(()) => {}
    }
    ExitCode::SUCCESS
}

fn open(input: &Path, output: Option<&Path>) -> Result<Checkpoint> {
    let is_file = |path: &Path| {
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        extension == "safetensors" || extension == "gguf"
    };
    let others = if output.is_none_or(is_file) { &SETTINGS[..] } else { &WHOLE_MODEL };
    Ok(Checkpoint::open(hub::find(input, others)?)?)
}

fn run(Options { command, backend, threads }: Options) -> Result<()> {
    if let Some(threads) = threads {
        rayon::ThreadPoolBuilder::new().num_threads(threads.get().into()).build_global()?;
    }
    let device = backend.device()?;
    match command {
        Command::Quantize { input, scheme, recipe, output } => {
            let recipe = scheme
                .map(Recipe::new)
                .map_or_else(|| Recipe::from_file(recipe.unwrap_or_default()), Ok)?;
            convert::quantize(open(&input, Some(&output))?, &recipe, &device, &output)
        }
        Command::Dequantize { input, output, dtype } => {
            let dtype = match dtype {
                Float::F32 => FloatDType::F32,
                Float::F16 => FloatDType::F16,
                Float::Bf16 => FloatDType::BF16,
                Float::F64 => FloatDType::F64,
            };
            convert::dequantize(open(&input, Some(&output))?, dtype, &output)
        }
        Command::Inspect { file, json } => inspect::run(&open(&file, None)?, json),
        Command::Compare { a, b, json, html } => {
            let files = [open(&a, None)?, open(&b, None)?];
            let comparison = compare::Comparison::new(&files)?;
            if let Some(path) = html {
                page::write(&comparison, &files, [&a, &b], &path)?;
            }
            comparison.print(json)
        }
    }
}
