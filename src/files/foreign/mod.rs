//! The quantized checkpoints of Hugging Face's tools. Their codes and scales are moved, never
//! chosen again.

mod awq;
mod bitsandbytes;
mod compressed;
mod fields;
mod gptq;
mod groups;
mod mlx;

use std::path::Path;

use ::safetensors::Dtype;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub(super) use self::fields::{field, pack};
use super::{entry::Entry, plain, pool::Pool, text::read_json};
use crate::{Error, Result};

pub(super) const CONFIG: &str = "config.json";
/// Its keys for the settings: transformers', llm-compressor's old one, and MLX's.
pub(super) const SETTINGS: [&str; 3] =
    ["quantization_config", "compression_config", "quantization"];
/// Older checkpoints keep their settings apart.
pub(super) const OWN_FILES: [(&str, &str); 2] =
    [("quantize_config.json", "gptq"), ("quant_config.json", "awq")];
const METHODS: &str = "compressed-tensors, gptq, awq, mlx or bitsandbytes";

/// A lone file may lie beside any other model's settings, so those count only if it needs some.
pub(super) fn read(mut pool: Pool, folder: &Path, is_model_folder: bool) -> Result<Vec<Entry>> {
    bitsandbytes::read(&mut pool)?;
    let packed = first_packed(&pool);
    let found = if is_model_folder || packed.is_some() { settings(folder)? } else { None };
    let Some((method, settings)) = found else {
        let expected = format!("a {CONFIG} beside the file that says how it is packed");
        let lacking =
            |name: String| Error::malformed("its settings", expected, "none").of_tensor(&name);
        return packed.map_or_else(|| Ok(pool.into_entries()), |name| Err(lacking(name)));
    };
    match &method[..] {
        "compressed-tensors" => compressed::read(&mut pool, parse(settings)?)?,
        "gptq" => gptq::read(&mut pool, &parse(settings)?)?,
        "awq" => awq::read(&mut pool, &parse(settings)?)?,
        "mlx" => mlx::read(&mut pool, &settings)?,
        "bitsandbytes" => {}
        other => return Err(Error::malformed("quant_method", METHODS, format!("`{other}`"))),
    }
    match first_packed(&pool) {
        Some(name) => {
            let expected = format!("that of {method}, which the settings name");
            Err(Error::malformed("its packing", expected, "another").of_tensor(&name))
        }
        None => Ok(pool.into_entries()),
    }
}

/// A tensor whose numbers mean nothing alone.
fn first_packed(pool: &Pool) -> Option<String> {
    let found = pool.raws().find(|raw| {
        let Some((layer, field)) = raw.name.rsplit_once('.') else { return false };
        let has = |field: &str| pool.get(&format!("{layer}.{field}")).is_some();
        match field {
            "qweight" | "weight_packed" => has("scales") || has("weight_scale") || has("qzeros"),
            "weight" if raw.dtype == Dtype::U32 => has("scales"),
            "weight" if !plain::is_float(raw.dtype) => {
                has("weight_scale") || has("weight_scale_inv")
            }
            _ => false,
        }
    });
    found.map(|raw| raw.name.clone())
}

/// The method's name, and its settings.
fn settings(folder: &Path) -> Result<Option<(String, Value)>> {
    let load = |name: &str| {
        let path = folder.join(name);
        path.exists().then(|| read_json(&path)).transpose()
    };
    let config = load(CONFIG)?.unwrap_or_default();
    let places = [&config, &config["text_config"]];
    let mut found =
        places.into_iter().flat_map(|own| SETTINGS.iter().rev().map(move |&key| &own[key]));
    if let Some(settings) = found.find(|settings| settings.is_object()) {
        let method = match settings["quant_method"].as_str() {
            Some(method) => method,
            None if settings.get("load_in_4bit").is_some() => "bitsandbytes",
            None if settings.get("desc_act").is_some() => "gptq",
            None => "mlx",
        };
        return Ok(Some((method.to_lowercase().replace('_', "-"), settings.clone())));
    }
    for (name, method) in OWN_FILES {
        if let Some(settings) = load(name)? {
            return Ok(Some((method.into(), settings)));
        }
    }
    Ok(None)
}

fn parse<T: DeserializeOwned>(settings: Value) -> Result<T> {
    serde_json::from_value(settings).map_err(|error| Error::syntax(SETTINGS[0], error))
}

/// Refuses a setting that is given and is none of `known`, in any letter case.
fn check_setting(key: &str, value: Option<&str>, known: &[&str]) -> Result<()> {
    match value.filter(|value| !known.iter().any(|own| own.eq_ignore_ascii_case(value))) {
        Some(value) => Err(Error::malformed(key, known.join(" or "), format!("`{value}`"))),
        None => Ok(()),
    }
}

/// Runs `join` on the name of each layer that has a tensor with this ending.
fn each_layer(
    pool: &mut Pool,
    suffix: &str,
    join: impl Fn(&mut Pool, &str) -> Result<()>,
) -> Result<()> {
    pool.stems(suffix).iter().try_for_each(|layer| {
        join(pool, layer).map_err(|error| error.of_tensor(&format!("{layer}{suffix}")))
    })
}
