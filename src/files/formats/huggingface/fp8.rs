//! FP8 as DeepSeek, Qwen, transformers and vLLM store it: a scale for the tensor, for each row or for
//! each block. Despite its name, `weight_scale_inv` multiplies the codes.

use cubequant::{FloatType, Granularity};
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;

use super::{
    modelopt,
    scaled::{Element, ScaledLayer, group},
    settings::{check_keys, check_setting, parse_settings},
};
use crate::{Result, files::formats::safetensors::TensorSet};

/// Beside `weight_block_size`, these are for activations, say which layers have codes, or repeat
/// the types of the tensors.
pub const KEYS: &str = "activation_scale_ub activation_scheme dequantize expert_dtype fmt \
    ignored_layers kv_cache_scheme modules_to_convert modules_to_not_convert quant_method \
    scale_fmt weight_block_size";
/// The block of the MX formats, which some FP8 models use for their experts.
const MX_GROUP: usize = 32;

#[derive(Deserialize)]
struct Settings {
    weight_block_size: Option<[usize; 2]>,
    fmt: Option<String>,
    scale_fmt: Option<String>,
}

pub fn read(tensor_set: &mut TensorSet, settings: &Value) -> Result<()> {
    // ModelOpt adds its settings to these when it converts some layers of an FP8 model.
    let is_mixed = modelopt::is_described(settings);
    check_keys(settings, &[KEYS, if is_mixed { modelopt::KEYS } else { "" }])?;
    let Settings { weight_block_size, fmt, scale_fmt } = parse_settings(settings)?;
    check_setting("fmt", fmt.as_deref(), &["e4m3", "e5m2", "float8_e4m3fn"])?;
    check_setting("scale_fmt", scale_fmt.as_deref(), &["float", "ue8m0"])?;
    if is_mixed {
        modelopt::join_layers(tensor_set, settings)?;
    }
    join_layers(
        tensor_set,
        &Vec::from_iter(weight_block_size.map(|block| Granularity::Block(block.into()))),
    )
}

/// Each layer has one of `blocks`, or else a scale for the tensor or for each row.
pub fn join_layers(tensor_set: &mut TensorSet, blocks: &[Granularity]) -> Result<()> {
    let join = |tensor_set: &mut TensorSet, codes: &str, scales: &str| {
        let mut layer = ScaledLayer::take(tensor_set, codes, scales)?;
        let is_power = matches!(layer.scales.dtype, Dtype::U8 | Dtype::F8_E8M0);
        if layer.element == Element::Int8 {
            // DeepSeek-V4's experts have pairs of 4-bit floats in signed bytes.
            layer.element = Element::Float(FloatType::E2M1);
        }
        let mut candidates = [blocks, &[Granularity::Tensor, Granularity::Axis(0)]].concat();
        if layer.element == Element::Float(FloatType::E2M1) {
            candidates.clear();
        }
        if is_power || candidates.is_empty() {
            candidates.push(group(MX_GROUP));
        }
        layer.insert(tensor_set, &candidates)
    };
    // The codes are `LAYER.weight`, or a stack of experts such as `experts.down_proj`.
    tensor_set.for_each_layer("_scale_inv", |tensor_set, codes| {
        join(tensor_set, codes, &format!("{codes}_scale_inv"))
    })?;
    [".weight_scale", ".qscale_weight", ".scale"].into_iter().try_for_each(|suffix| {
        tensor_set.for_each_layer(suffix, |tensor_set, layer| {
            let codes = format!("{layer}.weight");
            // Norms and routers have parameters named `scale` too.
            let has_codes = tensor_set.get(&codes).is_some_and(|raw| Element::of(raw).is_ok());
            if has_codes { join(tensor_set, &codes, &format!("{layer}{suffix}")) } else { Ok(()) }
        })
    })
}
