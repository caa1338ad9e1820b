//! Intel's auto-round, which packs integers as GPTQ or AWQ does, and small floats as compressed-tensors
//! or FP8 does. `extra_config` gives single layers other settings.

use cubequant::Granularity;
use serde_json::Value;

use super::{
    awq, fp8,
    gptq::{self, Packing},
    scaled::{OuterScale, ScaledLayer, group},
    settings::{TUNING, check_keys, check_setting, integers, members},
};
use crate::{Error, Result, files::formats::safetensors::TensorSet};

const LAYER_KEYS: &str = "bits group_size sym";
const KEYS: &str = "backend extra_config packing_format";
/// `float` and `fp` mark a layer that is left in floats.
const DATA_TYPES: &str = "float fp int int_asym int_sym rtn_int_sym opt_rtn_int_sym \
    block_fp8 fp8 fp8_e4m3 fp8_e5m2 fp8_sym mx_fp mx_fp_rceil mx_fp4 mx_fp4_rceil mx_fp4e2m1 \
    mx_fp8 mx_fp8_rceil mx_fp8e4m3 mx_fp8e5m2 nv_fp nv_fp4 nv_fp4_with_static_gs";

pub fn read(tensor_set: &mut TensorSet, settings: &Value) -> Result<()> {
    check_keys(settings, &[LAYER_KEYS, KEYS, TUNING, fp8::KEYS])?;
    let layers = &settings["extra_config"];
    members(layers).try_for_each(|layer| check_keys(layer, &[LAYER_KEYS, TUNING]))?;
    let data_types = Vec::from_iter(DATA_TYPES.split_whitespace());
    for part in members(layers).chain([settings]) {
        check_setting("data_type", part["data_type"].as_str(), &data_types)?;
    }
    let group_sizes = integers(settings, layers, "group_size")?;
    let gptq = |tensor_set: &mut TensorSet, is_v1| {
        let widths = integers(settings, layers, "bits")?;
        let packing =
            Packing { widths, group_sizes: group_sizes.clone(), is_v1, is_asymmetric: false };
        gptq::join_layers(tensor_set, &packing, &[2, 3, 4, 5, 6, 7, 8])
    };
    let format = packing_format(settings);
    let kernels = format.strip_prefix("auto_round").unwrap_or(format).trim_start_matches(':');
    // What follows a second colon names a kernel for the same layout.
    match kernels.split(':').next().unwrap_or_default() {
        "auto_gptq" | "gptq" | "auto" => gptq(tensor_set, true)?,
        "" | "gptqmodel" => gptq(tensor_set, false)?,
        "auto_awq" | "awq" => awq::join_layers(tensor_set, &group_sizes)?,
        "llm_compressor" | "fp8" | "fp8_static" => {}
        _ => {
            let expected = "auto_round, alone or with auto_gptq, gptqmodel, auto_awq, \
                llm_compressor, fp8 or fp8_static";
            return Err(Error::malformed("packing_format", expected, format!("`{format}`")));
        }
    }
    join_floats(tensor_set, settings)
}

/// Early versions named it `backend`.
fn packing_format(settings: &Value) -> &str {
    settings["packing_format"].as_str().or(settings["backend"].as_str()).unwrap_or("auto")
}

fn join_floats(tensor_set: &mut TensorSet, settings: &Value) -> Result<()> {
    let blocks = members(&settings["extra_config"]).chain([settings]).filter_map(|part| {
        let size = part.get("weight_block_size").or(part.get("group_size"))?;
        let sides =
            members(size).chain([size]).filter_map(|side| usize::try_from(side.as_u64()?).ok());
        let sides = Vec::from_iter(sides.filter(|&side| side > 0));
        (!sides.is_empty()).then_some(Granularity::Block(sides))
    });
    let mut blocks = Vec::from_iter(blocks);
    blocks.dedup();
    tensor_set.for_each_layer(".weight_packed", |tensor_set, name| {
        let part = |part: &str| format!("{name}.weight{part}");
        let mut layer = ScaledLayer::take(tensor_set, &part("_packed"), &part("_scale"))?;
        layer.outer_scale =
            tensor_set.take_optional(&part("_global_scale")).map(OuterScale::Divisor);
        layer.name = part("");
        layer.insert(tensor_set, &[&blocks[..], &[group(16), group(32)]].concat())
    })?;
    fp8::join_layers(tensor_set, &blocks)
}
