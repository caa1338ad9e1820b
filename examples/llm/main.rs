//! Quantizes a small language model, and runs it beside the float one.

mod evaluate;
mod quantize;
mod speed;

use std::{path::PathBuf, time::Instant};

use anyhow::{Result, ensure};
use burn::tensor::Device;
use burn_cubequant::{
    BackendKind, Checkpoint, TensorInfo,
    llm::{CacheSchemes, Calls, Message, Model, Pretrained, SIDE_FILES, Tokenizer, read_text},
    prelude::*,
};
use clap::{
    Parser,
    builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser},
};
use example_support::memory;
use serde_json::{Value, json};

use crate::{
    evaluate::{WINDOW, evaluate},
    quantize::Methods,
    speed::answer,
};

#[global_allocator]
static HEAP: memory::CountingAllocator = memory::CountingAllocator;

/// Quantizes a language model, then generates text with it or measures its quality.
#[derive(Parser)]
struct Options {
    /// A name on the Hugging Face hub, a folder or a GGUF file.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// The scheme of the blocks' linear layers: any name in docs/formats.md, or `none`.
    #[arg(long, default_value = "uint4-g32")]
    scheme: String,
    /// The scheme of the embedding and the output head [default: int8-g32, or none with --eval].
    #[arg(long)]
    embedding_scheme: Option<String>,
    #[command(flatten)]
    methods: Methods,
    /// Take the model's packed weights from this safetensors file, GGUF file, folder or hub name instead.
    #[arg(long, value_name = "FILE", conflicts_with_all = ["scheme", "embedding_scheme", "save", "report", "method", "budget", "recipe"])]
    load: Option<PathBuf>,
    /// Save the quantized model to this safetensors file.
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// flex, wgpu, cuda or cpu [default: a real GPU if there is one, else flex].
    #[arg(long)]
    backend: Option<BackendKind>,
    /// The scheme of the cached keys and values, or KEYS/VALUES [default: f16, or no cache with --eval].
    #[arg(long, value_name = "SCHEME")]
    kv_cache: Option<CacheSchemes>,
    /// How the layers are called in calibrating and evaluating [default: explicit on flex, else stock].
    #[arg(long, value_parser = calls_parser())]
    calls: Option<Calls>,
    /// On flex, multiply in floats and do not round the layers' inputs to int8.
    #[arg(long)]
    exact: bool,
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
    /// The first position of each window whose prediction is scored. llama.cpp's is 256.
    #[arg(long, default_value_t = 0, value_parser = RangedU64ValueParser::<usize>::new().range(0..WINDOW as u64 - 1))]
    score_from: usize,
    /// Print the table of every weight.
    #[arg(long)]
    report: bool,
    /// End with a line of JSON.
    #[arg(long)]
    json: bool,
}

fn calls_parser() -> impl TypedValueParser<Value = Calls> {
    let names = PossibleValuesParser::new(["stock", "explicit"]);
    names.map(|name| if name == "stock" { Calls::Stock } else { Calls::Explicit })
}

/// What both jobs start from.
struct Job {
    options: Options,
    recipe: Recipe,
    embedding: Option<Scheme>,
    pretrained: Pretrained,
    tokenizer: Tokenizer,
    /// The model with the weights that `--load` names.
    loaded: Option<Pretrained>,
    device: Device,
    calls: Calls,
    started: Instant,
}

fn main() -> Result<()> {
    let (options, started) = (Options::parse(), Instant::now());
    let embedding = if options.eval.is_some() { "none" } else { "int8-g32" };
    let embedding = options.embedding_scheme.clone().unwrap_or(embedding.into());
    let recipe = serde_json::from_value(json!({
        "default": embedding,
        "uniform": true,
        "rules": [{ "pattern": "layers", "scheme": options.scheme }],
    }))?;
    let text = options.eval.as_deref().map(read_text).transpose()?;
    let backend = options.backend.unwrap_or_else(BackendKind::best);
    let calls = if backend == BackendKind::Flex { Calls::Explicit } else { Calls::Stock };
    let is_wanted = |file: &str| SIDE_FILES.contains(&file) || file.ends_with("config.json");
    let find = |name| cubequant_hub::find_with(name, &is_wanted);
    let loaded =
        options.load.as_deref().map(find).transpose()?.map(Checkpoint::open).transpose()?;
    let pretrained = Pretrained::open(find(options.model.as_ref())?)?;
    let job = Job {
        device: backend.device()?,
        loaded: loaded.map(|weights| pretrained.with_weights(weights)).transpose()?,
        tokenizer: pretrained.tokenizer()?,
        pretrained,
        calls: options.calls.unwrap_or(calls),
        recipe,
        started,
        embedding: embedding.parse().ok(),
        options,
    };
    let Options { model, scheme, load, methods, .. } = &job.options;
    let scheme = load.as_ref().map_or(methods.describe(scheme), |file| file.display().to_string());
    println!("{model} at {scheme} on {backend}");

    let (mut figures, tensors) = match text {
        Some(text) => job.measure_quality(&text)?,
        None => job.measure_speed()?,
    };
    let [blocks, embedding] = ["layers.", "embedding."].map(|start| {
        let weights = tensors
            .iter()
            .filter(|tensor| tensor.name.starts_with(start) && tensor.shape.len() > 1);
        let bits: usize = weights.clone().map(|tensor| 8 * tensor.bytes).sum();
        bits as f64
            / weights.map(|tensor| tensor.shape.iter().product::<usize>()).sum::<usize>() as f64
    });
    println!("{blocks:.2} bits a weight in the blocks, and {embedding:.2} in the embedding");
    if job.options.json {
        figures["bits_per_weight"] = blocks.into();
        figures["embedding_bits_per_weight"] = embedding.into();
        figures["scheme"] = scheme.into();
        figures["backend"] = backend.to_string().into();
        println!("{figures}");
    }
    Ok(())
}

fn tensors(model: &Model) -> Result<Vec<TensorInfo>> {
    Ok(Checkpoint::from_model(model, &Default::default())?.tensors().collect())
}

impl Job {
    /// The float model quantized, or what `--load` names in its place.
    fn packed(&self, float: Model, context: usize) -> Result<Model> {
        if let Some(loaded) = &self.loaded {
            drop(float);
            self.device.memory_cleanup();
            return Ok(loaded.load(context, &self.device)?.set_exact_matmul(self.options.exact));
        }
        let (model, report) = self.options.methods.quantize(
            float,
            &self.recipe,
            self.embedding.clone(),
            &self.tokenizer,
            self.calls,
        )?;
        if self.options.report {
            print!("{report}");
        }
        if let Some(path) = &self.options.save {
            let mut file = self.pretrained.checkpoint(&model)?;
            self.pretrained.describe(&mut file)?;
            file.save(path)?;
        }
        Ok(model.set_exact_matmul(self.options.exact))
    }

    fn measure_quality(&self, text: &str) -> Result<(Value, Vec<TensorInfo>)> {
        let Options { windows: count, score_from, .. } = self.options;
        let windows = self.tokenizer.windows(text, WINDOW)?;
        let found = windows.len();
        ensure!(
            found >= count,
            "expected text for {count} windows of {WINDOW} tokens, got {found}; see --windows"
        );
        let float = self.pretrained.load(WINDOW, &self.device)?;
        let start = Instant::now();
        let (packed, heap_rise) = memory::with_heap_rise(|| self.packed(float.clone(), WINDOW));
        let (packed, seconds) = (packed?, start.elapsed().as_secs_f64());
        println!("quantized in {seconds:.0} s, with {:.0} MB more heap", heap_rise as f64 / 1e6);
        let quality = evaluate(
            &float,
            &packed,
            &windows[..count],
            score_from,
            self.calls,
            self.options.kv_cache.as_ref(),
        )?;
        println!(
            "perplexity {:.3} in float and {:.3} packed; KL {:.5}",
            quality.float_perplexity, quality.perplexity, quality.kl
        );
        let mut figures = serde_json::to_value(quality)?;
        figures["quantizing_seconds"] = seconds.into();
        figures["quantizing_heap_rise_bytes"] = heap_rise.into();
        Ok((figures, tensors(&packed)?))
    }

    fn measure_speed(&self) -> Result<(Value, Vec<TensorInfo>)> {
        let Options { prompt, tokens, kv_cache, .. } = &self.options;
        let question = &match self.tokenizer.has_template() {
            true => self.tokenizer.chat(&[Message::user(prompt)])?,
            false => [self.tokenizer.bos().as_slice(), &self.tokenizer.encode(prompt)?].concat(),
        };
        let schemes = &kv_cache.clone().unwrap_or_default();
        let run = |model| answer(model, &self.tokenizer, question, *tokens, schemes);
        let context = (question.len() + tokens).max(self.options.methods.context());
        let load_floats = || self.pretrained.load(context, &self.device);

        let idle = memory::in_use(&self.device)?;
        let model = load_floats()?;
        let float_bytes = memory::in_use(&self.device)?.saturating_sub(idle);
        let (quantized, heap_rise) = memory::with_heap_rise(|| self.packed(model, context));
        let model = quantized?;
        let (bytes, tensors) =
            (memory::in_use(&self.device)?.saturating_sub(idle), tensors(&model)?);
        let packed = run(model)?;
        println!("\n> {prompt}\n\npacked: {}\n", packed.text);
        let float = run(load_floats()?)?;
        println!("float: {}\n", float.text);

        println!("          memory held    tokens/s    prompt tokens/s");
        for (name, bytes, run) in [("packed", bytes, &packed), ("float", float_bytes, &float)] {
            let (megabytes, prompt_rate) = (bytes as f64 / 1e6, run.prompt_tokens_per_second);
            println!(
                "{name:<6}{megabytes:>12.1} MB{:>12.1}{prompt_rate:>19.1}",
                run.tokens_per_second
            );
        }
        let first_token = (packed.first_token_at - self.started).as_secs_f64();
        println!(
            "\nthe first token came after {first_token:.1} s; the cache holds {:.1} MB; steps were {}",
            packed.cache_bytes as f64 / 1e6,
            if packed.is_replayed { "replayed" } else { "called op by op" },
        );
        let figures = json!({
            "float_tokens_per_second": float.tokens_per_second,
            "tokens_per_second": packed.tokens_per_second,
            "float_prompt_tokens_per_second": float.prompt_tokens_per_second,
            "prompt_tokens_per_second": packed.prompt_tokens_per_second,
            "first_token_seconds": first_token,
            "replayed": packed.is_replayed,
            "float_memory_bytes": float_bytes,
            "memory_bytes": bytes,
            "cache_bytes": packed.cache_bytes,
            "quantizing_heap_rise_bytes": heap_rise,
            "packed_bytes": tensors.iter().map(|tensor| tensor.bytes).sum::<usize>(),
        });
        Ok((figures, tensors))
    }
}
