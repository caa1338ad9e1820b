//! Finding a checkpoint's quantization settings, and refusing those that no reader knows.

use std::{collections::BTreeSet, path::Path};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{
    Error, Result,
    files::{disk::read_json, names::is_listed},
};

pub const CONFIG: &str = "config.json";
/// The keys of `config.json` for quantization: transformers', llm-compressor's old one, and MLX's.
pub const CONFIG_KEYS: [&str; 3] = ["quantization_config", "compression_config", "quantization"];
/// The files in which some tools keep their settings, each with the method that it implies.
pub const SETTINGS_FILES: [(&str, &str); 3] = [
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
    ("hf_quant_config.json", "modelopt"),
];
const METHOD: &str = "quant_method";

/// The keys of GPTQ and AWQ that say how codes were chosen, which layers have them, or which kernel
/// is to run them. In turn: AutoGPTQ's and GPTQModel's, AutoAWQ's, transformers' and AutoRound's.
pub const TUNING: &str = "\
    act_group_aware damp_auto_increment damp_percent desc_act fallback foem gptaq hessian lm_head \
    meta model_file_base_name model_name_or_path mse static_groups true_sequential \
    modules_to_not_convert zero_point \
    batch_size block_name_to_quantize cache_block_outputs dataset disable_exllama do_fuse \
    exllama_config fuse_max_seq_len max_input_length model_seqlen modules_in_block_to_quantize \
    module_name_preceding_first_block modules_to_fuse pad_token_id tokenizer use_cuda_fp16 \
    use_exllama \
    act_bits act_data_type act_dynamic act_group_size act_sym amp autoround_version data_type \
    enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input gradient_accumulate_steps \
    iters low_gpu_mem_usage lr minmax_lr model_free nsamples provider quant_block_list \
    scale_dtype seqlen static_attention_dtype static_attention_granularity static_kv_dtype \
    static_kv_granularity to_quant_block_names train_bs";

/// Other spellings of the keys of GPTQ and AWQ.
const SYNONYMS: [(&str, &str); 5] = [
    ("method", METHOD),
    ("w_bit", "bits"),
    ("q_group_size", "group_size"),
    ("checkpoint_format", "format"),
    ("version", "format"),
];

/// The method's name, and its settings.
pub fn find(folder: &Path) -> Result<Option<(String, Value)>> {
    let load = |name: &str| {
        let path = folder.join(name);
        path.exists().then(|| read_json(&path)).transpose()
    };
    let (mut method, mut found) = (None, Vec::new());
    if let Some(settings) = in_config(&load(CONFIG)?.unwrap_or_default()) {
        let has = |key: &str| settings.get(key).is_some();
        let usual = match () {
            () if has("load_in_4bit") => "bitsandbytes",
            () if has("desc_act") => "gptq",
            () if has("quant_algo") || has("producer") => "modelopt",
            () => "mlx",
        };
        let name = method_of(settings, usual);
        if !is_merged(&name) {
            return Ok(Some((name, settings.clone())));
        }
        method = Some(name);
        found.push(settings.clone());
    }
    for (name, usual) in SETTINGS_FILES {
        if let Some(settings) = load(name)? {
            if !is_merged(method.get_or_insert_with(|| method_of(&settings, usual))) {
                return Ok(method.map(|method| (method, settings)));
            }
            found.push(settings);
        }
    }
    method.map(|method| Ok((method, merged(&found)?))).transpose()
}

/// Whether a method's tools spread its settings over several files.
fn is_merged(method: &str) -> bool {
    matches!(method, "gptq" | "awq")
}

/// Whether one of [`CONFIG_KEYS`] holds settings: some float models use `quantization` otherwise.
pub fn is_quantization(key: &str, value: &Value) -> bool {
    key != "quantization" || is_set(&value["bits"]) || is_set(&value[METHOD])
}

fn in_config(config: &Value) -> Option<&Value> {
    [config, &config["text_config"]].into_iter().find_map(|place| {
        CONFIG_KEYS
            .iter()
            .rev()
            .find(|&&key| is_set(&place[key]) && is_quantization(key, &place[key]))
            .map(|&key| &place[key])
    })
}

fn method_of(settings: &Value, usual: &str) -> String {
    let named = settings[METHOD].as_str().or(settings["method"].as_str());
    named.unwrap_or(usual).to_lowercase().replace('_', "-")
}

/// Merges the settings of several files. GPTQModel reads its file and transformers reads
/// `config.json`, so the two must agree.
fn merged(all: &[Value]) -> Result<Value> {
    let mut merged = Map::new();
    for settings in all {
        for (key, value) in other_keys(settings, &[TUNING])? {
            let key = SYNONYMS.iter().find(|pair| pair.0 == key).map_or(key, |pair| pair.1);
            let [first, value] = [&*merged.entry(key).or_insert(value.clone()), value].map(shown);
            if !first.eq_ignore_ascii_case(&value) {
                return Err(Error::malformed(key, "one value", format!("{first} and {value}")));
            }
        }
    }
    Ok(merged.into())
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}

fn shown(value: &Value) -> String {
    format!("`{}`", value.as_str().map_or_else(|| value.to_string(), String::from))
}

/// The settings that are set, and are in none of these lists of keys.
pub fn other_keys<'a>(settings: &'a Value, known: &[&str]) -> Result<Vec<(&'a str, &'a Value)>> {
    if is_set(settings) && !settings.is_object() {
        return Err(Error::malformed(CONFIG_KEYS[0], "settings by name", shown(settings)));
    }
    let is_known = |key: &str| known.iter().any(|list| is_listed(list, key));
    let all = settings.as_object().into_iter().flatten().map(|(key, value)| (&key[..], value));
    Ok(all.filter(|(key, value)| is_set(value) && !is_known(key)).collect())
}

/// Refuses any other key, because it may change what the tensors mean.
pub fn check_keys(settings: &Value, known: &[&str]) -> Result<()> {
    other_keys(settings, known)?.first().map_or(Ok(()), |(key, _)| Err(unknown(key)))
}

pub fn unknown(key: &str) -> Error {
    Error::malformed(CONFIG_KEYS[0], "settings that are implemented", format!("`{key}`"))
}

/// Refuses a setting that is given and is none of `known`, in any letter case.
pub fn check_setting(key: &str, value: Option<&str>, known: &[&str]) -> Result<()> {
    match value.filter(|value| !known.iter().any(|option| option.eq_ignore_ascii_case(value))) {
        Some(value) => Err(Error::malformed(key, known.join(" or "), format!("`{value}`"))),
        None => Ok(()),
    }
}

/// The values of an object or an array.
pub fn members(value: &Value) -> impl Iterator<Item = &Value> {
    let fields = value.as_object().into_iter().flat_map(Map::values);
    fields.chain(value.as_array().into_iter().flatten())
}

/// The values that `key` has for the model, and then for any of its `layers`, each once.
pub fn integers(settings: &Value, layers: &Value, key: &str) -> Result<Vec<i64>> {
    let integer = |part: &Value| match &part[key] {
        // A list is the shape of a block, for a reader that knows of those.
        Value::Null | Value::Array(_) => Ok(None),
        value if value.is_i64() => Ok(value.as_i64()),
        value => Err(Error::malformed(key, "an integer", format!("`{value}`"))),
    };
    let usual = integer(settings)?;
    let mut others = members(layers).map(integer).collect::<Result<BTreeSet<_>>>()?;
    others.remove(&usual);
    Ok([usual].into_iter().chain(others).flatten().collect())
}

pub fn parse_settings<T: DeserializeOwned>(settings: &Value) -> Result<T> {
    T::deserialize(settings).map_err(|error| Error::syntax(CONFIG_KEYS[0], error))
}
