//! The native run that the browser's must equal: `greedy MODEL BACKEND LIMIT PROMPT` prints JSON.

use std::{error::Error, ops::ControlFlow, time::Instant};

use burn_cubequant::{BackendKind, llm::*};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, model, backend, limit, prompt] = &Vec::from_iter(std::env::args())[..] else {
        return Err("expected MODEL BACKEND LIMIT PROMPT".into());
    };
    let (model, device) = (Pretrained::open(model)?, backend.parse::<BackendKind>()?.device()?);
    let decoder = Decoder::new(model.load(model.config().max_context.min(2048), &device)?)?;
    let generator = Generator::new(decoder, &CacheSchemes::default())?;
    let sampler = Sampler::new(Sampling { temperature: 0.0, ..model.sampling()? }, 0)?;
    let mut first_piece = None;
    let reply =
        Chat::new(generator, model.tokenizer()?, sampler).reply(prompt, limit.parse()?, |_| {
            first_piece.get_or_insert_with(Instant::now);
            ControlFlow::Continue(())
        })?;
    let Reply { text, tokens, .. } = reply;
    let speed = first_piece.map(|start| (tokens.len() - 1) as f64 / start.elapsed().as_secs_f64());
    println!(
        "{}",
        serde_json::json!({ "tokens": tokens, "text": text, "tokens_per_second": speed })
    );
    Ok(())
}
