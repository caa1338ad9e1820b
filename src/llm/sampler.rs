//! Choosing a token from logits.

use std::collections::HashSet;

use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{Pretrained, fields::Fields};
use crate::{Error, Result};

/// How a token is chosen. The steps apply in the order of the fields, as in transformers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sampling {
    /// Divides the positive logit of each token that is in the text already, and multiplies a
    /// negative one. 1 is off.
    pub repetition_penalty: f32,
    /// Divides the logits. With 0 the likeliest token is taken.
    pub temperature: f32,
    /// Keeps only this many of the likeliest tokens. 0 is off.
    pub top_k: usize,
    /// Keeps the fewest tokens whose probabilities sum to this. 1 is off.
    pub top_p: f32,
    /// Drops tokens under this share of the likeliest one's probability. 0 is off.
    pub min_p: f32,
}

impl Default for Sampling {
    /// llama.cpp's defaults.
    fn default() -> Self {
        Self { repetition_penalty: 1.0, temperature: 0.8, top_k: 40, top_p: 0.95, min_p: 0.05 }
    }
}

impl Pretrained {
    /// The sampling that its authors recommend, with the [default](Sampling::default) where they
    /// are silent.
    ///
    /// # Errors
    ///
    /// [`Error::File`] for a `generation_config.json` that does not parse, and [`Error::Syntax`] for
    /// a setting of the wrong type.
    pub fn sampling(&self) -> Result<Sampling> {
        let mut fields: Fields = self.side_fields("generation_config.json")?;
        for (key, field) in GGUF_SAMPLING {
            if let Some(value) = self.described.metadata(key) {
                fields.set(field, serde_json::json!(value));
            }
        }
        let usual = Sampling::default();
        let number = |key, usual: f32| Ok::<_, Error>(fields.get(key)?.unwrap_or(usual));
        let is_greedy = fields.get("do_sample")? == Some(false);
        Ok(Sampling {
            repetition_penalty: number("repetition_penalty", usual.repetition_penalty)?,
            temperature: if is_greedy { 0.0 } else { number("temperature", usual.temperature)? },
            // Some give -1 for off.
            top_k: number("top_k", usual.top_k as f32)? as usize,
            top_p: number("top_p", usual.top_p)?,
            min_p: number("min_p", usual.min_p)?,
        })
    }
}

/// GGUF's keys, and the fields of `generation_config.json` that they equal.
pub(super) const GGUF_SAMPLING: [(&str, &str); 5] = [
    ("general.sampling.penalty_repeat", "repetition_penalty"),
    ("general.sampling.temp", "temperature"),
    ("general.sampling.top_k", "top_k"),
    ("general.sampling.top_p", "top_p"),
    ("general.sampling.min_p", "min_p"),
];

/// Draws tokens from logits.
///
/// ```
/// use burn_cubequant::llm::{Sampler, Sampling};
///
/// let mut sampler = Sampler::new(Sampling { top_k: 2, ..Sampling::default() }, 7)?;
/// assert!([0, 2].contains(&sampler.choose(&[1.0, 0.5, 1.1], &[])?));
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Debug)]
pub struct Sampler {
    sampling: Sampling,
    random: StdRng,
}

impl Sampler {
    /// The same seed gives the same draws.
    ///
    /// # Errors
    ///
    /// [`Error::Setting`] for an option that is out of its range.
    pub fn new(sampling: Sampling, seed: u64) -> Result<Self> {
        let Sampling { repetition_penalty, temperature, top_p, min_p, .. } = sampling;
        let ranges = [
            ("repetition penalty", repetition_penalty, f32::MIN_POSITIVE..=f32::MAX, "over 0"),
            ("temperature", temperature, 0.0..=f32::MAX, "0 or more"),
            ("top-p", top_p, 0.0..=1.0, "0 to 1"),
            ("min-p", min_p, 0.0..=1.0, "0 to 1"),
        ];
        match ranges.into_iter().find(|(_, value, range, _)| !range.contains(value)) {
            Some((name, value, _, range)) => Err(Error::setting(name, range, value.to_string())),
            None => Ok(Self { sampling, random: StdRng::seed_from_u64(seed) }),
        }
    }

    /// The token to follow `text`, whose last position has these logits.
    ///
    /// # Errors
    ///
    /// [`Error::Setting`] for logits with a NaN, or with no finite largest one.
    pub fn choose(&mut self, logits: &[f32], text: &[u32]) -> Result<u32> {
        let Sampling { repetition_penalty, temperature, top_k, top_p, min_p } = self.sampling;
        let mut tokens = Vec::from_iter(logits.iter().map(|&logit| f64::from(logit)).zip(0u32..));
        if repetition_penalty != 1.0 {
            for token in HashSet::<&u32>::from_iter(text) {
                let Some((logit, _)) = tokens.get_mut(*token as usize) else { continue };
                *logit *= f64::from(repetition_penalty).powf(-logit.signum());
            }
        }
        let kept = if temperature == 0.0 { 1 } else { top_k };
        let likelier = |a: &(f64, u32), b: &(f64, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        if (1..tokens.len()).contains(&kept) {
            tokens.select_nth_unstable_by(kept, likelier);
            tokens.truncate(kept);
        }
        tokens.sort_unstable_by(likelier);
        let is_sound =
            |first: &(f64, u32)| first.0.is_finite() && !logits.iter().any(|x| x.is_nan());
        let Some((largest, likeliest)) = tokens.first().copied().filter(is_sound) else {
            return Err(Error::setting("the logits", "finite values", "NaN or an infinity".into()));
        };
        if tokens.len() == 1 {
            return Ok(likeliest);
        }
        // Each weight is a share of the likeliest token's probability.
        let weight = |&(logit, _): &(f64, u32)| ((logit - largest) / f64::from(temperature)).exp();
        let enough = f64::from(top_p) * tokens.iter().map(weight).sum::<f64>();
        let mut sums = vec![1.0];
        for weight in tokens[1..].iter().map(weight).take_while(|&share| share >= f64::from(min_p))
        {
            match sums[sums.len() - 1] {
                sum if sum < enough => sums.push(sum + weight),
                _ => break,
            }
        }
        let draw = self.random.random_range(0.0..sums[sums.len() - 1]);
        Ok(tokens[sums.partition_point(|&sum| sum <= draw)].1)
    }
}
