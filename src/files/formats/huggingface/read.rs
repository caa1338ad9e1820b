//! Reading the quantized checkpoints of Hugging Face's tools. Codes and scales are repacked, never
//! chosen again. A setting or a tensor that a reader does not know is refused.

use std::path::Path;

use super::{
    awq, bitsandbytes,
    compressed_tensors::{ACTIVATION_TENSORS, read_compressed_tensors},
    gptq,
    leftovers::{self, Leftover},
    mlx,
    settings::{self, CONFIG},
};
use crate::{
    Error, Result,
    files::{formats::safetensors::TensorSet, tensors::Entry},
};

const METHODS: &str = "compressed-tensors, gptq, awq, mlx or bitsandbytes";

/// A single file may lie beside another model's settings, so for it they are read only if it has
/// quantized tensors.
pub fn read_huggingface(
    mut tensor_set: TensorSet,
    folder: &Path,
    is_model_folder: bool,
) -> Result<Vec<Entry>> {
    bitsandbytes::read(&mut tensor_set)?;
    let needs_settings = is_model_folder || leftovers::find(&tensor_set, "").is_some();
    let found = if needs_settings { settings::find(folder)? } else { None };
    let (mut expected, mut harmless) = (format!("a {CONFIG} beside the file that explains it"), "");
    if let Some((method, settings)) = &found {
        match &method[..] {
            "compressed-tensors" => {
                read_compressed_tensors(&mut tensor_set, settings)?;
                harmless = ACTIVATION_TENSORS;
            }
            "gptq" => gptq::read(&mut tensor_set, settings)?,
            "awq" => awq::read(&mut tensor_set, settings)?,
            "mlx" => mlx::read(&mut tensor_set, settings)?,
            "bitsandbytes" => settings::check_keys(settings, &[bitsandbytes::KEYS])?,
            other => return Err(Error::malformed("quant_method", METHODS, format!("`{other}`"))),
        }
        expected = format!("only the tensors of {method}, which the settings name");
    }
    let Some(Leftover { name, codes }) = leftovers::find(&tensor_set, harmless) else {
        return Ok(tensor_set.into_entries());
    };
    let whole = codes.map_or("a quantized layer".into(), |codes| format!("`{codes}`"));
    let actual = format!("an unknown part of {whole}");
    Err(Error::malformed("its quantization", expected, actual).of_tensor(name))
}
