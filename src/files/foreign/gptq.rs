//! GPTQ: codes packed down the inputs, and zero points packed along the outputs.

use ::safetensors::Dtype;
use cubequant::{Layout, Mapping, Scheme};
use serde::Deserialize;
use serde_json::Value;

use super::{
    each_layer,
    fields::{codes, field, per_block, transposed, words_for},
    groups::{Groups, swapped_scales},
    settings::{TUNING, check_keys, check_setting, members, parse},
};
use crate::{
    Result,
    files::{
        plain,
        pool::{Pool, Raw},
    },
};

/// What a layer may have of its own under `dynamic`. Its tensors show these.
const LAYER_KEYS: &str = "bits group_size sym";

#[derive(Deserialize)]
struct Settings {
    bits: u8,
    group_size: Option<i64>,
    sym: Option<bool>,
    format: Option<String>,
    pack_dtype: Option<String>,
    is_marlin_format: Option<bool>,
}

/// GPTQModel writes AWQ too, with the same keys.
pub(super) fn check_shared_keys(settings: &Value) -> Result<()> {
    let own = "backend dynamic format is_marlin_format pack_dtype quant_method";
    check_keys(settings, &[LAYER_KEYS, own])?;
    members(&settings["dynamic"]).try_for_each(|layer| check_keys(layer, &[LAYER_KEYS, TUNING]))
}

pub(super) fn read(pool: &mut Pool, settings: &Value) -> Result<()> {
    check_shared_keys(settings)?;
    let settings: &Settings = &parse(settings)?;
    let marlin = settings.is_marlin_format.filter(|&flag| flag).map(|_| "marlin");
    let format = marlin.or(settings.format.as_deref());
    check_setting("checkpoint_format", format, &["gptq", "gptq_v2"])?;
    check_setting("pack_dtype", settings.pack_dtype.as_deref(), &["int32"])?;
    let is_v1 = format.is_none_or(|format| format.eq_ignore_ascii_case("gptq"));
    each_layer(pool, ".qweight", |pool, layer| join(pool, layer, settings, is_v1))
}

fn join(pool: &mut Pool, layer: &str, settings: &Settings, is_v1: bool) -> Result<()> {
    let mut take = |part: &str| pool.take(&format!("{layer}.{part}"));
    let weight = take("qweight")?.of_type(&[Dtype::I32])?;
    let (zeros, scales) = (take("qzeros")?.of_type(&[Dtype::I32])?, take("scales")?);
    let list = pool.take_optional(&format!("{layer}.g_idx"));
    let [words, outputs] = weight.matrix()?;
    // A layer may have a width of its own, and the list's length tells it.
    let inputs = match &list {
        Some(list) => list.shape.iter().product(),
        None => (32 * words).checked_div(settings.bits.into()).unwrap_or(0),
    };
    let bits = (32 * words).checked_div(inputs).unwrap_or(0);
    if !matches!(bits, 2 | 3 | 4 | 8) || words_for(inputs, bits) != words {
        return Err(weight.misshapen(format!("the rows for {inputs} inputs of 2, 3, 4 or 8 bits")));
    }
    let listed = list.map(|list| Groups::listed(&list, inputs)).transpose()?.flatten();
    let Groups { granularity, columns } =
        listed.unwrap_or_else(|| Groups::of_size(settings.group_size.unwrap_or(-1)));
    let scale_type = scales.scale_type()?;
    let layout_of = |scheme: cubequant::SchemeBuilder| {
        let scheme = scheme.granularity(granularity.clone()).scale_type(scale_type).build()?;
        Layout::new(&scheme, &[outputs, inputs])
    };
    let mut layout = layout_of(Scheme::unsigned(bits as u8))?;
    scales.check_shape(&[layout.grid()[1], outputs])?;
    zeros.check_shape(&[layout.grid()[1], words_for(outputs, bits)])?;

    let is_centred = settings.sym != Some(false) && {
        let middles = per_block(&layout, bits, |_, _| 1 << (bits - 1));
        zero_points(&layout, &zeros, is_v1) == middles
    };
    if is_centred {
        layout = layout_of(Scheme::signed(bits as u8).mapping(Mapping::FullRange))?;
    }
    pool.put(format!("{layer}.weight"), layout, columns, move |layout, columns| {
        let mut rows = transposed(&plain::elements(&weight.bytes), [words, outputs]);
        if columns.is_some() {
            let bytes = bytemuck::cast_slice(&rows);
            rows = codes(layout, columns, |row, col| field(&bytes[4 * words * row..], col, bits));
        }
        let zeros = if is_centred { Vec::new() } else { zero_points(layout, &zeros, is_v1) };
        Ok((rows, [swapped_scales(layout, &scales), zeros, Vec::new()]))
    });
    Ok(())
}

fn zero_points(layout: &Layout, zeros: &Raw, is_v1: bool) -> Vec<u32> {
    let (bits, mut words) = (layout.scheme().bits(), zeros.words());
    let (mask, row_bytes) = ((1 << bits) - 1, 4 * words_for(layout.shape()[0], bits));
    // Version 1 stores each less 1. It subtracts from whole words, so a 0 borrows from the next
    // field, except at 3 bits.
    if is_v1 && bits != 3 {
        words.iter_mut().for_each(|word| *word = word.wrapping_add(u32::MAX / mask));
    }
    let (bytes, step) = (bytemuck::cast_slice(&words), u32::from(is_v1 && bits == 3));
    per_block(layout, bits, |output, group| {
        (field(&bytes[group * row_bytes..], output, bits) + step) & mask
    })
}
