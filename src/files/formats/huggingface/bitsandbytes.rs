//! bitsandbytes' 4-bit tensors: a flat array of codes, high nibble first, and settings for each
//! tensor.

use cubequant::{Layout, ScaleType, Scheme};
use safetensors::Dtype;
use serde::Deserialize;

use super::{
    codes::pack_codes,
    settings::{check_keys, parse_settings},
};
use crate::{
    Error, Result,
    files::{
        disk::checked_elements,
        formats::safetensors::{PackedHeader, RawTensor, TensorSet, Words},
    },
};

/// The keys of a model's settings. None is read, because each tensor carries its settings.
pub const KEYS: &str = "_load_in_4bit _load_in_8bit bnb_4bit_compute_dtype \
    bnb_4bit_quant_storage bnb_4bit_quant_type bnb_4bit_use_double_quant \
    llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight llm_int8_skip_modules \
    llm_int8_threshold load_in_4bit load_in_8bit quant_method";
const STATE_KEYS: &str =
    "blocksize dtype nested_blocksize nested_dtype nested_offset quant_type shape";

#[derive(Deserialize)]
struct State {
    blocksize: std::num::NonZeroUsize,
    shape: Vec<usize>,
    nested_blocksize: Option<std::num::NonZeroUsize>,
    nested_offset: Option<f64>,
}

/// Scales that are 8-bit codes themselves.
struct Nested {
    levels: RawTensor,
    scales: RawTensor,
    size: usize,
    offset: f32,
}

pub fn read(tensor_set: &mut TensorSet) -> Result<()> {
    if let Some(layer) = tensor_set.stems(".SCB").first() {
        let refused = Error::malformed("bitsandbytes", "NF4 or FP4", "8-bit integers");
        return Err(refused.of_tensor(&format!("{layer}.weight")));
    }
    [".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"].into_iter().try_for_each(
        |suffix| {
            tensor_set.for_each_layer(suffix, |tensor_set, name| join(tensor_set, name, suffix))
        },
    )
}

fn join(tensor_set: &mut TensorSet, name: &str, suffix: &str) -> Result<()> {
    let mut take = |part: &str| tensor_set.take(&format!("{name}{part}"));
    let (weight, scales, table) = (take("")?, take(".absmax")?, take(".quant_map")?);
    let state = serde_json::from_slice(&take(suffix)?.bytes.read()?)
        .map_err(|error| Error::syntax("JSON", error))?;
    check_keys(&state, &[STATE_KEYS])?;
    let state: State = parse_settings(&state)?;
    let (elements, size) = (checked_elements(&state.shape)?, state.blocksize.get());
    if elements == 0 || weight.bytes.size() != elements.div_ceil(2) as u64 {
        return Err(weight.wrong_shape(format!("half a byte for each of {:?}", state.shape)));
    }
    let blocks = elements.div_ceil(size);
    scales.check_shape(&[blocks])?;
    table.check_shape(&[16])?;
    let nested = state.nested_blocksize.map(|size| -> Result<_> {
        let (levels, outer) = (take(".nested_quant_map")?, take(".nested_absmax")?);
        scales.clone().of_type(&[Dtype::U8])?;
        levels.check_shape(&[256])?;
        outer.check_shape(&[blocks.div_ceil(size.get())])?;
        let lacking = || Error::malformed("nested_offset", "a number", "none");
        let offset = state.nested_offset.ok_or_else(lacking)? as f32;
        Ok(Nested { levels, scales: outer, size: size.get(), offset })
    });
    let nested = nested.transpose()?;
    if nested.is_none() {
        scales.scale_type()?;
    }

    // FP4's table is not in order, and has both zeros.
    let table: Vec<_> = table.floats()?.iter().map(|level| level + 0.0).collect();
    let mut levels = table.clone();
    levels.sort_by(f32::total_cmp);
    levels.dedup();
    let place = |level: &f32| levels.partition_point(|other| other < level) as u32;
    let places: Vec<_> = table.iter().map(place).collect();
    // Their blocks may cross the end of a row and ours may not, so ours can be smaller.
    let cols = state.shape.last().copied().unwrap_or(1);
    let group = common_divisor(cols, size);
    let scheme = Scheme::codebook(&levels)?.group(group).scale_type(ScaleType::F32).build()?;
    let header = PackedHeader::new(name.into(), Layout::new(&scheme, &state.shape)?);
    tensor_set.insert_packed(header, move |layout, _| {
        let pairs = &weight.bytes.read()?[..];
        let codes = pack_codes(layout, None, |row, col| {
            let at = row * cols + col;
            places[usize::from(pairs[at / 2] >> (4 - at % 2 * 4) & 15)]
        });
        let scales = nested
            .as_ref()
            .map_or_else(|| scales.floats(), |nested| nested.decode(&scales.bytes.read()?))?;
        let scales = (0..elements).step_by(group).map(|at| scales[at / size].to_bits());
        Ok(Words { codes, scales: scales.collect(), ..Words::default() })
    });
    Ok(())
}

impl Nested {
    fn decode(&self, codes: &[u8]) -> Result<Vec<f32>> {
        let (levels, scales) = (self.levels.floats()?, self.scales.floats()?);
        let decode = |(at, &code): (usize, &u8)| {
            levels[usize::from(code)] * scales[at / self.size] + self.offset
        };
        Ok(codes.iter().enumerate().map(decode).collect())
    }
}

fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}
