//! Quantizes a model that is written with Burn's stock layers, saves it, and runs the file in a new
//! process. Prints a table row: model, schemes, float MB, file MB, and quality against the floats.

mod audio;
mod gpt2;
mod minilm;
mod port;
mod weights;
mod whisper;

use std::{
    env, fs,
    io::{self, Write},
    path::PathBuf,
    process::{self, Command, Stdio},
};

use anyhow::{Context, Result, anyhow, ensure};
use burn::prelude::*;
use burn_cubequant::{BackendKind, Error, prelude::*};
use clap::{Parser, ValueEnum};
use tokenizers::Tokenizer;

use crate::{gpt2::Gpt2, minilm::MiniLm, port::Port, whisper::Whisper};

/// Fails unless the saved model gives, in a new process, exactly the output that it gave before.
#[derive(Parser)]
struct Options {
    model: Model,
    /// Such as int8-channel or uint4-g32.
    scheme: Scheme,
    /// For whisper, English speech as a 16 kHz mono WAV. Else a text [default: a short story].
    #[arg(required_if_eq("model", "whisper"))]
    input: Option<PathBuf>,
    /// The scheme of the embeddings [default: the same].
    #[arg(long)]
    embeddings: Option<Scheme>,
    /// flex, wgpu, cuda or cpu.
    #[arg(long, default_value = "flex")]
    backend: BackendKind,
    /// Run this file, and write the output's bytes.
    #[arg(long, hide = true)]
    saved: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Model {
    Minilm,
    Whisper,
    Gpt2,
}

const STORY: &str = "\
The ferry left the harbour an hour late, because the fog would not lift.
Most of the passengers went below to drink coffee and read the morning papers.
A retired teacher stayed on deck and counted the buoys as they passed.
She had made the same crossing every spring for thirty years.
Her brother kept sheep on the island, and he needed help when the lambs came.
By noon the wind had turned to the west, and the sky was clear.
The captain said that they would make up most of the lost time.
When they reached the pier, a dog was already waiting at the end of it.";

fn bytes(output: Tensor<2>) -> Result<Vec<u8>> {
    let values = output.try_into_vec_as::<f32>()?;
    ensure!(values.iter().all(|value| value.is_finite()), "the output is not finite");
    Ok(values.into_iter().flat_map(f32::to_le_bytes).collect())
}

fn check<M: Port>(options: &Options) -> Result<()> {
    let device = options.backend.device()?;
    let tokenizer = Tokenizer::from_file(weights::folder::<M>()?.join("tokenizer.json"))
        .map_err(|error| anyhow!(error))?;
    let input = match &options.input {
        Some(path) => fs::read(path).with_context(|| path.display().to_string())?,
        None => STORY.into(),
    };
    let input = M::input(&input, tokenizer, &device)?;

    if let Some(path) = &options.saved {
        let model = M::init(&device).load_quantized(path).map_err(Error::from)?;
        return Ok(io::stdout().write_all(&bytes(model.run(&input))?)?);
    }

    let float: M = weights::load(&device)?;
    let expected = float.run(&input);
    let embeddings = options.embeddings.as_ref().unwrap_or(&options.scheme);
    let recipe =
        Recipe::uniform(options.scheme.clone()).with(LayerKind::Embedding, embeddings.clone());
    let (model, report) = float.quantize(&recipe).map_err(Error::from)?;
    let actual = model.run(&input);

    let path = env::temp_dir().join(format!("ports-{}.safetensors", process::id()));
    let saved = model.save_quantized(&path)?;
    let mut command = Command::new(env::current_exe()?);
    command.arg("--saved").arg(&path).args(env::args_os().skip(1)).stderr(Stdio::inherit());
    let reloaded = command.output();
    fs::remove_file(path)?;
    let reloaded = reloaded?;
    ensure!(reloaded.status.success(), "the new process failed: {}", reloaded.status);
    ensure!(reloaded.stdout == bytes(actual.clone())?, "the new process gave another output");

    let [before, after] =
        [report.float_bytes() as f64, saved.bytes as f64].map(|bytes| bytes / 1e6);
    let mut quality = model.quality(&input, expected.clone(), actual);
    if let Some(actual) = model.run_packed(&input) {
        quality += &format!("; by `qforward`, {}", model.quality(&input, expected, actual));
    }
    let (name, scheme) = (M::NAME, &options.scheme);
    println!("| {name} | `{scheme}` | `{embeddings}` | {before:.1} | {after:.1} | {quality} |");
    Ok(())
}

fn main() -> Result<()> {
    let options = Options::parse();
    match options.model {
        Model::Minilm => check::<MiniLm>(&options),
        Model::Whisper => check::<Whisper>(&options),
        Model::Gpt2 => check::<Gpt2>(&options),
    }
}
