//! gpt-oss's experts in MXFP4: `NAME_blocks`, with 16 bytes for each block, and `NAME_scales`.

use std::sync::Arc;

use safetensors::Dtype;
use serde_json::Value;

use super::{
    codes::transposed_words,
    scaled::{ScaledLayer, group},
    settings::check_keys,
};
use crate::{
    Result,
    files::{
        disk::Bytes,
        formats::safetensors::TensorSet,
        plain,
        tensors::{Data, Entry},
    },
};

const KEYS: &str = "dequantize modules_to_not_convert quant_method";
const STACKS: [&str; 2] = ["experts.gate_up_proj.weight", "experts.down_proj.weight"];

/// Each stack becomes `NAME.weight`, of `[experts, outputs, inputs]`. It is not `NAME`, which in a
/// float model has the last two axes the other way round.
pub fn read(tensor_set: &mut TensorSet, settings: &Value) -> Result<()> {
    check_keys(settings, &[KEYS])?;
    tensor_set.for_each_layer("_blocks", |tensor_set, name| {
        let [blocks, scales] = ["blocks", "scales"].map(|part| format!("{name}_{part}"));
        let mut layer = ScaledLayer::take(tensor_set, &blocks, &scales)?;
        layer.scales = layer.scales.of_type(&[Dtype::U8, Dtype::F8_E8M0])?;
        layer.codes = layer.codes.of_type(&[Dtype::U8])?;
        let [ref rows @ .., blocks, 16] = layer.codes.shape[..] else {
            return Err(layer.codes.wrong_shape("rows of blocks of 16 bytes"));
        };
        layer.codes.shape = [rows, &[16 * blocks]].concat();
        layer.name = format!("{name}.weight");
        layer.insert(tensor_set, &[group(32)])
    })
}

/// The tensors of a model, with the experts that [`read`] gave turned into those of the float model.
pub fn as_transformers_has_them(entries: &[Entry], config: &Value) -> Vec<Entry> {
    // MLX's gpt-oss has a `down_proj.weight` too, but no fused `gate_up_proj`.
    let is_ours = config["model_type"] == "gpt_oss"
        && entries.iter().any(|entry| entry.name.ends_with(STACKS[0]));
    let restored = |entry: &Entry| match entry.shape[..] {
        [experts, rows, cols] if is_ours && STACKS.iter().any(|end| entry.name.ends_with(end)) => {
            // bfloat16 holds every value of MXFP4.
            let dtype = entry.dtype().unwrap_or(Dtype::BF16);
            let data = |source: Arc<Entry>| {
                let read = Arc::new(move || transposed(&source, dtype));
                Data::Plain { dtype, read }
            };
            let name = entry.name.trim_end_matches(".weight").into();
            Entry { name, shape: vec![experts, cols, rows], ..entry.derived(data) }
        }
        _ => entry.clone(),
    };
    entries.iter().map(restored).collect()
}

fn transposed(stack: &Entry, dtype: Dtype) -> Result<Bytes> {
    let (decoder, matrix) = (stack.decoder()?, [stack.shape[1], stack.shape[2]]);
    let (mut bytes, size) = (Vec::new(), matrix[0] * matrix[1]);
    for start in (0..stack.elements()).step_by(size.max(1)) {
        let words =
            transposed_words(bytemuck::cast_slice(&decoder.read(start..start + size)?), matrix);
        bytes.extend(plain::from_floats(dtype, bytemuck::cast_slice(&words))?);
    }
    Ok(Bytes::owned(bytes))
}
