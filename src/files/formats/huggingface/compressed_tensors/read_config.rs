//! compressed-tensors' settings, and which of them a layer may have.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Deserialize;
use serde_json::Value;

use crate::{
    Error, Result,
    files::formats::huggingface::settings::{check_keys, check_setting, members, parse_settings},
};

const FORMATS: [&str; 9] = [
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",
];

/// The known keys: at the top level, in a group, and in a group's `weights`. Those for activations
/// and the KV cache change no weight.
const KEYS: [&str; 3] = [
    "attention_input_activations config_groups format global_compression_ratio ignore \
     kv_cache_scheme provider quant_method quantization_status run_compressed sparsity_config \
     transform_config version",
    "format input_activations output_activations targets weights",
    "actorder block_structure dynamic group_size num_bits observer observer_kwargs scale_dtype \
     strategy symmetric type zp_dtype",
];

#[derive(Deserialize)]
pub struct Settings {
    format: Option<String>,
    #[serde(default)]
    config_groups: BTreeMap<String, Group>,
    quantization_status: Option<String>,
}

#[derive(Deserialize)]
struct Group {
    #[serde(default)]
    targets: Vec<String>,
    format: Option<String>,
    weights: Option<Weights>,
}

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub struct Weights {
    pub num_bits: u8,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub symmetric: Option<bool>,
    pub strategy: Option<String>,
    pub group_size: Option<i64>,
    pub block_structure: Option<[usize; 2]>,
    dynamic: Option<bool>,
}

impl Settings {
    pub fn parse(values: &Value) -> Result<Self> {
        check_keys(values, &[KEYS[0]])?;
        let settings: Self = parse_settings(values)?;
        for group in members(&values["config_groups"]) {
            check_keys(group, &[KEYS[1]])?;
            check_keys(&group["weights"], &[KEYS[2]])?;
        }
        check_setting("format", settings.format.as_deref(), &FORMATS)?;
        for Group { format, weights, .. } in settings.config_groups.values() {
            check_setting("format", format.as_deref(), &FORMATS)?;
            let Some(weights) = weights else { continue };
            check_setting("type", weights.kind.as_deref(), &["int", "float"])?;
            if weights.dynamic == Some(true) {
                return Err(Error::malformed("dynamic", "`false` for weights", "`true`"));
            }
        }
        check_setting("sparsity_config", values["sparsity_config"]["format"].as_str(), &["dense"])?;
        check_transforms(&values["transform_config"])?;
        Ok(settings)
    }

    /// Float weights with scales beside them are final only after compression. Before it,
    /// compressed-tensors fake-quantizes them in each forward pass.
    pub fn check_floats_are_final(&self) -> Result<()> {
        let status = self.quantization_status.as_deref().unwrap_or("initialized");
        check_setting("quantization_status", Some(status), &["compressed", "decompressed"])
    }

    /// Gives the settings that a layer may have. If no target is its exact name, they are all
    /// candidates, because classes and regular expressions are not matched here; its shapes then
    /// decide.
    pub fn candidates<'a>(&'a self) -> impl Fn(&str) -> Vec<&'a Weights> {
        let groups = || self.config_groups.values();
        let all = BTreeSet::from_iter(groups().filter_map(|group| group.weights.as_ref()));
        let mut named = HashMap::new();
        for group in groups() {
            for target in &group.targets {
                named.entry(&target[..]).or_insert(group.weights.as_ref());
            }
        }
        move |layer: &str| match named.get(layer) {
            Some(&weights) => Vec::from_iter(weights),
            None => all.iter().copied().collect(),
        }
    }
}

/// Accepts only transforms that are already multiplied into the weights.
fn check_transforms(transforms: &Value) -> Result<()> {
    check_keys(transforms, &["config_groups"])?;
    for scheme in members(&transforms["config_groups"]) {
        if scheme["requires_grad"] == true {
            let expected = "fixed transforms";
            return Err(Error::malformed("transform_config", expected, "`requires_grad`"));
        }
        for applied in members(&scheme["apply"]) {
            let location = Some(applied["location"].as_str().unwrap_or_default());
            check_setting("transform_config", location, &["weight_input", "weight_output"])?;
        }
    }
    Ok(())
}
