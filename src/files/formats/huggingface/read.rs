//! Reading the quantized checkpoints of Hugging Face's tools. Codes and scales are repacked, never
//! chosen again. A setting or a tensor that a reader does not know is refused.

use std::path::Path;

use super::{
    auto_round, awq, bitsandbytes,
    compressed_tensors::read_compressed_tensors,
    fp8, gptq,
    leftovers::{self, ACTIVATION_TENSORS, Leftover},
    mlx, modelopt, mxfp4,
    settings::{self, CONFIG},
};
use crate::{
    Error, Result,
    files::{formats::safetensors::TensorSet, names::is_listed, tensors::Entry},
};

const METHODS: &str =
    "compressed-tensors, gptq, awq, auto-round, fp8, mxfp4, modelopt, mlx or bitsandbytes";
/// The methods that store no scales for activations.
const WEIGHTS_ONLY: &str = "awq bitsandbytes gptq mlx mxfp4";

/// A single file may lie beside another model's settings, so for it they are read only if it has
/// quantized tensors.
pub fn read_huggingface(
    mut tensor_set: TensorSet,
    folder: Option<&Path>,
    is_model_folder: bool,
) -> Result<Vec<Entry>> {
    bitsandbytes::read(&mut tensor_set)?;
    let needs_settings = is_model_folder || leftovers::find(&tensor_set, "").is_some();
    let found = folder.filter(|_| needs_settings).map(settings::find).transpose()?.flatten();
    let (mut expected, mut harmless) = (format!("a {CONFIG} beside the file that explains it"), "");
    if let Some((method, settings)) = &found {
        let read = match &method[..] {
            "compressed-tensors" => read_compressed_tensors,
            "gptq" => gptq::read,
            "awq" => awq::read,
            "auto-round" | "intel/auto-round" => auto_round::read,
            "fp8" if settings.get("autoround_version").is_some() => auto_round::read,
            "fp8" | "mxfp8" | "fbgemm-fp8" => fp8::read,
            "mxfp4" => mxfp4::read,
            "modelopt" | "modelopt-fp4" | "modelopt-fp8" | "modelopt-mixed" => modelopt::read,
            "mlx" => mlx::read,
            "bitsandbytes" => {
                |_: &mut _, settings: &_| settings::check_keys(settings, &[bitsandbytes::KEYS])
            }
            other => return Err(Error::malformed("quant_method", METHODS, format!("`{other}`"))),
        };
        read(&mut tensor_set, settings)?;
        if !is_listed(WEIGHTS_ONLY, method) {
            harmless = ACTIVATION_TENSORS;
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
