//! Greedy generation, with each step replayed.

use std::str::FromStr;

use anyhow::{Context, Result};
use burn::prelude::*;
use burn_cubequant::{KvCache, KvStep, Replay, Scheme};

use super::decoder::Decoder;

/// The tokens of a prompt that are taken at a time, which bounds the memory that it needs.
const CHUNK: usize = 512;

/// One scheme for keys and values, or `KEYS/VALUES`.
#[derive(Clone)]
pub struct CacheSchemes([Scheme; 2]);

impl FromStr for CacheSchemes {
    type Err = burn_cubequant::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (keys, values) = text.split_once('/').unwrap_or((text, text));
        Ok(Self([keys.parse()?, values.parse()?]))
    }
}

impl Default for CacheSchemes {
    fn default() -> Self {
        Self([Scheme::f16(), Scheme::f16()])
    }
}

impl CacheSchemes {
    pub fn cache(&self, model: &Decoder) -> burn_cubequant::Result<KvCache> {
        let [keys, values] = self.0.clone();
        model.cache().with_schemes(keys, values).init(&model.devices()[0])
    }
}

type Tokens = Tensor<2, Int>;

pub struct Generator {
    step: Replay<Decoder, (Tokens, KvStep), burn_cubequant::Result<Tokens>>,
    pub cache: KvCache,
    device: Device,
    /// The token that was chosen last, still on the device.
    chosen: Option<Tokens>,
}

impl Generator {
    pub fn new(model: Decoder, schemes: &CacheSchemes) -> Result<Self> {
        let (cache, device) = (schemes.cache(&model)?, model.devices()[0].clone());
        Ok(Self { step: Replay::new(model, Decoder::next_token), cache, device, chosen: None })
    }

    /// Adds these tokens to the text, and chooses the next.
    pub fn prompt(&mut self, tokens: &[u32]) -> Result<u32> {
        for chunk in tokens.chunks(CHUNK) {
            self.feed(Tensor::from_data(
                TensorData::new(chunk.to_vec(), [1, chunk.len()]),
                &self.device,
            ))?;
        }
        Ok(self.chosen()?.try_into_scalar()?)
    }

    /// Adds the token that was chosen last, and chooses the next.
    pub fn step(&mut self) -> Result<u32> {
        self.feed(self.chosen()?)?;
        Ok(self.chosen()?.try_into_scalar()?)
    }

    /// How many steps a graph has served.
    pub fn replays(&self) -> u64 {
        self.step.replays()
    }

    fn feed(&mut self, tokens: Tokens) -> Result<()> {
        let step = self.cache.advance(tokens.dims()[1])?;
        self.chosen = Some(self.step.run((tokens, step))?);
        Ok(())
    }

    fn chosen(&self) -> Result<Tokens> {
        self.chosen.clone().context("expected a prompt, got no tokens")
    }
}
