//! MLX, whose codes, scales and offsets are laid out as ours are.

use ::safetensors::Dtype;
use cubequant::{FloatType, Layout, Mapping, ScaleType, Scheme};
use serde::Deserialize;
use serde_json::Value;

use super::{
    each_layer,
    settings::{check_keys, check_setting, others, parse, unknown},
};
use crate::{Result, files::pool::Pool};

const KEYS: &str = "bits group_size mode quant_method";

#[derive(Deserialize)]
struct Settings {
    bits: u8,
    group_size: usize,
    mode: Option<String>,
}

pub(super) fn read(pool: &mut Pool, settings: &Value) -> Result<()> {
    // Other keys are layers, each with its own settings or with whether it is quantized.
    for (layer, own) in others(settings, &[KEYS])? {
        let is_layer = pool.get(&format!("{layer}.weight")).is_some();
        match own {
            Value::Bool(is_quantized) if is_layer || !is_quantized => {}
            Value::Object(_) if is_layer || own.get("bits").is_some() => check_keys(own, &[KEYS])?,
            _ => return Err(unknown(layer)),
        }
    }
    each_layer(pool, ".scales", |pool, layer| {
        if pool.get(&format!("{layer}.weight")).is_none_or(|weight| weight.dtype != Dtype::U32) {
            return Ok(());
        }
        let own = settings.get(layer).filter(|own| own.is_object()).unwrap_or(settings);
        join(pool, layer, &parse(own)?)
    })
}

fn join(pool: &mut Pool, layer: &str, settings: &Settings) -> Result<()> {
    check_setting("mode", settings.mode.as_deref(), &["affine", "mxfp4", "mxfp8", "nvfp4"])?;
    let mut take = |part: &str| pool.take(&format!("{layer}.{part}"));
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
        None => return Err(weight.misshapen(format!("rows of whole {bits}-bit codes"))),
    }
    let layout = Layout::new(&scheme, &shape)?;
    [&scales].into_iter().chain(&offsets).try_for_each(|raw| raw.check_shape(layout.grid()))?;
    pool.put(weight.name.clone(), layout, None, move |_, _| {
        let offsets = offsets.as_ref().map(|offsets| offsets.words()).unwrap_or_default();
        Ok((weight.words(), [scales.words(), offsets, Vec::new()]))
    });
    Ok(())
}
