//! The `cubequant` command.

mod chat;
mod compare;
mod convert;
mod fetch;
mod inspect;
mod page;
mod perplexity;
mod print;
mod quantize;
mod signals;

use std::{io::ErrorKind, num::NonZeroU16, path::PathBuf, process::ExitCode};

use anyhow::Result;
use burn::tensor::FloatDType;
use burn_cubequant::{BackendKind, Checkpoint};
use clap::{Parser, Subcommand, ValueEnum, error::ErrorKind as Usage};

use crate::convert::Output;

/// Quantizes, decodes, lists and compares the tensors of model files.
///
/// An input is a safetensors or GGUF file, a model's folder, or a name on the Hugging Face hub.
#[derive(Parser)]
#[command(name = "cubequant", version)]
struct Options {
    #[command(subcommand)]
    command: Command,
    /// flex (the CPU), wgpu, cuda or cpu [default: a GPU, if there is one, to run a model; else flex].
    #[arg(long, global = true)]
    backend: Option<BackendKind>,
    /// How many threads to use [default: one for each core].
    #[arg(long, global = true)]
    threads: Option<NonZeroU16>,
}

#[derive(Subcommand)]
enum Command {
    /// Quantize a model, or every float tensor of two or more axes in a file.
    Quantize(quantize::Options),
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
    /// Measure a language model's perplexity on a text, and its distance from another model.
    Perplexity(perplexity::Options),
    /// Talk to a language model. Each line of the input is a message.
    Chat(chat::Options),
}

#[derive(Clone, Copy, ValueEnum)]
enum Float {
    F32,
    F16,
    Bf16,
    F64,
}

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

fn run(Options { command, backend, threads }: Options) -> Result<()> {
    signals::handle()?;
    if let Some(threads) = threads {
        rayon::ThreadPoolBuilder::new().num_threads(threads.get().into()).build_global()?;
    }
    let runs_a_model = match &command {
        Command::Quantize(options) => options.calibrates(),
        other => matches!(other, Command::Perplexity(_) | Command::Chat(_)),
    };
    let usual = || if runs_a_model { BackendKind::best() } else { BackendKind::Flex };
    let device = backend.unwrap_or_else(usual).device()?;
    match command {
        Command::Perplexity(options) => perplexity::run(&options, &device),
        Command::Chat(options) => chat::run(&options, &device),
        Command::Quantize(options) => quantize::run(&options, &device),
        Command::Dequantize { input, output, dtype } => {
            let dtype = match dtype {
                Float::F32 => FloatDType::F32,
                Float::F16 => FloatDType::F16,
                Float::Bf16 => FloatDType::BF16,
                Float::F64 => FloatDType::F64,
            };
            convert::dequantize(&input, dtype, &output)
        }
        Command::Inspect { file, json } => {
            inspect::run(&Checkpoint::open(fetch::weights(&file)?)?, json)
        }
        Command::Compare { a, b, json, html } => {
            let paths = [fetch::weights(&a)?, fetch::weights(&b)?];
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
