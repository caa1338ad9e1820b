//! A config as GGUF's metadata, in both directions.

use burn::tensor::TensorData;
use cubequant::RotaryPairs;
use serde_json::Value;

use super::{
    Architecture, Biases, Config, Fields, Rope, json,
    rope::{Scaling, checked_divisors, yarn_divisors, yarn_magnitude},
};
use crate::{Checkpoint, Error, Metadata, Result, Stored};

/// The divisors of the rotary frequencies: for any context, a short one and a long one.
pub(crate) const ROPE_TENSORS: [&str; 3] =
    ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];

/// GGUF's keys, after the architecture's name, and the fields of `config.json` that they equal.
const REQUIRED: [(&str, &str); 5] = [
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
];
const OPTIONAL: [(&str, &str); 8] = [
    ("feed_forward_length", "intermediate_size"),
    ("attention.sliding_window_pattern", "sliding_window_pattern"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
];

impl Config {
    /// What llama.cpp would make of this file.
    pub(crate) fn from_gguf(file: &Checkpoint) -> Result<Self> {
        let shape = file.info("token_embd.weight")?.shape;
        let config = read(file, shape.first().copied().unwrap_or(0))?;
        let has = |name: &str| file.0.find(name).is_some();
        let biases = Biases {
            inputs: has("blk.0.attn_q.bias"),
            output: has("blk.0.attn_output.bias"),
            mlp: has("blk.0.ffn_up.bias"),
        };
        Ok(Self { biases, is_tied: !has("output.weight"), ..config })
    }

    /// `general.architecture` and the architecture's own keys. It is public for the benchmarks.
    ///
    /// It is an error if llama.cpp would compute another model from them.
    #[doc(hidden)]
    pub fn gguf_metadata(&self) -> Result<Vec<(String, Metadata)>> {
        let name = self.architecture.gguf_name;
        let own = self.keys().into_iter().map(|(key, value)| (format!("{name}.{key}"), value));
        let first = ("general.architecture".to_owned(), Metadata::from(name));
        let metadata = Vec::from_iter([first].into_iter().chain(own));
        let mut file = Checkpoint::new();
        metadata.iter().for_each(|(key, value)| file.set_metadata(key, value.clone()));
        for (name, values) in self.gguf_tensors() {
            file.insert(name, Stored::Plain(TensorData::from(&values[..])))?;
        }
        match self.difference(&read(&file, self.vocabulary)?) {
            None => Ok(metadata),
            Some(option) => {
                let expected = format!("a value that llama.cpp's `{name}` has");
                Err(Error::malformed(option, expected, "another; GGUF cannot hold this model"))
            }
        }
    }

    /// The `f32` vectors that hold a rope scaling which has no keys.
    pub(crate) fn gguf_tensors(&self) -> Vec<(&'static str, Vec<f32>)> {
        let [any, short_name, long_name] = ROPE_TENSORS;
        let tensors = match &self.rope.scaling {
            _ if !self.architecture.gguf_has_rope_factors => vec![],
            Scaling::Divisors(divisors) => vec![(any, divisors)],
            Scaling::Yarn { divisors, .. } if !is_usual_yarn(&self.rope) => vec![(any, divisors)],
            Scaling::Long { short, long, .. } => vec![(long_name, long), (short_name, short)],
            _ => vec![],
        };
        // A pair that does not rotate has an infinite divisor.
        let narrow = |all: &[f64]| all.iter().map(|divisor| divisor.min(1e30) as f32).collect();
        tensors.into_iter().map(|(name, divisors)| (name, narrow(divisors))).collect()
    }

    /// The longest context in which llama.cpp needs neither a window nor a scaling that it lacks.
    fn gguf_context(&self) -> usize {
        let windows = self.windows.iter().flatten().filter(|_| self.local_rope.is_none());
        let unscaled = match self.rope.scaling {
            Scaling::Dynamic { original, .. } => original,
            _ => self.max_context,
        };
        windows.copied().fold(unscaled, usize::min)
    }

    fn keys(&self) -> Vec<(&'static str, Metadata)> {
        let (size, float) =
            (|value: usize| Metadata::from(value as u32), |value| Metadata::from(value as f32));
        let mut keys = vec![
            ("block_count", size(self.blocks)),
            ("context_length", size(self.gguf_context())),
            ("embedding_length", size(self.width)),
            ("feed_forward_length", size(self.inner)),
            ("vocab_size", size(self.vocabulary)),
            ("attention.head_count", size(self.heads)),
            ("attention.head_count_kv", size(self.key_heads)),
            ("attention.key_length", size(self.head_size)),
            ("attention.value_length", size(self.head_size)),
            ("attention.layer_norm_rms_epsilon", float(self.epsilon)),
            ("rope.dimension_count", size(self.head_size)),
            ("rope.freq_base", float(self.rope.theta)),
        ];
        keys.extend(self.logit_cap.map(|cap| ("final_logit_softcapping", float(cap))));
        if let Some(experts) = &self.experts {
            keys.push(("expert_count", size(experts.count)));
            keys.push(("expert_used_count", size(experts.chosen)));
            keys.push(("expert_feed_forward_length", size(experts.inner)));
        }
        if let Some((rope, window)) =
            self.local_rope.as_ref().zip(self.windows.iter().flatten().next())
        {
            keys.push(("attention.sliding_window", size(*window)));
            keys.push(("rope.freq_base_swa", float(rope.theta)));
            let slides = Vec::from_iter(self.windows.iter().map(Option::is_some));
            if slides.iter().zip(1..).any(|(&slides, number)| slides != (number % 6 != 0)) {
                keys.push(("attention.sliding_window_pattern", slides.into()));
            }
        }
        let mut attention_factor = self.rope.attention_factor;
        let (kind, factor, original) = match self.rope.scaling {
            Scaling::Linear(factor) => (Some("linear"), Some(factor), None),
            Scaling::Yarn { factor, original, .. } if is_usual_yarn(&self.rope) => {
                attention_factor /= yarn_magnitude(factor, 1.0);
                (Some("yarn"), Some(factor), Some(original))
            }
            Scaling::Long { original, .. } => (Some("longrope"), None, Some(original)),
            _ => (None, None, None),
        };
        keys.extend(kind.map(|kind| ("rope.scaling.type", kind.into())));
        keys.extend(factor.map(|factor| ("rope.scaling.factor", float(factor))));
        keys.extend(original.map(|tokens| ("rope.scaling.original_context_length", size(tokens))));
        if attention_factor != 1.0 {
            keys.push(("rope.scaling.attn_factor", float(attention_factor)));
        }
        keys
    }

    /// The first option in which `read` is another model, for texts within its context.
    fn difference(&self, read: &Self) -> Option<&'static str> {
        let is_close = |a: f64, b: f64| (a - b).abs() <= 1e-6 * a.abs() + 1e-20;
        let context = read.max_context;
        let frequencies = |config: &Self, block| {
            let rope = config.ropes().nth(config.rope_index(block)).into_iter();
            let both = |rope: &Rope| [1, context].map(|at| rope.frequencies(self.head_size, at));
            Vec::from_iter(rope.flat_map(both).flatten())
        };
        let rotates_alike = |block| {
            let mut pairs = frequencies(self, block).into_iter().zip(frequencies(read, block));
            pairs.all(|(a, b)| is_close(a, b))
                && is_close(self.score_scale_of(block), read.score_scale_of(block))
        };
        let window = |config: &Self, block| config.window(block).filter(|&window| window < context);
        let [normalizes, is_sparse] = self
            .experts
            .as_ref()
            .map_or([true; 2], |experts| [experts.normalizes, experts.dense_blocks.is_empty()]);
        let alike = [
            ("hidden_act", self.activation == read.activation),
            ("attention_bias", !self.biases.output || self.architecture.gguf_name == "llama"),
            ("query_pre_attn_scalar", is_close(self.score_scale, read.score_scale)),
            ("sliding_window", (0..self.blocks).all(|at| window(self, at) == window(read, at))),
            ("rope_scaling", (0..self.blocks).all(rotates_alike)),
            ("norm_topk_prob", normalizes),
            ("mlp_only_layers or decoder_sparse_step", is_sparse),
        ];
        alike.into_iter().find(|(_, is_alike)| !is_alike).map(|(option, _)| option)
    }
}

/// llama.cpp reads none of YaRN's options for its ramp.
fn is_usual_yarn(rope: &Rope) -> bool {
    let Scaling::Yarn { factor, original, divisors } = &rope.scaling else { return false };
    let usual = yarn_divisors(&Fields::default(), rope.theta, divisors.len(), *factor, *original);
    usual.is_ok_and(|usual| usual == *divisors)
}

fn read(file: &Checkpoint, vocabulary: usize) -> Result<Config> {
    let name = file.metadata("general.architecture").and_then(Metadata::as_str);
    let architecture = Architecture::of_gguf_name(&name.unwrap_or_default())?;
    let prefix = format!("{}.", architecture.gguf_name);
    let own = file.all_metadata().filter_map(|(key, value)| {
        Some((key.strip_prefix(&prefix)?.to_owned(), serde_json::to_value(value).ok()?))
    });
    let keys = Fields(own.collect());
    let mut fields = as_json(&keys, architecture)?;
    fields.set("vocab_size", vocabulary);
    (architecture.gguf_implies)(&mut fields)?;
    let mut config = json::read_as(architecture, fields)?;
    if architecture.gguf_permutes_rotary {
        config.pairs = RotaryPairs::Adjacent;
    }
    if config.experts.is_none() && keys.get::<usize>("expert_count")?.unwrap_or(0) > 0 {
        let expected = format!("none, as `{}` with experts is not implemented", architecture.name);
        return Err(Error::malformed("expert_count", expected, keys.0["expert_count"].to_string()));
    }
    for key in ["attention.value_length", "rope.dimension_count"] {
        if let Some(size) = keys.optional_size(key)?.filter(|&size| size != config.head_size) {
            let expected = format!("the head size, {}", config.head_size);
            return Err(Error::malformed(key, expected, size.to_string()));
        }
    }
    let attention_factor = keys.optional_positive("rope.scaling.attn_factor")?.unwrap_or(1.0);
    for rope in [&mut config.rope].into_iter().chain(&mut config.local_rope) {
        rope.attention_factor *= attention_factor;
    }
    if let Some(scaling) = stored_scaling(file, &keys, &config)? {
        if config.rope.scaling != Scaling::None {
            return Err(Error::malformed("rope.scaling.type", "none beside factors", "another"));
        }
        config.rope.scaling = scaling;
    }
    Ok(config)
}

/// The `config.json` that says what these keys say.
fn as_json(keys: &Fields, architecture: &Architecture) -> Result<Fields> {
    let mut fields = Fields::default();
    fields.set("rope_theta", 10_000.0);
    for (key, field) in REQUIRED {
        fields.set(field, keys.require::<Value>(key)?);
    }
    for (key, field) in OPTIONAL {
        fields.0.extend(keys.get::<Value>(key)?.map(|value| (field.to_owned(), value)));
    }
    let usual_size = keys.size("embedding_length")? / keys.size("attention.head_count")?;
    fields.set("head_dim", keys.optional_size("attention.key_length")?.unwrap_or(usual_size));
    fields.set("num_key_value_heads", keys.optional_size("attention.head_count_kv")?);
    let window = keys.get::<usize>("attention.sliding_window")?;
    fields.set("sliding_window", window.filter(|&window| window > 0));
    if let Ok(Some(slides)) = keys.get::<Vec<bool>>("attention.sliding_window_pattern") {
        let name = |slides| if slides { "sliding_attention" } else { "full_attention" };
        fields.set("layer_types", Value::from_iter(slides.into_iter().map(name)));
    }
    let factor = keys.get::<f64>("rope.scaling.factor")?.or(keys.get("rope.scale_linear")?);
    let kind = keys.get::<String>("rope.scaling.type")?.unwrap_or("linear".into());
    if !["none", "linear", "yarn", "longrope"].contains(&&*kind) {
        let expected = format!("a scaling that `{}` has", architecture.gguf_name);
        return Err(Error::malformed("rope.scaling.type", expected, format!("`{kind}`")));
    }
    if let Some(factor) = factor.filter(|factor| ![0.0, 1.0].contains(factor) && kind != "none") {
        let mut scaling = Fields::default();
        scaling.set("rope_type", if kind == "yarn" { "yarn" } else { "linear" });
        scaling.set("factor", factor);
        if let Some(original) = keys.optional_size("rope.scaling.original_context_length")? {
            scaling.set("original_max_position_embeddings", original);
        }
        fields.set("rope_scaling", scaling.0);
    }
    Ok(fields)
}

/// The scaling that the file holds as tensors, if any.
fn stored_scaling(file: &Checkpoint, keys: &Fields, config: &Config) -> Result<Option<Scaling>> {
    let pairs = config.head_size / 2;
    let [any, short, long] = ROPE_TENSORS.map(|name| -> Result<Option<Vec<f64>>> {
        let Some(entry) = file.0.find(name) else { return Ok(None) };
        let count = entry.shape.iter().product::<usize>().min(pairs + 1);
        let values = file.decoder(name)?.read(0..count)?.iter().map(|&x| f64::from(x)).collect();
        checked_divisors(name, values, pairs).map(Some)
    });
    let original = keys.optional_size("rope.scaling.original_context_length")?;
    Ok(match (any?, short?, long?) {
        (Some(divisors), ..) => Some(Scaling::Divisors(divisors)),
        (_, Some(short), Some(long)) => {
            Some(Scaling::Long { short, long, original: original.unwrap_or(config.max_context) })
        }
        (_, None, None) => None,
        _ => return Err(Error::malformed("LongRoPE's factors", "short and long ones", "one kind")),
    })
}
