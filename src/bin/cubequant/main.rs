//! The `cubequant` command.

mod compare;
mod convert;
mod inspect;
mod page;
mod print;
mod signals;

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
use cubequant_hub::{find, find_with};

use crate::convert::Output;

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
        /// Give the scheme also to the embeddings, heads and thin convolutions that it would ruin.
        #[arg(long, conflicts_with = "recipe")]
        uniform: bool,
        /// A TOML or JSON file with a default scheme and rules.
        #[arg(long, value_name = "FILE", conflicts_with = "scheme")]
        recipe: Option<PathBuf>,
        #[command(flatten)]
        output: Output,
    },
    /// Decode every tensor to floats.
    Dequantize {
        input: PathBuf,
        #[command(flatten)]
        output: Output,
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

/// What a reader needs beside the weights.
const SETTINGS: [&str; 4] =
    ["config.json", "quantize_config.json", "quant_config.json", "hf_quant_config.json"];

fn main() -> ExitCode {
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
        // The reader of the output, such as `head`, has closed the pipe.
        Err(error)
            if error
                .downcast_ref::<std::io::Error>()
                .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) => {}
        Err(error) => {
            // The library's messages already include their sources.
            let last = error.chain().position(|cause| cause.is::<burn_cubequant::Error>());
            let causes = error.chain().take(last.map_or(usize::MAX, |last| last + 1));
            let causes = Vec::from_iter(causes.map(|cause| cause.to_string()));
            print::aside(&format!("error: {}", causes.join(": ")));
            return ExitCode::FAILURE;
        }
        Ok(()) => {}
    }
    ExitCode::SUCCESS
}

/// Opens the model to convert, and checks that `output` replaces no file of it or of the recipe.
fn open(input: &Path, recipe: Option<&Path>, output: &Output) -> Result<Checkpoint> {
    // A folder that is written needs the model's side files from the hub too.
    let path = find_with(input, &|file| {
        SETTINGS.contains(&file) || output.is_folder() && Checkpoint::is_side_file(file.as_ref())
    })?;
    let model = Checkpoint::open(&path)?;
    model.check_keeps(&Vec::from_iter([&*path].into_iter().chain(recipe)), &output.path)?;
    Ok(model)
}

fn run(Options { command, backend, threads }: Options) -> Result<()> {
    signals::handle()?;
    if let Some(threads) = threads {
        rayon::ThreadPoolBuilder::new().num_threads(threads.get().into()).build_global()?;
    }
    let device = backend.device()?;
    match command {
        Command::Quantize { input, scheme, uniform, recipe: file, output } => {
            let recipe = match scheme {
                Some(scheme) if uniform => Recipe::uniform(scheme),
                Some(scheme) => Recipe::new(scheme),
                None => Recipe::from_file(file.clone().unwrap_or_default())?,
            };
            convert::quantize(open(&input, file.as_deref(), &output)?, &recipe, &device, &output)
        }
        Command::Dequantize { input, output, dtype } => {
            let dtype = match dtype {
                Float::F32 => FloatDType::F32,
                Float::F16 => FloatDType::F16,
                Float::Bf16 => FloatDType::BF16,
                Float::F64 => FloatDType::F64,
            };
            convert::dequantize(open(&input, None, &output)?, dtype, &output)
        }
        Command::Inspect { file, json } => {
            inspect::run(&Checkpoint::open(find(&file, &SETTINGS)?)?, json)
        }
        Command::Compare { a, b, json, html } => {
            let paths = [find(&a, &SETTINGS)?, find(&b, &SETTINGS)?];
            let files = [Checkpoint::open(&paths[0])?, Checkpoint::open(&paths[1])?];
            html.iter().try_for_each(|page| files[0].check_keeps(&[&paths[0], &paths[1]], page))?;
            let comparison = compare::Comparison::new(&files)?;
            if let Some(path) = html {
                page::write(&comparison, &files, [&a, &b], &path)?;
            }
            comparison.print(json)
        }
    }
}
