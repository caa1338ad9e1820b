//! bitsandbytes' 4-bit tensors: one flat run of codes, high half first, each with its own settings.

use cubequant::{Layout, ScaleType, Scheme};
use serde::Deserialize;

use super::{
    each_layer,
    fields::codes,
    settings::{check_keys, parse},
};
use crate::{
    Error, Result,
    files::{
        checked_elements,
        pool::{Pool, Raw},
    },
};

/// Those of a model's settings. None is needed, as each tensor has its own.
pub(super) const KEYS: &str = "_load_in_4bit _load_in_8bit bnb_4bit_compute_dtype \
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
    levels: Raw,
    scales: Raw,
    size: usize,
    offset: f32,
}

pub(super) fn read(pool: &mut Pool) -> Result<()> {
    if let Some(layer) = pool.stems(".SCB").first() {
        let refused = Error::malformed("bitsandbytes", "NF4 or FP4", "8-bit integers");
        return Err(refused.of_tensor(&format!("{layer}.weight")));
    }
    [".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"]
        .into_iter()
        .try_for_each(|suffix| each_layer(pool, suffix, |pool, name| join(pool, name, suffix)))
}

fn join(pool: &mut Pool, name: &str, suffix: &str) -> Result<()> {
    let mut take = |part: &str| pool.take(&format!("{name}{part}"));
    let (weight, scales, table) = (take("")?, take(".absmax")?, take(".quant_map")?);
    let state = serde_json::from_slice(&take(suffix)?.bytes)
        .map_err(|error| Error::syntax("JSON", error))?;
    check_keys(&state, &[STATE_KEYS])?;
    let state: State = parse(&state)?;
    let (elements, size) = (checked_elements(&state.shape)?, state.blocksize.get());
    if elements == 0 || weight.bytes.len() != elements.div_ceil(2) {
        return Err(weight.misshapen(format!("half a byte for each of {:?}", state.shape)));
    }
    let blocks = elements.div_ceil(size);
    scales.check_shape(&[blocks])?;
    table.check_shape(&[16])?;
    let nested = state.nested_blocksize.map(|size| -> Result<_> {
        let (levels, outer) = (take(".nested_quant_map")?, take(".nested_absmax")?);
        scales.clone().of_type(&[::safetensors::Dtype::U8])?;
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
    let place = |level: &f32| levels.partition_point(|own| own < level) as u32;
    let places: Vec<_> = table.iter().map(place).collect();
    // A block may run on into the next row, and ours may not.
    let cols = state.shape.last().copied().unwrap_or(1);
    let group = common_divisor(cols, size);
    let scheme = Scheme::codebook(&levels)?.group(group).scale_type(ScaleType::F32).build()?;
    pool.put(name.into(), Layout::new(&scheme, &state.shape)?, None, move |layout, _| {
        let codes = codes(layout, None, |row, col| {
            let at = row * cols + col;
            places[usize::from(weight.bytes[at / 2] >> (4 - at % 2 * 4) & 15)]
        });
        let scales =
            nested.as_ref().map_or_else(|| scales.floats(), |own| own.decode(&scales.bytes))?;
        let scales = (0..elements).step_by(group).map(|at| scales[at / size].to_bits());
        Ok((codes, [scales.collect(), Vec::new(), Vec::new()]))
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
