//! What this crate's kernels are tested with, for testing your own: every format, inputs that break
//! careless code, and comparisons. [`reference`](mod@crate::reference) gives the expected values.
//! Later releases may give other schemes and inputs.

use cubecl::ir::FloatKind;

use crate::{
    Error, Packed, Result, Scheme,
    error::check_length,
    format::{
        Format,
        element::{Element, Minifloat},
        exact::INFINITY,
        noise,
    },
    reference,
};

const FORMATS: &str = "int8-channel int4-g32 uint4-g32 int3-g64 uint4-g32-offset int4-g32-seed=1 \
    f16 bf16 e4m3-channel e5m2 e2m1-g32 mxfp8 mxfp8_e5m2 mxfp6 mxfp6_e3m2 mxfp4 nvfp4 nf4-g64 \
    nf4-g64-e4m3 table(-1,-0.5,-0.25,0,0.125,0.5,1)-g32 binary-g128 ternary-g128 bitnet";

/// A scheme for each element, the usual kinds of scale and each of ggml's types.
#[expect(clippy::missing_panics_doc, reason = "the names are fixed")]
pub fn schemes() -> Vec<Scheme> {
    let names =
        FORMATS.split_whitespace().chain(crate::scheme::ggml::TYPES.iter().map(|kind| kind.name));
    names.map(|name| name.parse().expect("each is a scheme's name")).collect()
}

/// Bell-shaped values whose magnitude changes every few elements, so that a wrong scale shows.
pub fn random(seed: u64, count: usize) -> Vec<f32> {
    let keys = [0, 1, 2].map(|stream| noise::key(seed.wrapping_mul(3).wrapping_add(stream)));
    let value = |index: usize| {
        let [first, second] = [0, 1].map(|stream| noise::uniform(keys[stream], index as u32));
        (0.1 + 1.9 * noise::uniform(keys[2], (index / 13) as u32))
            * (2.0 * first + 2.2 * second - 2.0)
    };
    (0..count).map(value).collect()
}

/// Rows of `cols` values, each with its name. Every scheme decodes them to finite values, unless it
/// is set to overflow.
pub fn awkward_rows(cols: usize) -> Vec<(&'static str, Vec<f32>)> {
    let patterns: [(_, &[f32]); 12] = [
        ("zero", &[0.0]),
        ("negative zero", &[-0.0]),
        ("constant", &[3.0]),
        ("negative constant", &[-3.0]),
        ("ties", &[-8.0, 0.5, 1.5, 2.5, -0.5, -1.5, 8.0, 0.25, 0.75, 3.5, -5.0]),
        ("outlier", &[1e-3, -2e-3, 1e4, 0.0, 3e-3, -1e-3, 2e-3]),
        ("tiny", &[1e-30, -2e-30, 0.0, 1e-31, 3e-30]),
        ("subnormal", &[1e-40, -1e-42, 1.2e-38, 0.0]),
        ("huge", &[f32::MAX, f32::MIN, 3e38, -1e38, 1.0, 0.0]),
        ("infinite", &[f32::INFINITY, f32::NEG_INFINITY, 1.0, -1.0, 0.0]),
        ("some NaN", &[f32::NAN, -f32::NAN, 7.0, -1.0, 2.0, 0.0]),
        ("all NaN", &[f32::NAN]),
    ];
    patterns
        .map(|(name, values)| (name, values.iter().copied().cycle().take(cols).collect()))
        .into()
}

/// Checks that values are equal. NaN equals NaN, and subnormals, which GPUs may flush, equal zero.
///
/// # Errors
///
/// [`Error::Length`], or [`Error::Mismatch`] for the first value that differs.
pub fn compare(actual: &[f32], expected: &[f32]) -> Result<()> {
    let budget =
        |index: usize| if expected[index].is_subnormal() { f32::MIN_POSITIVE } else { 0.0 };
    compare_within(actual, expected, budget)
}

/// Checks that each value is within its index's budget of the expected one.
///
/// # Errors
///
/// As [`compare`].
pub fn compare_within(
    actual: &[f32],
    expected: &[f32],
    budget: impl Fn(usize) -> f32,
) -> Result<()> {
    check_length("actual", expected.len(), actual.len())?;
    for (index, (&actual, &expected)) in actual.iter().zip(expected).enumerate() {
        let is_equal = actual == expected || (actual.is_nan() && expected.is_nan());
        let budget = if is_equal { continue } else { budget(index) };
        if !(..=budget).contains(&(actual - expected).abs()) {
            return Err(Error::Mismatch { index, actual, expected, budget });
        }
    }
    Ok(())
}

/// The largest relative error of storing a result in a tensor of this type.
fn rounding_of(dtype: FloatKind) -> f64 {
    2f64.powi(match dtype {
        FloatKind::F16 => -11,
        FloatKind::BF16 => -8,
        _ => -24,
    })
}

/// The relative error that a matmul's terms may have, beyond one rounding of each weight.
fn term_error(format: Format, dtype: FloatKind, rows: usize) -> f64 {
    let (least, half, is_batch) = match dtype {
        FloatKind::TF32 => (-10, Minifloat::F16, true),
        FloatKind::F16 => (-16, Minifloat::F16, rows > 2),
        FloatKind::BF16 => (-16, Minifloat::BF16, rows > 2),
        _ => return 2f64.powi(-16),
    };
    let is_codebook = matches!(format.element, Element::Table(_));
    let rounds_qparams = format.may_round_qparams() && !format.has_exact_qparams(half);
    let roundings = match (is_batch && (rounds_qparams || is_codebook), format.has_offset()) {
        (false, _) => u32::from(is_codebook),
        // The scale and the product.
        (true, false) => 2 + u32::from(is_codebook),
        // The offset too, and the scaled level can be over twice the weight.
        (true, true) => 5,
    };
    2f64.powi(least) + f64::from(roundings) / f64::from(2 << half.mantissa)
}

/// Checks `input · weightᵀ`, computed for an input of `dtype`, against the product in `f64`.
///
/// The budget is one rounding of the result to `dtype`, and 2^-16 of the sum of the terms'
/// magnitudes. In a 16-bit type the weights, or a codebook's levels, may be rounded to its precision.
/// With over two input rows, so may the scales and offsets of codes of up to 6 bits.
/// Pass `TF32` for an `f32` batch on Hopper, where both operands are rounded to 11 bits.
/// Against signs or integers of 1, 2 or 4 bits, each value of up to two input rows may be off by
/// 2^-22 of the largest in its run of 32, or of 2^-105 if that is more. Kernels multiply offsets
/// apart, so a row of weights that all cancel theirs may miss the budget.
///
/// # Errors
///
/// Those of [`compare`] and [`reference::matmul`].
pub fn compare_matmul<B: AsRef<[u32]>>(
    actual: &[f32],
    input: &[f32],
    weight: &Packed<B>,
    dtype: FloatKind,
) -> Result<()> {
    let [outputs, cols] = weight.layout.matrix()?;
    let rows = input.len().checked_div(cols).or(actual.len().checked_div(outputs)).unwrap_or(0);
    let expected = reference::matmul(input, rows, weight)?;
    let decoded = reference::dequantize(weight);
    let rounding = rounding_of(dtype);
    let term_error = term_error(weight.layout.format(), dtype, rows);
    let operands = |index: usize| {
        (&input[index / outputs * cols..][..cols], &decoded[index % outputs * cols..][..cols])
    };
    let sum = |index: usize, term: &dyn Fn(f32, f32) -> f64| -> f64 {
        let (values, weights) = operands(index);
        values.iter().zip(weights).map(|(&x, &w)| term(x, w)).sum()
    };
    let is_fixed_point = rows <= 2 && weight.layout.format().has_narrow_integers();
    let fixed_point_error = |index: usize| -> f64 {
        let (values, weights) = operands(index);
        let runs = values.chunks(32).zip(weights.chunks(32));
        let error = |(values, weights): (&[f32], &[f32])| {
            let largest = values.iter().fold(2f32.powi(-105), |largest, x| largest.max(x.abs()));
            f64::from(largest) * weights.iter().map(|&w| f64::from(w.abs())).sum::<f64>()
        };
        2f64.powi(-22) * runs.map(error).sum::<f64>()
    };
    let within = |expected: &[f32]| {
        compare_within(actual, expected, |index| {
            let terms = sum(index, &|x, w| (f64::from(x) * f64::from(w)).abs());
            // An f16 result has subnormals.
            let least = if dtype == FloatKind::F16 { 2f64.powi(-25) } else { 0.0 };
            let fixed = if is_fixed_point { fixed_point_error(index) } else { 0.0 };
            (rounding * f64::from(expected[index].abs()) + term_error * terms + least + fixed)
                as f32
        })
    };
    within(&expected).or_else(|error| {
        let short = |w: f32| {
            let leading = f32::from_bits(w.to_bits() & INFINITY).max(f32::MIN_POSITIVE);
            let unit = 2.0 * rounding * f64::from(leading);
            (f64::from(w) / unit).round_ties_even() * unit
        };
        let product = |index| sum(index, &|x, w| f64::from(x) * short(w)) as f32;
        within(&(0..expected.len()).map(product).collect::<Vec<_>>()).or(Err(error))
    })
}
