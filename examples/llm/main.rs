//! Quantizes a small language model, and runs it beside the float one.

mod checkpoint;
#[path = "../common/download.rs"]
mod download;
mod evaluate;
mod generate;
#[path = "../common/hub.rs"]
mod hub;
mod llama;
#[path = "../common/memory.rs"]
mod memory;
#[path = "../common/weights.rs"]
mod weights;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use burn::tensor::Device;
use burn_cubequant::{BackendKind, Report, Usage, prelude::*};
use clap::{Parser, builder::RangedU64ValueParser};
use serde_json::{Value, json};

use crate::{
    checkpoint::{Checkpoint, read_text},
    evaluate::{WINDOW, evaluate},
    generate::generate,
    llama::{Calls, Llama},
};

/// Quantizes a Llama-style model, then generates text with it or measures its quality.
#[derive(Parser)]
struct Options {
    /// A name on the Hugging Face hub, or a folder.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The scheme of the blocks' linear layers: any name in docs/formats.md, or `none`.
    #[arg(long, default_value = "uint4-g32")]
    scheme: String,
    /// The scheme of the embedding and the output head [default: int8-g32, or none with --eval].
    #[arg(long)]
    embedding_scheme: Option<String>,
    /// flex, wgpu, cuda or cpu [default: a real GPU if there is one, else flex].
    #[arg(long)]
    backend: Option<BackendKind>,
    /// How the layers are called [default: explicit on flex, else stock].
    #[arg(long)]
    calls: Option<Calls>,
    /// What to ask the model.
    #[arg(long, default_value = "Explain in a few sentences why the sky is blue.")]
    prompt: String,
    /// How many tokens to generate.
    #[arg(long, default_value_t = 64, value_parser = RangedU64ValueParser::<usize>::new().range(2..1 << 20))]
    tokens: usize,
    /// Measure perplexity and KL divergence on this text instead.
    #[arg(long, value_name = "FILE")]
    eval: Option<PathBuf>,
    /// How many windows of 512 tokens to evaluate.
    #[arg(long, default_value_t = 32, value_parser = RangedU64ValueParser::<usize>::new().range(1..1 << 20))]
    windows: usize,
    /// Print the table of every weight.
    #[arg(long)]
    report: bool,
    /// End with a line of JSON.
    #[arg(long)]
    json: bool,
}

/// What both jobs start from.
struct Job {
    options: Options,
    recipe: Recipe,
    checkpoint: Checkpoint,
    device: Device,
    calls: Calls,
}

fn main() -> ExitCode {
    match run(Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: Options) -> Result<()> {
    let embedding = if options.eval.is_some() { "none" } else { "int8-g32" };
    let recipe = serde_json::from_value(json!({
        "default": options.embedding_scheme.as_deref().unwrap_or(embedding),
        "rules": [{ "pattern": "layers", "scheme": options.scheme }],
    }))?;
    let text = options.eval.as_deref().map(read_text).transpose()?;
    let backend = options.backend.unwrap_or_else(BackendKind::best);
    let calls = if backend == BackendKind::Flex { Calls::Explicit } else { Calls::Stock };
    let job = Job {
        device: backend.device()?,
        checkpoint: Checkpoint::open(&options.model)?,
        calls: options.calls.unwrap_or(calls),
        recipe,
        options,
    };
    println!("{} at {} on {backend}", job.options.model, job.options.scheme);

    let (mut figures, report) = match text {
        Some(text) => job.measure_quality(&text)?,
        None => job.measure_speed()?,
    };
    let (mut blocks, mut embedding) = (report.clone(), report);
    blocks.weights.retain(|weight| weight.name.starts_with("layers."));
    embedding.weights.retain(|weight| weight.kind == LayerKind::Embedding);
    let bits = |report: &Report| {
        if report.bits_per_weight() > 0.0 { report.bits_per_weight() } else { 32.0 }
    };
    let (blocks, embedding) = (bits(&blocks), bits(&embedding));
    println!("{blocks:.2} bits a weight in the blocks, and {embedding:.2} in the embedding");
    if job.options.json {
        figures["bits_per_weight"] = blocks.into();
        figures["embedding_bits_per_weight"] = embedding.into();
        figures["scheme"] = job.options.scheme.into();
        figures["backend"] = backend.to_string().into();
        println!("{figures}");
    }
    Ok(())
}

impl Job {
    fn quantize(&self, model: Llama) -> burn_cubequant::Result<(Llama, Report)> {
        let (model, report) = model.quantize(&self.recipe)?;
        if self.options.report {
            print!("{report}");
        }
        Ok((model, report))
    }

    fn measure_quality(&self, text: &str) -> Result<(Value, Report)> {
        let tokens = self.checkpoint.encode(text)?;
        let float = self.checkpoint.load(WINDOW, &self.device)?;
        let (packed, report) = self.quantize(float.clone())?;
        let quality = evaluate(&float, &packed, &tokens, self.options.windows, self.calls)?;
        println!(
            "perplexity {:.3} in float and {:.3} packed; KL {:.4}",
            quality.float_perplexity, quality.perplexity, quality.kl
        );
        Ok((serde_json::to_value(quality)?, report))
    }

    fn measure_speed(&self) -> Result<(Value, Report)> {
        let Options { prompt, tokens, .. } = &self.options;
        let question = &self.checkpoint.encode_question(prompt)?;
        let run = |model: &Llama| generate(model, &self.checkpoint, question, *tokens, self.calls);
        let idle = memory::in_use(&self.device)?;
        let model = self.checkpoint.load(question.len() + tokens, &self.device)?;
        let float_bytes = memory::in_use(&self.device)?.saturating_sub(idle);
        let float = run(&model)?;
        println!("\n> {prompt}\n\nfloat: {}\n", float.text);

        // What the float run left behind, such as tuned kernels, is not the packed model's.
        let idle = memory::in_use(&self.device)?.saturating_sub(float_bytes);
        let (quantized, heap_rise) = memory::with_heap_rise(|| self.quantize(model));
        let (model, report) = quantized?;
        let bytes = memory::in_use(&self.device)?.saturating_sub(idle);
        let packed = run(&model)?;
        println!("packed: {}\n", packed.text);

        println!("          memory held    tokens/s    prompt tokens/s");
        for (name, bytes, run) in [("float", float_bytes, &float), ("packed", bytes, &packed)] {
            let (megabytes, prompt_rate) = (bytes as f64 / 1e6, run.prompt_tokens_per_second);
            println!(
                "{name:<6}{megabytes:>12.1} MB{:>12.1}{prompt_rate:>19.1}",
                run.tokens_per_second
            );
        }
        let usage: Usage = model.packed_usage().into_values().sum();
        println!(
            "\n{} layer calls ran packed, and {} decoded their weight",
            usage.packed, usage.decoded
        );
        let figures = json!({
            "float_tokens_per_second": float.tokens_per_second,
            "tokens_per_second": packed.tokens_per_second,
            "float_prompt_tokens_per_second": float.prompt_tokens_per_second,
            "prompt_tokens_per_second": packed.prompt_tokens_per_second,
            "float_memory_bytes": float_bytes,
            "memory_bytes": bytes,
            "quantizing_heap_rise_bytes": heap_rise,
            "packed_bytes": report.bytes(),
            "usage": usage,
        });
        Ok((figures, report))
    }
}
