//! Reading transformers' `config.json`.

use cubequant::{Activation, RotaryPairs};
use serde_json::Value;

use super::{Architecture, Biases, Config, ExpertsConfig, Fields, Rope};
use crate::{Error, Result};

const COMMON_DEFAULTS: &str =
    r#"{"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000}"#;

/// Each would change the model's output, so it must be off.
const LACKING: [&str; 2] = ["attn_logit_softcapping", "use_bidirectional_attention"];

/// transformers ignores each of these in an architecture that does not have it.
const OPTIONS: [&str; 7] = [
    "attention_bias",
    "final_logit_softcapping",
    "hidden_activation",
    "mlp_bias",
    "num_experts",
    "query_pre_attn_scalar",
    "rope_local_base_freq",
];

const MAX_BLOCKS: usize = 1024;
const MAX_HEAD_SIZE: usize = 1024;

pub fn read(fields: Fields) -> Result<Config> {
    let name: String = fields.require("model_type")?;
    let architecture = Architecture::of_model_type(&name)?;
    if architecture.name == name {
        return read_as(architecture, fields);
    }
    let mut text = fields.object("text_config")?.unwrap_or_default();
    if let Some(is_tied) = fields.get::<bool>("tie_word_embeddings")? {
        text.set("tie_word_embeddings", is_tied);
    }
    read_as(architecture, text)
}

pub fn read_as(architecture: &'static Architecture, mut fields: Fields) -> Result<Config> {
    for key in LACKING {
        if let Some(value) = fields.get::<Value>(key)?.filter(|value| *value != false) {
            let expected = "it to be off, as it is not implemented";
            return Err(Error::malformed(key, expected, value.to_string()));
        }
    }
    // transformers 5 saves this name.
    if let Some(count) = fields.0.remove("num_local_experts") {
        fields.set("num_experts", count);
    }
    fields.0.retain(|key, _| !OPTIONS.contains(&&**key) || architecture.options.contains(&&**key));
    let fields =
        &fields.or(Fields::parse(architecture.defaults)?).or(Fields::parse(COMMON_DEFAULTS)?);

    let (width, heads) = (fields.size("hidden_size")?, fields.size("num_attention_heads")?);
    let key_heads = fields.optional_size("num_key_value_heads")?.unwrap_or(heads);
    if !heads.is_multiple_of(key_heads) {
        let expected = format!("a divisor of the {heads} query heads");
        return Err(Error::malformed("num_key_value_heads", expected, key_heads.to_string()));
    }
    let head_size = fields.optional_size("head_dim")?.unwrap_or(width / heads);
    if !(4..=MAX_HEAD_SIZE).contains(&head_size) || !head_size.is_multiple_of(2) {
        let expected = format!("an even number from 4 to {MAX_HEAD_SIZE}");
        return Err(Error::malformed("head_dim", expected, head_size.to_string()));
    }
    let blocks = fields.size_within("num_hidden_layers", MAX_BLOCKS)?;
    let window = |block| match (architecture.slides)(fields, block)? {
        true => fields.optional_size("sliding_window"),
        false => Ok(None),
    };
    let (rope, local_rope) = Rope::read(fields, head_size)?;
    let score_scalar = fields.optional_positive("query_pre_attn_scalar")?;
    let has_biases = fields.is_on("attention_bias")?;
    Ok(Config {
        architecture,
        vocabulary: fields.size("vocab_size")?,
        width,
        inner: fields.size("intermediate_size")?,
        blocks,
        heads,
        key_heads,
        head_size,
        max_context: fields.size("max_position_embeddings")?.max(rope.extended_context()),
        is_tied: fields.is_on("tie_word_embeddings")?,
        experts: experts(fields, blocks)?,
        epsilon: fields.positive("rms_norm_eps")?,
        activation: activation(fields)?,
        biases: Biases {
            inputs: has_biases || architecture.has_input_biases,
            output: has_biases,
            mlp: fields.is_on("mlp_bias")?,
        },
        score_scale: score_scalar.unwrap_or(head_size as f64).sqrt().recip(),
        logit_cap: fields.optional_positive("final_logit_softcapping")?,
        windows: (0..blocks).map(window).collect::<Result<_>>()?,
        rope,
        local_rope,
        pairs: RotaryPairs::Halves,
    })
}

fn activation(fields: &Fields) -> Result<Activation> {
    let key =
        if fields.0.contains_key("hidden_activation") { "hidden_activation" } else { "hidden_act" };
    match &*fields.require::<String>(key)? {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanh),
        "relu" => Ok(Activation::Relu),
        other => {
            let expected = "silu, gelu, gelu_pytorch_tanh or relu";
            Err(Error::malformed(key, expected, format!("`{other}`")))
        }
    }
}

fn experts(fields: &Fields, blocks: usize) -> Result<Option<ExpertsConfig>> {
    if fields.get::<usize>("num_experts")?.unwrap_or(0) == 0 {
        return Ok(None);
    }
    let count = fields.size_within("num_experts", 1 << 14)?;
    let step = fields.optional_size("decoder_sparse_step")?.unwrap_or(1);
    let listed: Vec<usize> = fields.get("mlp_only_layers")?.unwrap_or_default();
    let is_dense = |block: &usize| listed.contains(block) || !(block + 1).is_multiple_of(step);
    Ok(Some(ExpertsConfig {
        count,
        chosen: fields.size_within("num_experts_per_tok", count)?,
        inner: fields.size("moe_intermediate_size")?,
        normalizes: fields.is_on("norm_topk_prob")?,
        dense_blocks: (0..blocks).filter(is_dense).collect(),
    }))
}
