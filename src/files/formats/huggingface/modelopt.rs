//! NVIDIA's Model Optimizer, whose settings are in `config.json`, in `hf_quant_config.json` or in both.
//! They must name only algorithms that are implemented. A layer's own types then tell which it has.

use cubequant::{FloatType, Granularity};
use safetensors::Dtype;
use serde_json::Value;

use super::{
    scaled::{Element, OuterScale, ScaledLayer, group},
    settings::{check_keys, check_setting, integers, members},
};
use crate::{Error, Result, files::formats::safetensors::TensorSet};

/// `config_groups` repeats `quant_algo` for other loaders. The KV cache's settings change no weight.
pub const KEYS: &str = "config_groups exclude_modules group_size has_zero_point ignore \
    kv_cache_deployment_supported kv_cache_quant_algo kv_cache_quantized_layers \
    kv_cache_schema_version kv_cache_scheme moe_quant_algo pre_quant_scale producer quant_algo \
    quant_library quant_method quantization quantized_layers";
const ALGORITHMS: [&str; 15] = [
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "NVFP4",
    "NVFP4_AWQ",
    "W4A16_NVFP4",
    "W4A8_NVFP4_FP8",
    "MXFP8",
    "MXFP4",
    "W4A16_MXFP4",
    "W4A8_MXFP4_FP8",
    "W8A16",
    "W8A8_SQ_PER_CHANNEL",
    "W4A16_AWQ",
    "MIXED_PRECISION",
];

pub fn is_described(settings: &Value) -> bool {
    settings.get("quant_algo").is_some() || settings["producer"]["name"] == "modelopt"
}

pub fn read(tensor_set: &mut TensorSet, settings: &Value) -> Result<()> {
    check_keys(settings, &[KEYS])?;
    join_layers(tensor_set, settings)
}

pub fn join_layers(tensor_set: &mut TensorSet, top: &Value) -> Result<()> {
    // `hf_quant_config.json` has them one level down.
    check_keys(&top["quantization"], &[KEYS])?;
    let settings = top.get("quantization").filter(|inner| inner.is_object()).unwrap_or(top);
    let layers = &settings["quantized_layers"];
    members(layers).try_for_each(|layer| check_keys(layer, &[KEYS]))?;
    for part in members(layers).chain([settings]) {
        for key in ["quant_algo", "moe_quant_algo"] {
            check_setting(key, part[key].as_str(), &ALGORITHMS)?;
        }
        if part["has_zero_point"] == true {
            return Err(Error::malformed("has_zero_point", "`false`", "`true`"));
        }
    }
    let mut sizes = integers(settings, layers, "group_size")?;
    // Older versions state the size only within the groups, or leave it to the algorithm.
    sizes.extend(
        members(&top["config_groups"]).filter_map(|group| group["weights"]["group_size"].as_i64()),
    );
    let sizes = Vec::from_iter(
        sizes.into_iter().filter_map(|size| usize::try_from(size).ok()).filter(|&size| size > 0),
    );
    tensor_set.for_each_layer(".weight_scale", |tensor_set, layer| join(tensor_set, layer, &sizes))
}

fn join(tensor_set: &mut TensorSet, name: &str, sizes: &[usize]) -> Result<()> {
    let part = |part: &str| format!("{name}.{part}");
    let mut layer = ScaledLayer::take(tensor_set, &part("weight"), &part("weight_scale"))?;
    layer.codes.matrix()?;
    layer.outer_scale = tensor_set.take_optional(&part("weight_scale_2")).map(OuterScale::Factor);
    // AWQ and SmoothQuant multiply the layer's inputs by these.
    let factors = tensor_set.take_optional(&part("pre_quant_scale")).map(|raw| raw.floats());
    layer.input_scales = factors.transpose()?.map(|all| all.into_iter().map(f32::recip).collect());

    let sizes = |usual: usize| sizes.iter().copied().chain([usual]);
    let candidates = match (layer.element, layer.scales.dtype) {
        (_, Dtype::U8 | Dtype::F8_E8M0) => vec![group(32)],
        (Element::Float(FloatType::E2M1), Dtype::F8_E4M3) => sizes(16).map(group).collect(),
        (Element::Float(FloatType::E2M1), _) => {
            layer.element = Element::Int4;
            sizes(128).map(group).collect()
        }
        _ => {
            let blocks = sizes(128).map(|size| Granularity::Block(vec![size, size]));
            [Granularity::Tensor, Granularity::Axis(0)].into_iter().chain(blocks).collect()
        }
    };
    layer.insert(tensor_set, &candidates)
}
