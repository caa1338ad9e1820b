//! The quantized checkpoints of Hugging Face's tools. Their codes and scales are moved, never
//! chosen again. A setting or a tensor that a reader does not know is refused.

mod awq;
mod bitsandbytes;
mod compressed;
mod fields;
mod gptq;
mod groups;
mod leftovers;
mod mlx;
mod settings;

use std::path::Path;

pub(super) use self::fields::{field, pack};
use self::leftovers::Leftover;
use super::{entry::Entry, pool::Pool};
use crate::{Error, Result};

pub(super) const CONFIG: &str = "config.json";
/// Its keys for the settings: transformers', llm-compressor's old one, and MLX's.
pub(super) const SETTINGS: [&str; 3] =
    ["quantization_config", "compression_config", "quantization"];
/// Some tools keep their settings apart.
pub(super) const OWN_FILES: [(&str, &str); 3] = [
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
    ("hf_quant_config.json", "modelopt"),
];
const METHODS: &str = "compressed-tensors, gptq, awq, mlx or bitsandbytes";

/// A lone file may lie beside any other model's settings, so those count only if it needs some.
pub(super) fn read(mut pool: Pool, folder: &Path, is_model_folder: bool) -> Result<Vec<Entry>> {
    bitsandbytes::read(&mut pool)?;
    let needs_settings = is_model_folder || leftovers::find(&pool, "").is_some();
    let found = if needs_settings { settings::find(folder)? } else { None };
    let (mut expected, mut harmless) = (format!("a {CONFIG} beside the file that explains it"), "");
    if let Some((method, settings)) = &found {
        match &method[..] {
            "compressed-tensors" => {
                compressed::read(&mut pool, settings)?;
                harmless = compressed::ACTIVATIONS;
            }
            "gptq" => gptq::read(&mut pool, settings)?,
            "awq" => awq::read(&mut pool, settings)?,
            "mlx" => mlx::read(&mut pool, settings)?,
            "bitsandbytes" => settings::check_keys(settings, &[bitsandbytes::KEYS])?,
            other => return Err(Error::malformed("quant_method", METHODS, format!("`{other}`"))),
        }
        expected = format!("only the tensors of {method}, which the settings name");
    }
    let Some(Leftover { name, codes }) = leftovers::find(&pool, harmless) else {
        return Ok(pool.into_entries());
    };
    let whole = codes.map_or("a quantized layer".into(), |codes| format!("`{codes}`"));
    let actual = format!("an unknown part of {whole}");
    Err(Error::malformed("its quantization", expected, actual).of_tensor(name))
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
