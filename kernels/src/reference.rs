//! The specification, in scalar loops. Tensors are row-major slices.
//!
//! - For integers, `code = clamp(round_half_even(x / scale) + zero_point)` and
//!   `x' = (code - zero_point) * scale`, in `f32`, against the scale as stored. The other elements
//!   take the level nearest to `x * (1 / scale)`.
//! - A block's range ignores NaN, and includes zero unless the scheme has an offset.
//! - Infinities saturate. NaN and subnormal values encode as zero does, and fake-quant passes NaN
//!   through.
//!
//! Where a function takes `params`, that is a parameter buffer from [`fit`] or
//! [`Params::pack`](crate::Params::pack), or `None` to fit one to the input. The two can differ for
//! schemes that encode by more than they store: `ternary`, whose threshold is half of a given scale,
//! and ggml's closed rules, which use a scale before it is rounded.
//!
//! Every function returns [`Error::Length`](crate::Error::Length) for a slice that does not match
//! the layout.

use crate::{
    Layout, Packed, Result, element,
    error::check_length,
    fit::{
        Choice,
        extent::{self, Extent},
        mean, search,
    },
    format::Rule,
    noise,
    params::{StepReader, pack_stored},
    step::{self, Stored},
};

/// Chooses each block's parameters from its smallest and largest value.
///
/// # Errors
///
/// Also that of [`Scheme::check_fits_range`](crate::Scheme::check_fits_range).
pub fn params_from_range(lows: &[f32], highs: &[f32], layout: &Layout) -> Result<Vec<u32>> {
    layout.scheme().check_fits_range()?;
    check_length("min", layout.blocks(), lows.len())?;
    check_length("max", layout.blocks(), highs.len())?;
    let (format, floor) = (layout.format(), layout.format().extent_floor());
    let extent = |(&low, &high): (&f32, &f32)| Extent {
        below: floor.max(-low),
        above: floor.max(high),
        sign: 0,
    };
    let extents = lows.iter().zip(highs).map(extent);
    Ok(pack_stored(layout, extents.map(|extent| extent::choose(extent, 0, format).stored)))
}

/// Chooses each block's parameters from its values.
pub fn fit(input: &[f32], layout: &Layout) -> Result<Vec<u32>> {
    check_length("input", layout.elements(), input.len())?;
    Ok(pack_stored(layout, choose(input, layout).into_iter().map(|choice| choice.stored)))
}

/// Encodes and packs.
pub fn quantize(input: &[f32], layout: &Layout, params: Option<&[u32]>) -> Result<Packed> {
    let format = layout.format();
    let (fields, params) = map(input, layout, params, |value, choice, noise| {
        element::encode(value, choice.aim, noise, format.element.table(), format)
    })?;
    Ok(Packed::from_fields(layout.clone(), fields.into_iter(), params))
}

/// Encodes and decodes.
pub fn fake_quantize(input: &[f32], layout: &Layout, params: Option<&[u32]>) -> Result<Vec<f32>> {
    let decoded = dequantize(&quantize(input, layout, params)?);
    Ok(input.iter().zip(decoded).map(|(&x, decoded)| element::unless_nan(x, decoded)).collect())
}

/// 1 where the rounded code is out of range, which is where fake-quant has no gradient, else 0.
pub fn saturation(input: &[f32], layout: &Layout, params: Option<&[u32]>) -> Result<Vec<f32>> {
    let rule = |value, choice: Choice, noise| {
        element::saturates(value, choice.aim, noise, layout.format()).into()
    };
    Ok(map(input, layout, params, rule)?.0)
}

/// Decodes.
pub fn dequantize<B: AsRef<[u32]>>(packed: &Packed<B>) -> Vec<f32> {
    let (field, steps, format) = (packed.field_reader(), packed.steps(), packed.layout.format());
    let decode = |(index, block)| {
        let step = step::step(steps.stored(block), format);
        element::decode(field(index), step, format.element.table(), format)
    };
    packed.layout.element_blocks().enumerate().map(decode).collect()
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

/// Applies `rule` to each value, its block's choice and its noise. Also returns the parameters used.
fn map<T>(
    input: &[f32],
    layout: &Layout,
    params: Option<&[u32]>,
    rule: impl Fn(f32, Choice, f32) -> T,
) -> Result<(Vec<T>, Vec<u32>)> {
    check_length("input", layout.elements(), input.len())?;
    let choices = match params.map(|words| StepReader::checked(layout, words)).transpose()? {
        Some(steps) => {
            (0..layout.blocks()).map(|block| given(steps.stored(block), layout)).collect()
        }
        None => choose(input, layout),
    };
    let key = layout.scheme().noise_key();
    let results = (input.iter().zip(layout.element_blocks()).enumerate())
        .map(|(index, (&x, block))| rule(x, choices[block], noise::uniform(key, index as u32)));
    let fitted = || pack_stored(layout, choices.iter().map(|choice| choice.stored));
    Ok((results.collect(), params.map_or_else(fitted, <[_]>::to_vec)))
}

fn given(stored: Stored, layout: &Layout) -> Choice {
    Choice { stored, aim: step::aim(stored, layout.format()) }
}

fn choose(input: &[f32], layout: &Layout) -> Vec<Choice> {
    match layout.format().rule {
        _ if layout.param_words() == 0 => vec![given(Stored::default(), layout); layout.blocks()],
        Rule::Search { .. } => by_search(input, layout),
        Rule::Mean | Rule::MeanKept(_) => by_mean(input, layout),
        _ => by_extent(input, layout),
    }
}

/// Folds each value, in row-major order, into its block's state.
fn fold<T: Clone>(
    input: &[f32],
    layout: &Layout,
    empty: T,
    include: impl Fn(&mut T, f32, usize),
) -> Vec<T> {
    let mut states = vec![empty; layout.blocks()];
    for (&value, block) in input.iter().zip(layout.element_blocks()) {
        include(&mut states[block], value, block);
    }
    states
}

fn by_extent(input: &[f32], layout: &Layout) -> Vec<Choice> {
    let (format, floor) = (layout.format(), layout.format().extent_floor());
    let outer = layout.outer().map_or(0, |outer| choose(input, &outer)[0].stored.scale);
    let empty = (Extent { below: floor, above: floor, sign: 0 }, f32::NEG_INFINITY);
    let extents = fold(input, layout, empty, |(extent, highest), value, _| {
        // `max` passes over NaN.
        (extent.below, extent.above) = (extent.below.max(-value), extent.above.max(value));
        let lead = extent::lead(value, format);
        if !value.is_nan() && lead > *highest {
            (*highest, extent.sign) = (lead, value.to_bits());
        }
    });
    extents.into_iter().map(|(extent, _)| extent::choose(extent, outer, format)).collect()
}

fn by_mean(input: &[f32], layout: &Layout) -> Vec<Choice> {
    let peaks = fold(input, layout, 0, |peak, value, _| *peak = mean::size(value).max(*peak));
    let totals = |least: &[u32]| {
        fold(input, layout, [0; 2], |total, value, block| {
            *total = mean::joined(*total, mean::total(&[value], peaks[block], least[block]));
        })
    };
    mean::choose_all(&peaks, totals, layout.format())
}

fn by_search(input: &[f32], layout: &Layout) -> Vec<Choice> {
    let (format, span) = (layout.format(), layout.format().search_span());
    let mut stored = vec![Stored::default(); layout.blocks()];
    for (row, blocks) in input.chunks(layout.cols()).zip(stored.chunks_mut(layout.grid_cols())) {
        for (values, blocks) in row.chunks(span).zip(blocks.chunks_mut(span / format.search_side()))
        {
            search::search_into(values, blocks, format);
        }
    }
    stored.into_iter().map(|stored| given(stored, layout)).collect()
}
