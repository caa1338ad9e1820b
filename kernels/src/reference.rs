//! The specification, in scalar loops. Tensors are row-major slices.
//!
//! - `code = clamp(round_half_even(x / scale) + zero_point)` and
//!   `x' = (code - zero_point) * scale`, in `f32`, against the scale as stored.
//! - A block's range includes zero and ignores NaN. A block of zeros has scale 1.
//! - Infinities saturate. NaN and subnormal values encode as the zero point, and fake-quant passes
//!   NaN through.
//!
//! Where a function takes `params`, that is a parameter buffer from [`fit`] or
//! [`Params::pack`](crate::Params::pack), or `None` to fit one to the input. Every function
//! returns [`Error::Length`](crate::Error::Length) for a slice that does not match the layout.

use crate::{
    Layout, Packed, Result,
    element::integer::Fitter,
    error::check_length,
    format::Step,
    params::{StepReader, pack_steps},
};

/// Chooses each block's parameters from its smallest and largest value.
pub fn params_from_range(lows: &[f32], highs: &[f32], layout: &Layout) -> Result<Vec<u32>> {
    check_length("min", layout.blocks(), lows.len())?;
    check_length("max", layout.blocks(), highs.len())?;
    let fitter = Fitter::new(layout.format());
    let steps: Vec<_> = lows.iter().zip(highs).map(|(&low, &high)| fitter.fit(low, high)).collect();
    Ok(pack_steps(layout, &steps))
}

/// Chooses each block's parameters from its values.
pub fn fit(input: &[f32], layout: &Layout) -> Result<Vec<u32>> {
    check_length("input", layout.elements(), input.len())?;
    let mut lows = vec![0f32; layout.blocks()];
    let mut highs = lows.clone();
    for (&value, block) in input.iter().zip(layout.element_blocks()).filter(|x| !x.0.is_nan()) {
        lows[block] = lows[block].min(value);
        highs[block] = highs[block].max(value);
    }
    params_from_range(&lows, &highs, layout)
}

/// Encodes and packs.
pub fn quantize(input: &[f32], layout: &Layout, params: Option<&[u32]>) -> Result<Packed> {
    let element = layout.format().element;
    let (fields, params) = map(input, layout, params, |value, step| element.encode(value, step))?;
    Ok(Packed::from_fields(layout.clone(), fields.into_iter(), params))
}

/// Encodes and decodes.
pub fn fake_quantize(input: &[f32], layout: &Layout, params: Option<&[u32]>) -> Result<Vec<f32>> {
    let element = layout.format().element;
    Ok(map(input, layout, params, |value, step| element.round_trip(value, step))?.0)
}

/// 1 where the rounded code is out of range, which is where fake-quant has no gradient, else 0.
pub fn saturation(input: &[f32], layout: &Layout, params: Option<&[u32]>) -> Result<Vec<f32>> {
    let element = layout.format().element;
    Ok(map(input, layout, params, |value, step| element.saturates(value, step).into())?.0)
}

/// Decodes.
pub fn dequantize<B: AsRef<[u32]>>(packed: &Packed<B>) -> Vec<f32> {
    let (field, steps) = (packed.field_reader(), packed.steps());
    let element = packed.layout.format().element;
    let blocks = packed.layout.element_blocks().enumerate();
    blocks.map(|(index, block)| element.decode(field(index), steps.step(block))).collect()
}

/// `input · weightᵀ` for an input of `rows` rows, summed in `f64`.
pub fn matmul<B: AsRef<[u32]>>(input: &[f32], rows: usize, weight: &Packed<B>) -> Result<Vec<f32>> {
    let [outputs, inputs] = weight.layout.matrix()?;
    check_length("input", rows.saturating_mul(inputs), input.len())?;
    let weight = dequantize(weight);
    let dot = |index: usize| {
        let input = &input[index / outputs * inputs..][..inputs];
        let products = input.iter().zip(&weight[index % outputs * inputs..]);
        products.map(|(&x, &w)| f64::from(x) * f64::from(w)).sum::<f64>() as f32
    };
    Ok((0..rows * outputs).map(dot).collect())
}

/// Applies `rule` to each value and its block's step. Also returns the parameters used.
fn map<T>(
    input: &[f32],
    layout: &Layout,
    params: Option<&[u32]>,
    rule: impl Fn(f32, Step) -> T,
) -> Result<(Vec<T>, Vec<u32>)> {
    check_length("input", layout.elements(), input.len())?;
    let params = params.map_or_else(|| fit(input, layout), |given| Ok(given.to_vec()))?;
    let steps = StepReader::checked(layout, &params)?;
    let pairs = input.iter().zip(layout.element_blocks());
    Ok((pairs.map(|(&value, block)| rule(value, steps.step(block))).collect(), params))
}
