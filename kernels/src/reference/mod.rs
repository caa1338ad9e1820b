//! The specification, in scalar loops. Tensors are row-major slices.
//!
//! - For integers, `code = clamp(round_half_even(x / scale) + zero_point)` and
//!   `x' = (code - zero_point) * scale`, in `f32`, against the scale as stored. The other elements
//!   take the level nearest to `x * (1 / scale)`.
//! - A block's range ignores NaN, and includes zero unless the scheme has an offset.
//! - Infinities saturate. NaN and subnormal values encode as zero does, and fake-quant passes NaN
//!   through.
//!
//! Where a function takes `params`, that is a parameter buffer from [`choose_qparams`] or
//! [`Params::pack`](crate::Params::pack), or `None` to choose them from the input. The two can differ for
//! schemes that encode by more than they store: `ternary`, whose threshold is half of a given scale,
//! and ggml's closed rules, which use a scale before it is rounded.
//!
//! Every function returns [`Error::Length`](crate::Error::Length) for a slice that does not match
//! the layout.

mod attention;

pub use self::attention::attend;
use crate::{
    HISTOGRAM_BINS, Layout, Packed, Result, W8A8Layer,
    error::check_length,
    format::{
        Rule, encoding, noise,
        qparams::{self, QParams, RawQParams},
    },
    rules::{
        Choice, histogram, learned, mean,
        min_max::{self, Extent},
        search,
    },
    tensor::params::{QParamReader, pack_stored},
};

/// Chooses each block's parameters from its smallest and largest value.
///
/// # Errors
///
/// Also that of [`Scheme::check_range_suffices`](crate::Scheme::check_range_suffices).
pub fn params_from_range(lows: &[f32], highs: &[f32], layout: &Layout) -> Result<Vec<u32>> {
    layout.scheme().check_range_suffices()?;
    check_length("min", layout.blocks(), lows.len())?;
    check_length("max", layout.blocks(), highs.len())?;
    let (format, floor) = (layout.format(), layout.format().extent_floor());
    let extent = |(&low, &high): (&f32, &f32)| Extent {
        below: floor.max(-low),
        above: floor.max(high),
        sign: 0,
    };
    let extents = lows.iter().zip(highs).map(extent);
    Ok(pack_stored(layout, extents.map(|extent| min_max::choose(extent, 0, format).stored)))
}

/// Chooses each block's parameters from its values.
///
/// # Errors
///
/// [`Error::Length`](crate::Error::Length) for a slice that does not match the layout.
pub fn choose_qparams(input: &[f32], layout: &Layout) -> Result<Vec<u32>> {
    check_length("input", layout.elements(), input.len())?;
    Ok(pack_stored(layout, choose(input, layout).into_iter().map(|choice| choice.stored)))
}

/// Encodes and packs.
///
/// # Errors
///
/// [`Error::Length`](crate::Error::Length) for a slice that does not match the layout.
pub fn quantize(input: &[f32], layout: &Layout, params: Option<&[u32]>) -> Result<Packed> {
    let format = layout.format();
    let (codes, params) = map(input, layout, params, |value, choice, noise| {
        encoding::encode(value, choice.inverse, noise, format.element.table(), format)
    })?;
    Ok(Packed::from_unsigned_codes(layout.clone(), codes.into_iter(), params))
}

/// Encodes and decodes.
///
/// # Errors
///
/// [`Error::Length`](crate::Error::Length) for a slice that does not match the layout.
pub fn fake_quantize(input: &[f32], layout: &Layout, params: Option<&[u32]>) -> Result<Vec<f32>> {
    let decoded = dequantize(&quantize(input, layout, params)?);
    Ok(input.iter().zip(decoded).map(|(&x, decoded)| encoding::unless_nan(x, decoded)).collect())
}

/// The straight-through gradient of fake-quant: `upstream` where the rounded code is in range, and
/// 0 elsewhere.
///
/// # Errors
///
/// [`Error::Length`](crate::Error::Length) for a slice that does not match the layout.
pub fn gradient(
    input: &[f32],
    upstream: &[f32],
    layout: &Layout,
    params: Option<&[u32]>,
) -> Result<Vec<f32>> {
    check_length("upstream", layout.elements(), upstream.len())?;
    let rule = |value, choice: Choice, noise| {
        encoding::saturates(value, choice.inverse, noise, layout.format())
    };
    let saturated = map(input, layout, params, rule)?.0.into_iter();
    Ok(saturated
        .zip(upstream)
        .map(|(saturates, &gradient)| if saturates { 0.0 } else { gradient })
        .collect())
}

/// The gradients of fake-quant with learned qparams, as in LSQ: the input's [`gradient`], and that of
/// the qparams' [floats](params_to_floats) times `factor`.
///
/// A scale's slope is `level - (x - offset) / scale` in range, and the level outside. A zero point's
/// is `-scale` outside, and an offset's 1; in range both are 0.
///
/// # Errors
///
/// [`Error::Length`](crate::Error::Length), and that of [`Layout::param_floats`].
pub fn learned_gradients(
    input: &[f32],
    upstream: &[f32],
    layout: &Layout,
    params: &[u32],
    factor: f32,
) -> Result<[Vec<f32>; 2]> {
    let (passed, format) = (gradient(input, upstream, layout, Some(params))?, layout.format());
    let (slopes, _) =
        map(input, layout, Some(params), |value, Choice { stored, inverse }, noise| {
            let (table, saturates) =
                (format.element.table(), encoding::saturates(value, inverse, noise, format));
            let code = encoding::encode(value, inverse, noise, table, format);
            learned::slopes(value, code, saturates, qparams::decode(stored, format), table, format)
        })?;
    let mut sums = vec![0.0; layout.param_floats()?];
    for ((slopes, &gradient), block) in slopes.iter().zip(upstream).zip(layout.element_blocks()) {
        for (sums, slope) in sums.chunks_mut(layout.blocks()).zip([slopes.scale, slopes.zero_point])
        {
            sums[block] += f64::from(gradient) * f64::from(slope) * f64::from(factor);
        }
    }
    Ok([passed, sums.into_iter().map(|sum| sum as f32).collect()])
}

/// Each block's scale, with any outer scale multiplied in, and then each block's zero point or
/// offset if the scheme has them.
///
/// # Errors
///
/// [`Error::Length`](crate::Error::Length), and that of [`Layout::param_floats`].
pub fn params_to_floats(params: &[u32], layout: &Layout) -> Result<Vec<f32>> {
    let (reader, count) = (QParamReader::checked(layout, params)?, layout.param_floats()?);
    let floats =
        (0..layout.blocks()).map(|block| learned::floats(reader.stored(block), layout.format()));
    Ok(floats
        .clone()
        .map(|block| block.scale)
        .chain(floats.map(|block| block.zero_point))
        .take(count)
        .collect())
}

/// The parameters nearest to any [floats](params_to_floats). Each is kept within what the scheme
/// can store, and NaN counts as zero.
///
/// # Errors
///
/// [`Error::Length`](crate::Error::Length), and that of [`Layout::param_floats`].
pub fn params_from_floats(floats: &[f32], layout: &Layout) -> Result<Vec<u32>> {
    check_length("floats", layout.param_floats()?, floats.len())?;
    let (format, blocks) = (layout.format(), layout.blocks());
    let tensor_scale =
        layout.over_scales().map_or(0, |outer| choose(floats, &outer)[0].stored.scale);
    let stored = (0..blocks).map(|block| {
        let siblings = layout.siblings(block);
        let outer = match format.has_super_blocks() {
            true => learned::shared_code(floats, siblings.start, siblings.end, blocks, format),
            false => tensor_scale,
        };
        let wanted =
            QParams { scale: floats[block], zero_point: floats[floats.len() - blocks + block] };
        learned::rounded(wanted, outer, format)
    });
    Ok(pack_stored(layout, stored))
}

/// Each block's smallest value, and then each one's largest. NaN does not count, and a block with
/// nothing else has the first above the second.
///
/// # Errors
///
/// Also that of [`Scheme::check_range_suffices`](crate::Scheme::check_range_suffices).
#[doc(hidden)]
pub fn ranges(input: &[f32], layout: &Layout) -> Result<Vec<f32>> {
    choose_qparams(input, &layout.ends()?).map(bytemuck::cast_vec)
}

/// Counts the finite values into [`HISTOGRAM_BINS`] even bins over a range. Those outside it count
/// at its ends.
#[doc(hidden)]
pub fn histogram(input: &[f32], [low, high]: [f32; 2]) -> Vec<u32> {
    let (mut counts, density) = (vec![0; HISTOGRAM_BINS], histogram::bins_per_half(low, high));
    for &value in input {
        counts[histogram::bin(value, low, density)] += u32::from(histogram::counts(value));
    }
    counts
}

/// Decodes.
pub fn dequantize<B: AsRef<[u32]>>(packed: &Packed<B>) -> Vec<f32> {
    let (code, reader, format) = (packed.code_reader(), packed.qparams(), packed.layout.format());
    let decode = |(index, block)| {
        let qparams = qparams::decode(reader.stored(block), format);
        encoding::decode(code(index), qparams, format.element.table(), format)
    };
    packed.layout.element_blocks().enumerate().map(decode).collect()
}

/// `input · weightᵀ` for an input of `rows` rows, summed in `f64`.
///
/// # Errors
///
/// [`Error::Length`](crate::Error::Length) for a slice that does not match the layout, [`Error::Shape`](crate::Error::Shape) for a weight that is
/// no matrix, and [`Error::TooLarge`](crate::Error::TooLarge).
pub fn matmul<B: AsRef<[u32]>>(input: &[f32], rows: usize, weight: &Packed<B>) -> Result<Vec<f32>> {
    let [outputs, inputs] = weight.layout.matrix()?;
    check_length("input", rows.saturating_mul(inputs), input.len())?;
    let weight = dequantize(weight);
    let dot = |index: usize| {
        let input = &input[index / outputs * inputs..][..inputs];
        let products = input.iter().zip(&weight[index % outputs * inputs..]);
        products.map(|(&x, &w)| f64::from(x) * f64::from(w)).sum::<f64>() as f32
    };
    Ok((0..crate::tensor::layout::checked_elements(&[rows, outputs])?).map(dot).collect())
}

/// What a [`W8A8Layer`] gives. `bias` is empty, or has a value for each output.
///
/// # Errors
///
/// Also [`Error::Shape`](crate::Error::Shape) for an operand that is not in the layer's layout.
pub fn w8a8<B: AsRef<[u32]>>(
    layer: &W8A8Layer,
    [input, weight]: [&Packed<B>; 2],
    bias: &[f32],
) -> Result<Vec<f32>> {
    layer.check_operands([&input.layout, &weight.layout], bias.len())?;
    let qparams = |packed: &Packed<B>, row| {
        qparams::decode(
            packed.qparams().stored(packed.layout.first_block(row)),
            packed.layout.format(),
        )
    };
    let (inputs, weights) = (input.code_reader(), weight.code_reader());
    let (positions, outputs, terms) = (layer.positions(), layer.weight.rows(), layer.weight.cols());
    let value = |index: usize| {
        let (row, output) = (index / positions / outputs, index / positions % outputs);
        let (of_input, of_weight) = (qparams(input, row), qparams(weight, output));
        let products = (0..terms).filter_map(|term| {
            let col = layer.column(index % positions, output, term)?;
            let left = inputs(row * layer.input.cols() + col) as i32 - of_input.zero_point as i32;
            Some(left * (weights(output * terms + term) as i32 - of_weight.zero_point as i32))
        });
        products.sum::<i32>() as f32 * (of_input.scale * of_weight.scale)
            + bias.get(output).unwrap_or(&0.0)
    };
    Ok((0..layer.output_shape().iter().product()).map(value).collect())
}

/// Applies `rule` to each value, its block's choice and its noise. Also returns the parameters used.
fn map<T>(
    input: &[f32],
    layout: &Layout,
    params: Option<&[u32]>,
    rule: impl Fn(f32, Choice, f32) -> T,
) -> Result<(Vec<T>, Vec<u32>)> {
    check_length("input", layout.elements(), input.len())?;
    let choices = match params.map(|words| QParamReader::checked(layout, words)).transpose()? {
        Some(reader) => {
            (0..layout.blocks()).map(|block| given(reader.stored(block), layout)).collect()
        }
        None => choose(input, layout),
    };
    let key = layout.scheme().noise_key();
    let results = (input.iter().zip(layout.element_blocks()).enumerate())
        .map(|(index, (&x, block))| rule(x, choices[block], noise::uniform(key, index as u32)));
    let chosen = || pack_stored(layout, choices.iter().map(|choice| choice.stored));
    Ok((results.collect(), params.map_or_else(chosen, <[_]>::to_vec)))
}

fn given(stored: RawQParams, layout: &Layout) -> Choice {
    Choice { stored, inverse: qparams::inverse(stored, layout.format()) }
}

fn choose(input: &[f32], layout: &Layout) -> Vec<Choice> {
    match layout.format().rule {
        _ if layout.param_words() == 0 => {
            vec![given(RawQParams::default(), layout); layout.blocks()]
        }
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
        let lead = min_max::lead(value, format);
        if !value.is_nan() && lead > *highest {
            (*highest, extent.sign) = (lead, value.to_bits());
        }
    });
    extents.into_iter().map(|(extent, _)| min_max::choose(extent, outer, format)).collect()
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
    let (format, cols) = (layout.format(), layout.format().search_cols());
    let mut stored = vec![RawQParams::default(); layout.blocks()];
    for (row, blocks) in input.chunks(layout.cols()).zip(stored.chunks_mut(layout.grid_cols())) {
        for (values, blocks) in
            row.chunks(cols).zip(blocks.chunks_mut(cols / format.search_block_size()))
        {
            search::search_into(values, blocks, format);
        }
    }
    stored.into_iter().map(|stored| given(stored, layout)).collect()
}
