//! The frequencies of a rotary position embedding, under each scaling that transformers has.

use std::f64::consts::TAU;

use super::Fields;
use crate::{Error, Result};

const ORIGINAL: &str = "original_max_position_embeddings";

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Rope {
    pub theta: f64,
    pub scaling: Scaling,
    /// Multiplies the queries and the keys.
    pub attention_factor: f64,
}

/// Each scaling divides the plain frequencies. `original` is the context before it was extended.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Scaling {
    None,
    Linear(f64),
    /// Dynamic NTK, which raises `theta` for a context past the original one.
    Dynamic {
        factor: f64,
        original: usize,
    },
    Yarn {
        factor: f64,
        original: usize,
        divisors: Vec<f64>,
    },
    /// A divisor for each pair, as for Llama 3.
    Divisors(Vec<f64>),
    /// LongRoPE: divisors for a context within the original one, and others for a longer one.
    Long {
        short: Vec<f64>,
        long: Vec<f64>,
        original: usize,
    },
}

impl Rope {
    /// A model's embedding, and that of its sliding blocks if they have their own.
    pub(super) fn read(config: &Fields, head_size: usize) -> Result<(Self, Option<Self>)> {
        // transformers 4 has `rope_scaling`. Version 5 has `rope_parameters`, which may hold an
        // object for each kind of block.
        let all = config.object("rope_parameters")?.unwrap_or_default();
        let [full, sliding] = ["full_attention", "sliding_attention"].map(|key| all.object(key));
        let (full, sliding) = (full?, sliding?);
        let full = config.object("rope_scaling")?.or(full).unwrap_or(all);
        let read = |parameters: Fields, theta_key| {
            let mut inherited = Fields::default();
            inherited.set("rope_theta", config.get::<f64>(theta_key)?);
            inherited.set("partial_rotary_factor", config.get::<f64>("partial_rotary_factor")?);
            let longest = config.size("max_position_embeddings")?;
            inherited.set(ORIGINAL, longest);
            let mut parameters = parameters.or(inherited);
            if let Some(original) = config.optional_size(ORIGINAL)? {
                parameters.set(ORIGINAL, original);
            }
            Self::new(&parameters, head_size / 2, longest)
        };
        let local = match (sliding, config.0.contains_key("rope_local_base_freq")) {
            (sliding, true) => Some(read(sliding.unwrap_or_default(), "rope_local_base_freq")?),
            (sliding, false) => sliding.map(|fields| read(fields, "rope_theta")).transpose()?,
        };
        Ok((read(full, "rope_theta")?, local))
    }

    fn new(fields: &Fields, pairs: usize, longest: usize) -> Result<Self> {
        let kind: Option<String> = fields.get("rope_type")?.or(fields.get("type")?);
        let (theta, original) = (fields.positive("rope_theta")?, fields.size(ORIGINAL)?);
        let part = fields.optional_positive("partial_rotary_factor")?.unwrap_or(1.0);
        if part != 1.0 && kind.as_deref() != Some("proportional") {
            let expected = "1, as no other is implemented";
            return Err(Error::malformed("partial_rotary_factor", expected, part.to_string()));
        }
        let given_factor = fields.optional_positive("factor")?;
        let factor = given_factor.unwrap_or(longest as f64 / original as f64);
        let given_attention = fields.optional_positive("attention_factor")?;
        let (scaling, attention_factor) = match kind.as_deref().unwrap_or("default") {
            "default" => (Scaling::None, 1.0),
            "linear" => (Scaling::Linear(fields.positive("factor")?), 1.0),
            "dynamic" => {
                (Scaling::Dynamic { factor: fields.positive("factor")?, original: longest }, 1.0)
            }
            "llama3" => (Scaling::Divisors(llama3_divisors(fields, theta, pairs, original)?), 1.0),
            "proportional" => {
                let rotated = (part * pairs as f64) as usize;
                let divisor =
                    |pair| if pair < rotated { given_factor.unwrap_or(1.0) } else { f64::INFINITY };
                (Scaling::Divisors((0..pairs).map(divisor).collect()), 1.0)
            }
            "yarn" => {
                let divisors = yarn_divisors(fields, theta, pairs, factor, original)?;
                let usual = match [fields.get("mscale")?, fields.get("mscale_all_dim")?] {
                    [Some(own), Some(all)] if own != 0.0 && all != 0.0 => {
                        yarn_magnitude(factor, own) / yarn_magnitude(factor, all)
                    }
                    _ => yarn_magnitude(factor, 1.0),
                };
                (Scaling::Yarn { factor, original, divisors }, given_attention.unwrap_or(usual))
            }
            "longrope" => {
                let [short, long] = ["short_factor", "long_factor"]
                    .map(|key| checked_divisors(key, fields.require(key)?, pairs));
                let usual = (1.0 + factor.max(1.0).ln() / (original.max(2) as f64).ln()).sqrt();
                let scaling = Scaling::Long { short: short?, long: long?, original };
                (scaling, given_attention.unwrap_or(usual))
            }
            other => {
                let expected = "default, linear, dynamic, yarn, longrope, llama3 or proportional";
                return Err(Error::malformed("rope_type", expected, format!("`{other}`")));
            }
        };
        Ok(Self { theta, scaling, attention_factor })
    }

    /// The context that the scaling was made for, which `max_position_embeddings` may not show.
    pub(super) fn extended_context(&self) -> usize {
        match self.scaling {
            Scaling::Dynamic { factor, original } | Scaling::Yarn { factor, original, .. } => {
                (factor * original as f64) as usize
            }
            _ => 0,
        }
    }

    /// Each pair's angle for one position, in a text of `context` tokens.
    pub fn frequencies(&self, head_size: usize, context: usize) -> Vec<f64> {
        let pairs = head_size / 2;
        let divisor = |pair: usize| match &self.scaling {
            Scaling::None => 1.0,
            Scaling::Linear(factor) => *factor,
            Scaling::Dynamic { factor, original } => {
                let stretch = factor * (context as f64 / *original as f64).max(1.0) - factor + 1.0;
                stretch.powf(pair as f64 / (pairs - 1) as f64)
            }
            Scaling::Long { long, original, .. } if context > *original => long[pair],
            Scaling::Yarn { divisors, .. }
            | Scaling::Divisors(divisors)
            | Scaling::Long { short: divisors, .. } => divisors[pair],
        };
        (0..pairs).map(|pair| plain_frequency(self.theta, pair, pairs) / divisor(pair)).collect()
    }
}

fn plain_frequency(theta: f64, pair: usize, pairs: usize) -> f64 {
    theta.powf(-(pair as f64) / pairs as f64)
}

pub fn checked_divisors(name: &str, divisors: Vec<f64>, pairs: usize) -> Result<Vec<f64>> {
    let actual = match divisors.iter().find(|divisor| divisor.is_nan() || **divisor <= 0.0) {
        Some(bad) => bad.to_string(),
        None if divisors.len() == pairs => return Ok(divisors),
        None => format!("{} of them", divisors.len()),
    };
    Err(Error::malformed(name, format!("{pairs} positive numbers"), actual))
}

/// The divisor of a frequency of which this share is stretched by `factor`.
fn blended(factor: f64, share: f64) -> f64 {
    let share = share.clamp(0.0, 1.0);
    (share / factor + 1.0 - share).recip()
}

/// Slow pairs are stretched and fast ones are kept, by their turns within the original context.
fn llama3_divisors(fields: &Fields, theta: f64, pairs: usize, original: usize) -> Result<Vec<f64>> {
    let [factor, low, high] =
        ["factor", "low_freq_factor", "high_freq_factor"].map(|key| fields.positive(key));
    let (factor, low, high) = (factor?, low?, high?);
    let divisor = |pair| {
        let turns = original as f64 * plain_frequency(theta, pair, pairs) / TAU;
        if turns <= low { factor } else { blended(factor, (high - turns) / (high - low).max(0.0)) }
    };
    Ok((0..pairs).map(divisor).collect())
}

/// The same idea, with a ramp over the pairs' indices.
pub fn yarn_divisors(
    fields: &Fields,
    theta: f64,
    pairs: usize,
    factor: f64,
    original: usize,
) -> Result<Vec<f64>> {
    let pair_with = |key, usual| -> Result<f64> {
        let turns = fields.get::<f64>(key)?.filter(|turns| *turns > 0.0).unwrap_or(usual);
        Ok(pairs as f64 * (original as f64 / (turns * TAU)).ln() / theta.ln())
    };
    let (mut low, mut high) = (pair_with("beta_fast", 32.0)?, pair_with("beta_slow", 1.0)?);
    if fields.get("truncate")?.unwrap_or(true) {
        (low, high) = (low.floor(), high.ceil());
    }
    let (low, high) = (low.max(0.0), high.min((2 * pairs - 1) as f64));
    let span = if low == high { 0.001 } else { high - low };
    Ok((0..pairs).map(|pair| blended(factor, (pair as f64 - low) / span)).collect())
}

pub fn yarn_magnitude(factor: f64, scale: f64) -> f64 {
    1.0 + 0.1 * scale * factor.max(1.0).ln()
}
