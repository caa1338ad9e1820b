//! AWQ's GEMM layout: 4-bit codes and zero points, packed along the outputs and interleaved.

use cubequant::{Layout, Scheme};
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;

use super::{
    codes::{pack_codes, pack_per_block, transposed_words},
    gptq::check_shared_keys,
    groups::{Groups, swapped_scales},
    settings::{check_setting, integers, parse_settings},
};
use crate::{
    Result,
    algorithms::transform::HostTransform,
    files::{
        formats::safetensors::{PackedHeader, RawTensor, TensorSet, Words},
        names::{last_part, sibling},
        plain,
    },
};

/// AutoAWQ divides the outputs of some activations by `scales`. These layers come after them.
const AFTER_ACTIVATIONS: [&str; 4] = ["c_proj", "dense_4h_to_h", "down_proj", "fc_out"];
const ACTIVATIONS: [&str; 2] = ["act", "gelu_impl"];

#[derive(Deserialize)]
struct Settings {
    bits: u8,
    group_size: i64,
    format: Option<String>,
    backend: Option<String>,
}

pub fn read(tensor_set: &mut TensorSet, settings: &Value) -> Result<()> {
    check_shared_keys(settings)?;
    let Settings { bits, group_size, format, backend } = parse_settings(settings)?;
    check_setting("bits", Some(&bits.to_string()), &["4"])?;
    // Every other backend is a kernel for the same layout.
    let layout = backend.filter(|name| name.eq_ignore_ascii_case("llm-awq")).or(format);
    check_setting("version", layout.as_deref(), &["gemm"])?;
    let mut group_sizes = integers(&Value::Null, &settings["dynamic"], "group_size")?;
    group_sizes.insert(0, group_size);
    join_layers(tensor_set, &group_sizes)
}

/// Each layer has one of `group_sizes`.
pub fn join_layers(tensor_set: &mut TensorSet, group_sizes: &[i64]) -> Result<()> {
    tensor_set
        .for_each_layer(".qweight", |tensor_set, layer| join(tensor_set, layer, group_sizes))?;
    match tensor_set.raw_tensors().find(|raw| raw.name.ends_with(".scales")) {
        Some(raw) => Err(raw.malformed("its role", "scales for a packed layer", "others")),
        None => Ok(()),
    }
}

fn take_input_scales(tensor_set: &mut TensorSet, layer: &str) -> Option<RawTensor> {
    let mut activations =
        ACTIVATIONS.iter().filter(|_| AFTER_ACTIVATIONS.contains(&last_part(layer)));
    activations
        .find_map(|activation| tensor_set.take_optional(&(sibling(layer, activation) + ".scales")))
}

/// An output's code, from the word that it shares with seven others.
fn nibble(word: u32, output: usize) -> u32 {
    word >> (4 * [0, 4, 1, 5, 2, 6, 3, 7][output % 8]) & 15
}

fn join(tensor_set: &mut TensorSet, layer: &str, group_sizes: &[i64]) -> Result<()> {
    let mut take = |part: &str| tensor_set.take(&format!("{layer}.{part}"));
    let weight = take("qweight")?.of_type(&[Dtype::I32])?;
    let (zeros, scales) = (take("qzeros")?.of_type(&[Dtype::I32])?, take("scales")?);
    let [inputs, words] = weight.matrix()?;
    let groups = Groups::fitting(group_sizes, inputs, &scales)?;
    let scheme = Scheme::unsigned(4).granularity(groups.granularity);
    let layout =
        Layout::new(&scheme.scale_type(scales.scale_type()?).build()?, &[8 * words, inputs])?;
    scales.check_shape(&[layout.grid()[1], 8 * words])?;
    zeros.check_shape(&[layout.grid()[1], words])?;
    let divisors = take_input_scales(tensor_set, layer).map(|raw| raw.floats()).transpose()?;
    let transform = HostTransform { scales: divisors, rotation: None }.checked(layout.shape())?;
    let header = PackedHeader { transform, ..PackedHeader::new(format!("{layer}.weight"), layout) };
    tensor_set.insert_packed(header, move |layout, _| {
        let (rows, zeros) = (
            transposed_words(&plain::elements(&weight.bytes.read()?), [inputs, words]),
            zeros.words()?,
        );
        let codes = pack_codes(layout, None, |output, input| {
            nibble(rows[output / 8 * inputs + input], output)
        });
        let zeros = pack_per_block(layout, 4, |output, group| {
            nibble(zeros[group * words + output / 8], output)
        });
        let scales = swapped_scales(layout, &scales)?;
        Ok(Words { codes, scales, zero_points: zeros, ..Words::default() })
    });
    Ok(())
}
