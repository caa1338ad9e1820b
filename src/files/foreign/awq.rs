//! AWQ's GEMM layout: 4-bit codes and zero points, packed along the outputs and interleaved.

use ::safetensors::Dtype;
use cubequant::{Layout, Scheme};
use serde::Deserialize;
use serde_json::Value;

use super::{
    each_layer,
    fields::{codes, per_block, transposed},
    gptq::check_shared_keys,
    groups::{Groups, swapped_scales},
    settings::{check_setting, parse},
};
use crate::{
    Result,
    algorithms::transform::HostTransform,
    files::{
        entry::Data,
        plain,
        pool::{Pool, Raw},
    },
};

/// The layers that follow an activation whose outputs AutoAWQ divides by its `scales`.
const AFTER_ACTIVATIONS: [&str; 4] = ["c_proj", "dense_4h_to_h", "down_proj", "fc_out"];
const ACTIVATIONS: [&str; 2] = ["act", "gelu_impl"];

#[derive(Deserialize)]
struct Settings {
    bits: u8,
    group_size: i64,
    format: Option<String>,
    backend: Option<String>,
}

pub(super) fn read(pool: &mut Pool, settings: &Value) -> Result<()> {
    check_shared_keys(settings)?;
    let Settings { bits, group_size, format, backend } = parse(settings)?;
    check_setting("bits", Some(&bits.to_string()), &["4"])?;
    // Every other backend is a kernel for the same layout.
    let layout = backend.filter(|own| own.eq_ignore_ascii_case("llm-awq")).or(format);
    check_setting("version", layout.as_deref(), &["gemm"])?;
    each_layer(pool, ".qweight", |pool, layer| join(pool, layer, group_size))?;
    match pool.raws().find(|raw| raw.name.ends_with(".scales")) {
        Some(raw) => Err(raw.fault("its role", "scales for a packed layer", "others")),
        None => Ok(()),
    }
}

fn take_input_scales(pool: &mut Pool, layer: &str) -> Option<Raw> {
    let (start, own) = layer.split_at(layer.rfind('.').map_or(0, |dot| dot + 1));
    let mut activations = ACTIVATIONS.iter().filter(|_| AFTER_ACTIVATIONS.contains(&own));
    activations.find_map(|own| pool.take_optional(&format!("{start}{own}.scales")))
}

/// From the word that holds this output and seven others.
fn nibble(word: u32, output: usize) -> u32 {
    word >> (4 * [0, 4, 1, 5, 2, 6, 3, 7][output % 8]) & 15
}

fn join(pool: &mut Pool, layer: &str, group_size: i64) -> Result<()> {
    let mut take = |part: &str| pool.take(&format!("{layer}.{part}"));
    let weight = take("qweight")?.of_type(&[Dtype::I32])?;
    let (zeros, scales) = (take("qzeros")?.of_type(&[Dtype::I32])?, take("scales")?);
    let [inputs, words] = weight.matrix()?;
    let scheme = Scheme::unsigned(4).granularity(Groups::of_size(group_size).granularity);
    let layout =
        Layout::new(&scheme.scale_type(scales.scale_type()?).build()?, &[8 * words, inputs])?;
    scales.check_shape(&[layout.grid()[1], 8 * words])?;
    zeros.check_shape(&[layout.grid()[1], words])?;
    let divisors = take_input_scales(pool, layer).map(|raw| raw.floats()).transpose()?;
    let checked = HostTransform { scales: divisors, rotation: None }.checked(layout.shape())?;
    let entry = pool.put(format!("{layer}.weight"), layout, None, move |layout, _| {
        let (rows, zeros) =
            (transposed(&plain::elements(&weight.bytes), [inputs, words]), zeros.words());
        let codes =
            codes(layout, None, |output, input| nibble(rows[output / 8 * inputs + input], output));
        let zeros =
            per_block(layout, 4, |output, group| nibble(zeros[group * words + output / 8], output));
        Ok((codes, [swapped_scales(layout, &scales), zeros, Vec::new()]))
    });
    if let Data::Packed { transform, .. } = &mut entry.data {
        *transform = checked;
    }
    Ok(())
}
