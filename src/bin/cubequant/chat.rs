//! Talking to a language model.

use std::{
    io::{self, IsTerminal, Write},
    num::NonZeroUsize,
    ops::ControlFlow,
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use burn::tensor::Device;
use burn_cubequant::llm::{
    CacheSchemes, Chat, Decoder, Ending, Generator, Message, Sampler, Sampling,
};

use crate::{fetch::open_model, print};

/// A model's own context can take more memory than its weights.
const USUAL_CONTEXT: usize = 4096;

#[derive(clap::Args)]
pub struct Options {
    /// A GGUF file, a file that `quantize` wrote, a folder, or a name on the Hugging Face hub.
    model: PathBuf,
    /// Answer this one message and exit. With `-`, the whole standard input is the message.
    #[arg(long, short, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Instructions for the whole conversation.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Continue each text with no chat template, as for a base model.
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    /// The most tokens of a reply [default: as many as fit].
    #[arg(long, value_name = "TOKENS")]
    max_tokens: Option<NonZeroUsize>,
    /// The tokens that the model remembers [default: 4096, or its limit if that is less].
    #[arg(long, value_name = "TOKENS")]
    context: Option<usize>,
    /// The scheme of the cached keys and values, or KEYS/VALUES.
    #[arg(long, value_name = "SCHEME", default_value = "f16")]
    kv_cache: CacheSchemes,
    #[command(flatten)]
    sampling: SamplingOptions,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling, whose defaults are the model's own")]
struct SamplingOptions {
    /// Divides the logits. 0 always takes the likeliest token.
    #[arg(long, alias = "temp")]
    temperature: Option<f32>,
    /// Choose among this many of the likeliest tokens. 0 is off.
    #[arg(long)]
    top_k: Option<usize>,
    /// Choose among the fewest tokens whose probabilities sum to this. 1 is off.
    #[arg(long)]
    top_p: Option<f32>,
    /// Drop tokens under this share of the likeliest one's probability. 0 is off.
    #[arg(long)]
    min_p: Option<f32>,
    /// Over 1, makes the tokens that are in the text already less likely.
    #[arg(long, alias = "repeat-penalty")]
    repetition_penalty: Option<f32>,
    /// The same seed gives the same replies [default: a random one].
    #[arg(long)]
    seed: Option<u64>,
}

impl SamplingOptions {
    fn sampler(&self, own: Sampling) -> Result<Sampler> {
        let sampling = Sampling {
            repetition_penalty: self.repetition_penalty.unwrap_or(own.repetition_penalty),
            temperature: self.temperature.unwrap_or(own.temperature),
            top_k: self.top_k.unwrap_or(own.top_k),
            top_p: self.top_p.unwrap_or(own.top_p),
            min_p: self.min_p.unwrap_or(own.min_p),
        };
        Ok(Sampler::new(sampling, self.seed.unwrap_or_else(rand::random))?)
    }
}

pub fn run(options: &Options, device: &Device) -> Result<()> {
    let model = open_model(&options.model)?;
    let (tokenizer, sampler) = (model.tokenizer()?, options.sampling.sampler(model.sampling()?)?);
    ensure!(
        options.raw || tokenizer.has_template(),
        "{} has no chat template; use --raw to have it continue a text",
        options.model.display()
    );
    let context = options.context.unwrap_or(model.config().max_context.min(USUAL_CONTEXT));
    let generator = Generator::new(Decoder::new(model.load(context, device)?)?, &options.kv_cache)?;
    let mut chat = Chat::new(generator, tokenizer, sampler);
    chat.messages.extend(options.system.as_ref().map(Message::system));

    const INPUT: &str = "cannot read the standard input";
    match options.prompt.as_deref() {
        Some("-") => answer(&mut chat, &io::read_to_string(io::stdin()).context(INPUT)?, options),
        Some(message) => answer(&mut chat, message, options),
        None if io::stdin().is_terminal() => converse(&mut chat, options),
        None => io::stdin().lines().try_for_each(|line| match line.context(INPUT)? {
            line if line.trim().is_empty() => Ok(()),
            line => answer(&mut chat, &line, options),
        }),
    }
}

/// At a terminal, a message that is refused does not end the conversation.
fn converse(chat: &mut Chat, options: &Options) -> Result<()> {
    print::aside("Each line is a message. /clear starts over, and /exit or Ctrl-D ends.");
    let mut lines = io::stdin().lines();
    loop {
        write!(io::stderr(), "\n> ")?;
        let Some(line) = lines.next().transpose()? else { return Ok(writeln!(io::stderr())?) };
        match line.trim() {
            "" => {}
            "/exit" => return Ok(()),
            "/clear" => chat.messages.retain(|message| message.role == "system"),
            _ => match answer(chat, &line, options) {
                Err(error) if error.is::<burn_cubequant::Error>() => {
                    print::aside(&format!("error: {error}"));
                }
                result => result?,
            },
        }
    }
}

fn answer(chat: &mut Chat, message: &str, options: &Options) -> Result<()> {
    let (limit, mut written) = (options.max_tokens.map_or(usize::MAX, usize::from), Ok(()));
    let on_text = |text: &str| {
        written = show(text);
        if written.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    };
    let message = message.trim_start_matches('\u{feff}');
    let reply = match options.raw {
        true => chat.complete(message, limit, on_text)?,
        false => chat.reply(message, limit, on_text)?,
    };
    written.and_then(|()| show("\n"))?;
    if reply.forgotten > 0 {
        let count = reply.forgotten;
        print::aside(&format!("note: the oldest {count} messages no longer fit; see --context"));
    }
    if reply.ending == Ending::ContextFull {
        print::aside("note: the reply filled the context; see --context");
    }
    Ok(())
}

/// A model's text may break lines, but not steer the terminal.
fn show(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    for piece in text.split_inclusive(['\n', '\r', '\t']) {
        let body = piece.trim_end_matches(['\n', '\r', '\t']);
        write!(out, "{}{}", print::escaped(body), &piece[body.len()..])?;
    }
    out.flush()
}
