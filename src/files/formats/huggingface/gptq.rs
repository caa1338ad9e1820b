//! GPTQ: codes packed down the inputs, and zero points packed along the outputs.

use cubequant::{Layout, Mapping, Scheme};
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;

use super::{
    codes::{pack_codes, pack_per_block, read_code, transposed_words, words_for},
    groups::{Groups, swapped_scales},
    settings::{TUNING, check_keys, check_setting, integers, members, parse_settings},
};
use crate::{
    Result,
    files::{
        formats::safetensors::{PackedHeader, RawTensor, TensorSet, Words},
        plain,
    },
};

/// The keys that `dynamic` may override for a layer. They are inferred from its tensors.
const LAYER_KEYS: &str = "bits group_size sym";

#[derive(Deserialize)]
struct Settings {
    bits: u8,
    sym: Option<bool>,
    format: Option<String>,
    pack_dtype: Option<String>,
    is_marlin_format: Option<bool>,
}

/// How a model's layers are packed. Each has one of the widths and one of the group sizes, and its
/// shapes tell which.
pub struct Packing {
    pub widths: Vec<i64>,
    pub group_sizes: Vec<i64>,
    /// Whether each zero point is stored less 1.
    pub is_v1: bool,
    /// Whether to keep the zero points even of a layer where all are the middle code.
    pub is_asymmetric: bool,
}

/// GPTQModel writes AWQ too, with the same keys.
pub fn check_shared_keys(settings: &Value) -> Result<()> {
    let model_keys = "backend dynamic format is_marlin_format pack_dtype quant_method";
    check_keys(settings, &[LAYER_KEYS, model_keys])?;
    members(&settings["dynamic"]).try_for_each(|layer| check_keys(layer, &[LAYER_KEYS, TUNING]))
}

pub fn read(tensor_set: &mut TensorSet, values: &Value) -> Result<()> {
    check_shared_keys(values)?;
    let settings: Settings = parse_settings(values)?;
    let marlin = settings.is_marlin_format.filter(|&flag| flag).map(|_| "marlin");
    let format = marlin.or(settings.format.as_deref());
    check_setting("checkpoint_format", format, &["gptq", "gptq_v2"])?;
    check_setting("pack_dtype", settings.pack_dtype.as_deref(), &["int32"])?;
    let mut widths = integers(&Value::Null, &values["dynamic"], "bits")?;
    widths.insert(0, settings.bits.into());
    let packing = Packing {
        widths,
        group_sizes: integers(values, &values["dynamic"], "group_size")?,
        is_v1: format.is_none_or(|format| format.eq_ignore_ascii_case("gptq")),
        is_asymmetric: settings.sym == Some(false),
    };
    join_layers(tensor_set, &packing, &[2, 3, 4, 8])
}

/// `known` lists the widths that the owner packs end to end.
pub fn join_layers(tensor_set: &mut TensorSet, packing: &Packing, known: &[usize]) -> Result<()> {
    tensor_set
        .for_each_layer(".qweight", |tensor_set, layer| join(tensor_set, layer, packing, known))
}

fn join(tensor_set: &mut TensorSet, layer: &str, packing: &Packing, known: &[usize]) -> Result<()> {
    let mut take = |part: &str| tensor_set.take(&format!("{layer}.{part}"));
    let weight = take("qweight")?.of_type(&[Dtype::I32])?;
    let (zeros, scales) = (take("qzeros")?.of_type(&[Dtype::I32])?, take("scales")?);
    let list = tensor_set.take_optional(&format!("{layer}.g_idx"));
    let [words, outputs] = weight.matrix()?;
    // A layer may have its own width, which the length of `g_idx` or of the zero points reveals.
    let inputs = list.as_ref().map(|list| list.shape.iter().product()).unwrap_or_else(|| {
        let mut widths = packing.widths.iter().map(|&bits| bits.clamp(1, 32) as usize);
        let usual = widths.clone().next();
        let bits = widths.find(|&bits| zeros.shape.last() == Some(&words_for(outputs, bits)));
        bits.or(usual).map_or(0, |bits| 32 * words / bits)
    });
    let bits = (32 * words).checked_div(inputs).unwrap_or(0);
    if !known.contains(&bits) || words_for(inputs, bits) != words {
        let expected = format!("the rows for {inputs} inputs of one of {known:?} bits");
        return Err(weight.wrong_shape(expected));
    }
    let listed = list.map(|list| Groups::listed(&list, inputs)).transpose()?.flatten();
    let Groups { granularity, columns } =
        listed.map_or_else(|| Groups::fitting(&packing.group_sizes, inputs, &scales), Ok)?;
    let scale_type = scales.scale_type()?;
    let layout_of = |scheme: cubequant::SchemeBuilder| {
        let scheme = scheme.granularity(granularity.clone()).scale_type(scale_type).build()?;
        Layout::new(&scheme, &[outputs, inputs])
    };
    let mut layout = layout_of(Scheme::unsigned(bits as u8))?;
    scales.check_shape(&[layout.grid()[1], outputs])?;
    zeros.check_shape(&[layout.grid()[1], words_for(outputs, bits)])?;

    let is_v1 = packing.is_v1;
    let is_centred = !packing.is_asymmetric && {
        let middles = pack_per_block(&layout, bits, |_, _| 1 << (bits - 1));
        zero_points(&layout, &zeros, is_v1)? == middles
    };
    if is_centred {
        layout = layout_of(Scheme::signed(bits as u8).mapping(Mapping::FullRange))?;
    }
    let header = PackedHeader { columns, ..PackedHeader::new(format!("{layer}.weight"), layout) };
    tensor_set.insert_packed(header, move |layout, columns| {
        let mut rows = transposed_words(&plain::elements(&weight.bytes.read()?), [words, outputs]);
        if columns.is_some() {
            let bytes = bytemuck::cast_slice(&rows);
            rows = pack_codes(layout, columns, |row, col| {
                read_code(&bytes[4 * words * row..], col, bits)
            });
        }
        let zeros = if is_centred { Vec::new() } else { zero_points(layout, &zeros, is_v1)? };
        let scales = swapped_scales(layout, &scales)?;
        Ok(Words { codes: rows, scales, zero_points: zeros, ..Words::default() })
    });
    Ok(())
}

fn zero_points(layout: &Layout, zeros: &RawTensor, is_v1: bool) -> Result<Vec<u32>> {
    let (bits, mut words) = (layout.scheme().bits(), zeros.words()?);
    let (mask, row_bytes) = ((1 << bits) - 1, 4 * words_for(layout.shape()[0], bits));
    // Version 1 stores each zero point minus 1. Where codes fill whole words it subtracts from
    // those, so a zero point of 0 borrows from the next one.
    let fills_words = 32 % bits == 0;
    if is_v1 && fills_words {
        words.iter_mut().for_each(|word| *word = word.wrapping_add(u32::MAX / mask));
    }
    let (bytes, step) = (bytemuck::cast_slice(&words), u32::from(is_v1 && !fills_words));
    Ok(pack_per_block(layout, bits, |output, group| {
        (read_code(&bytes[group * row_bytes..], output, bits) + step) & mask
    }))
}
