//! MLX, whose codes, scales and offsets are laid out as ours are.

use cubequant::{FloatType, Layout, Mapping, ScaleType, Scheme};
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;

use super::settings::{check_keys, check_setting, other_keys, parse_settings, unknown};
use crate::{
    Result,
    files::formats::safetensors::{PackedHeader, TensorSet, Words},
};

const KEYS: &str = "bits group_size mode quant_method";

#[derive(Deserialize)]
struct Settings {
    bits: u8,
    group_size: usize,
    mode: Option<String>,
}

pub fn read(tensor_set: &mut TensorSet, settings: &Value) -> Result<()> {
    // Every other key names a layer, and holds its settings or whether it is quantized.
    for (layer, value) in other_keys(settings, &[KEYS])? {
        let is_layer = tensor_set.get(&format!("{layer}.weight")).is_some();
        match value {
            Value::Bool(is_quantized) if is_layer || !is_quantized => {}
            Value::Object(_) if is_layer || value.get("bits").is_some() => {
                check_keys(value, &[KEYS])?
            }
            _ => return Err(unknown(layer)),
        }
    }
    tensor_set.for_each_layer(".scales", |tensor_set, layer| {
        if tensor_set
            .get(&format!("{layer}.weight"))
            .is_none_or(|weight| weight.dtype != Dtype::U32)
        {
            return Ok(());
        }
        let layer_settings = settings
            .get(layer)
            .filter(|layer_settings| layer_settings.is_object())
            .unwrap_or(settings);
        join(tensor_set, layer, &parse_settings(layer_settings)?)
    })
}

fn join(tensor_set: &mut TensorSet, layer: &str, settings: &Settings) -> Result<()> {
    check_setting("mode", settings.mode.as_deref(), &["affine", "mxfp4", "mxfp8", "nvfp4"])?;
    let mut take = |part: &str| tensor_set.take(&format!("{layer}.{part}"));
    let (weight, scales) = (take("weight")?, take("scales")?);
    let small = match settings.mode.as_deref().map(str::to_lowercase).as_deref() {
        Some("mxfp4") => Some((FloatType::E2M1, ScaleType::E8M0)),
        Some("mxfp8") => Some((FloatType::E4M3, ScaleType::E8M0)),
        Some("nvfp4") => Some((FloatType::E2M1, ScaleType::PlainE4M3)),
        _ => None,
    };
    let (scheme, scales, offsets) = match small {
        Some((float, scale_type)) => {
            (Scheme::float(float).scale_type(scale_type), scales.of_type(&[Dtype::U8])?, None)
        }
        None => {
            let scheme = Scheme::unsigned(settings.bits).mapping(Mapping::Offset);
            let offsets = take("biases")?.of_type(&[scales.dtype])?;
            (scheme.scale_type(scales.scale_type()?), scales, Some(offsets))
        }
    };
    let scheme = scheme.group(settings.group_size).build()?;
    let (mut shape, bits) = (weight.shape.clone(), scheme.bits());
    match shape.last_mut().filter(|words| (32 * **words).is_multiple_of(bits)) {
        Some(last) => *last = 32 * *last / bits,
        None => return Err(weight.wrong_shape(format!("rows of whole {bits}-bit codes"))),
    }
    let layout = Layout::new(&scheme, &shape)?;
    [&scales].into_iter().chain(&offsets).try_for_each(|raw| raw.check_shape(layout.grid()))?;
    tensor_set.insert_packed(PackedHeader::new(weight.name.clone(), layout), move |_, _| {
        let offsets = offsets.as_ref().map(|offsets| offsets.words()).unwrap_or_default();
        Ok(Words {
            codes: weight.words(),
            scales: scales.words(),
            zero_points: offsets,
            ..Words::default()
        })
    });
    Ok(())
}
