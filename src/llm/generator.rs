//! Feeding one text through a decoder and its cache, with each step replayed.

use std::str::FromStr;

use burn::prelude::*;

use super::decoder::Decoder;
use crate::{
    Error, KvCache, KvStep, Replay, Result, Scheme,
    burn_shims::readback::{ReadBack, wait},
};

/// The tokens of a prompt that are taken at a time, which bounds the memory that it needs.
pub(super) const CHUNK: usize = 512;

/// The schemes of a cache's keys and values. It parses from one name for both, or `KEYS/VALUES`.
#[derive(Debug, Clone, PartialEq)]
pub struct CacheSchemes([Scheme; 2]);

impl FromStr for CacheSchemes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (keys, values) = text.split_once('/').unwrap_or((text, text));
        Ok(Self([keys.parse()?, values.parse()?]))
    }
}

impl Default for CacheSchemes {
    /// `f16`.
    fn default() -> Self {
        Self([Scheme::f16(), Scheme::f16()])
    }
}

type Tokens = Tensor<2, Int>;

/// A [`Decoder`] with the cache of one text. On a GPU each token after the first few is one replay.
///
/// ```
/// use burn::{prelude::*, tensor::DType};
/// use burn_cubequant::llm::{CacheSchemes, Config, Decoder, Generator, Model};
///
/// let config = Config::from_json(r#"{
///     "model_type": "llama", "vocab_size": 100, "hidden_size": 64, "intermediate_size": 128,
///     "num_hidden_layers": 2, "num_attention_heads": 2
/// }"#)?;
/// let decoder = Decoder::new(Model::new(&config, 16, &Device::flex(), DType::F32)?)?;
/// let mut generator = Generator::new(decoder, &CacheSchemes::default())?;
/// let likeliest = [generator.prompt(&[5, 17, 42])?, generator.step()?];
/// assert_eq!(generator.logits(&likeliest[1..])?.len(), 100);
/// assert_eq!(generator.cache.lengths(), [5]);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Debug)]
pub struct Generator {
    /// The text so far. Truncate or clear it to go back.
    pub cache: KvCache,
    pub(super) decoder: Decoder,
    /// Chooses on the device, so that greedy decoding reads back one number a token.
    likeliest: Replay<Decoder, (Tokens, KvStep), Result<Tokens>>,
    logits: Replay<Decoder, (Tokens, KvStep), Result<Tensor<3>>>,
    device: Device,
    /// The token that was chosen last, still on the device.
    chosen: Option<Tokens>,
}

fn last_logits(decoder: &Decoder, (tokens, step): (Tokens, KvStep)) -> Result<Tensor<3>> {
    let is_one = tokens.dims()[1] == 1;
    let hidden = decoder.hidden(tokens, &step)?;
    Ok(decoder.logits(if is_one { hidden } else { hidden.slice(s![.., -1]) }))
}

fn likeliest(decoder: &Decoder, input: (Tokens, KvStep)) -> Result<Tokens> {
    Ok(last_logits(decoder, input)?.argmax(2).squeeze_dim(2))
}

fn no_tokens() -> Error {
    Error::setting("a prompt", "at least one token", "none".into())
}

/// `[1, tokens]`, if the model has each of them.
pub(super) fn token_tensor(tokens: &[u32], vocabulary: usize, device: &Device) -> Result<Tokens> {
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
        let expected = format!("one of the model's {vocabulary}");
        return Err(Error::malformed("a token", expected, token.to_string()));
    }
    Ok(Tensor::from_data(TensorData::new(tokens.to_vec(), [1, tokens.len()]), device))
}

impl Generator {
    /// Reserves the cache, for the model's whole context.
    ///
    /// # Errors
    ///
    /// Those of [`KvCacheConfig::init`](crate::KvCacheConfig::init).
    pub fn new(decoder: Decoder, schemes: &CacheSchemes) -> Result<Self> {
        let (decoder, [keys, values]) = (decoder.valid(), schemes.0.clone());
        let device = decoder.devices().remove(0);
        Ok(Self {
            cache: decoder.cache().with_schemes(keys, values).init(&device)?,
            likeliest: Replay::new(decoder.clone(), likeliest),
            logits: Replay::new(decoder.clone(), last_logits),
            decoder,
            device,
            chosen: None,
        })
    }

    /// Adds these tokens to the text, and gives the likeliest one to follow.
    ///
    /// # Errors
    ///
    /// [`Error::CacheFull`], [`Error::Setting`] for no tokens, and [`Error::Malformed`] for one that
    /// the model lacks. The text is then unchanged.
    pub fn prompt(&mut self, tokens: &[u32]) -> Result<u32> {
        self.chunks(tokens)?.into_iter().try_for_each(|chunk| self.choose_after(chunk))?;
        self.read_chosen()
    }

    /// Adds the token that it gave last, and gives the likeliest one to follow.
    ///
    /// # Errors
    ///
    /// [`Error::CacheFull`], and [`Error::Setting`] before any [`prompt`](Self::prompt).
    pub fn step(&mut self) -> Result<u32> {
        self.choose_after(self.chosen.clone().ok_or_else(no_tokens)?)?;
        self.read_chosen()
    }

    /// Adds these tokens to the text, and gives the next one's logits, as for a
    /// [`Sampler`](super::Sampler).
    ///
    /// # Errors
    ///
    /// Those of [`prompt`](Self::prompt).
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        wait(self.logits_async(tokens))
    }

    /// The same without blocking, as a browser needs.
    ///
    /// # Errors
    ///
    /// Those of [`prompt`](Self::prompt).
    pub async fn logits_async(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let mut logits = None;
        for chunk in self.chunks(tokens)? {
            let step = self.cache.advance(chunk.dims()[1])?;
            logits = Some(self.logits.run((chunk, step))?);
        }
        self.chosen = None;
        logits.ok_or_else(no_tokens)?.read_vec_async().await
    }

    /// How many steps a graph has served.
    pub fn replays(&self) -> u64 {
        self.likeliest.replays() + self.logits.replays()
    }

    /// Checks all the tokens first, so that a refused prompt leaves no part of itself in the cache.
    pub(super) fn chunks(&self, tokens: &[u32]) -> Result<Vec<Tokens>> {
        let (capacity, length) = (self.cache.capacity(), self.cache.lengths()[0]);
        if tokens.is_empty() {
            return Err(no_tokens());
        }
        if tokens.len() > capacity - length {
            return Err(Error::CacheFull { sequence: 0, capacity, length, tokens: tokens.len() });
        }
        let vocabulary = self.decoder.config().vocabulary;
        tokens.chunks(CHUNK).map(|chunk| token_tensor(chunk, vocabulary, &self.device)).collect()
    }

    fn choose_after(&mut self, tokens: Tokens) -> Result<()> {
        let step = self.cache.advance(tokens.dims()[1])?;
        self.chosen = Some(self.likeliest.run((tokens, step))?);
        Ok(())
    }

    fn read_chosen(&self) -> Result<u32> {
        self.chosen.clone().ok_or_else(no_tokens)?.read_scalar()
    }
}
