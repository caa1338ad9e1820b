//! A tensor's parameters, as plain numbers and as the words of a parameter buffer.

mod reader;

use std::ops::RangeInclusive;

pub(crate) use self::reader::QParamReader;
use self::reader::check_float;
use crate::{
    Layout, Result, ScaleType,
    error::{check_length, check_range},
    format::{Format, Rule, Scale, ZeroKind, bits, qparams::RawQParams, rounding::Rounding, scale},
};

/// What decodes each block, in row-major order of [`Layout::grid`]:
///
/// `value = (level(code) - zero_point) * scale * outer_scale + offset * outer_offset`
///
/// A list that the scheme does not have is empty.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Params {
    /// The distance between neighbouring levels. In ggml's two-level types these are integers.
    pub scales: Vec<f32>,
    /// The codes that stand for zero. Left empty, each is the scheme's own: the middle code if it
    /// is symmetric, and 0 if it is affine.
    pub zero_points: Vec<i32>,
    /// What is added to the scaled levels.
    pub offsets: Vec<f32>,
    /// One for a tensor with E4M3 scales. In ggml's two-level types, one for every 256 columns.
    pub outer_scales: Vec<f32>,
    /// One for every 256 columns, in those of the two-level types that have offsets.
    pub outer_offsets: Vec<f32>,
}

impl Params {
    /// Scales alone.
    pub fn new(scales: impl Into<Vec<f32>>) -> Self {
        let [offsets, outer_scales, outer_offsets] = Default::default();
        Self {
            scales: scales.into(),
            zero_points: Vec::new(),
            offsets,
            outer_scales,
            outer_offsets,
        }
    }

    /// Adds a zero point for each scale.
    #[must_use]
    pub fn with_zero_points(self, zero_points: impl Into<Vec<i32>>) -> Self {
        Self { zero_points: zero_points.into(), ..self }
    }

    /// Adds an offset for each scale.
    #[must_use]
    pub fn with_offsets(self, offsets: impl Into<Vec<f32>>) -> Self {
        Self { offsets: offsets.into(), ..self }
    }

    /// Adds the scales that blocks share.
    #[must_use]
    pub fn with_outer_scales(self, outer_scales: impl Into<Vec<f32>>) -> Self {
        Self { outer_scales: outer_scales.into(), ..self }
    }

    /// Adds the factors that blocks' offsets share.
    #[must_use]
    pub fn with_outer_offsets(self, outer_offsets: impl Into<Vec<f32>>) -> Self {
        Self { outer_offsets: outer_offsets.into(), ..self }
    }

    /// Checks the values and packs them as a parameter buffer of `layout`. Each is rounded to the
    /// nearest that the scheme can store.
    ///
    /// # Errors
    ///
    /// [`Error::Length`](crate::Error::Length), [`Error::Scale`](crate::Error::Scale) or [`Error::OutOfRange`](crate::Error::OutOfRange).
    pub fn pack(&self, layout: &Layout) -> Result<Vec<u32>> {
        let (format, blocks) = (layout.format(), layout.blocks());
        let if_offset = |count| if format.has_offset() { count } else { 0 };
        let encode = |value: f32| match format.scale {
            Scale::None => 0,
            Scale::Float(scale_type) => scale::encode(value, scale_type),
            Scale::Multiple { zero, .. } => (value.round_ties_even() + zero as f32) as u32,
        };
        let range = scale_range(format);
        let scales = codes("scales", &self.scales, blocks, &range, encode)?;
        let zero_points = self.zero_point_codes(layout)?;
        let (sign, range) = match format.has_super_blocks() {
            true => (-1.0, -*range.end()..=0.0),
            false => (1.0, range),
        };
        let offsets =
            codes("offsets", &self.offsets, if_offset(blocks), &range, |x| encode(sign * x))?;

        let (outer_type, range) = match format.has_super_blocks() {
            true => (ScaleType::F16, -ScaleType::F16.max()..=ScaleType::F16.max()),
            false => (ScaleType::F32, 0.0..=f32::from_bits(format.outer().limits.high)),
        };
        let encode = |value| scale::encode(value, outer_type);
        let count = layout.outers();
        let low = codes("outer_scales", &self.outer_scales, count, &range, encode)?;
        let high = codes("outer_offsets", &self.outer_offsets, if_offset(count), &range, encode)?;

        let zeros = if format.has_offset() { offsets } else { zero_points };
        let or_zero = |codes: &[u32], index: usize| codes.get(index).copied().unwrap_or(0);
        let stored = scales.into_iter().enumerate().map(|(block, scale)| {
            let at = layout.outer_of(block);
            let outer = or_zero(&low, at) | or_zero(&high, at) << 16;
            RawQParams { scale, zero_point: zeros[block], outer }
        });
        Ok(pack_stored(layout, stored))
    }

    /// Reads a parameter buffer of `layout`.
    ///
    /// # Errors
    ///
    /// [`Error::Length`](crate::Error::Length) if the buffer is short.
    pub fn unpack(layout: &Layout, words: &[u32]) -> Result<Self> {
        Ok(QParamReader::checked(layout, words)?.params())
    }

    fn zero_point_codes(&self, layout: &Layout) -> Result<Vec<u32>> {
        let format = layout.format();
        if !self.zero_points.is_empty() {
            check_length("zero_points", layout.blocks(), self.zero_points.len())?;
        }
        let offset = format.element.code_offset();
        let implied = format.implied_zero() as i32 - offset;
        let (default, range) = match format.zero_point {
            ZeroKind::ZeroPoint => (0, format.element.code_range(0)),
            _ => (implied, (implied.into(), implied.into())),
        };
        let code = |index: usize| {
            let zero = self.zero_points.get(index).copied().unwrap_or(default);
            check_range("zero_points", index, zero.into(), range).map(|()| (zero + offset) as u32)
        };
        (0..layout.blocks()).map(code).collect()
    }
}

/// What a given scale may be. Other tools write zero and negative ones, so those are taken
/// wherever they decode and encode soundly.
fn scale_range(format: Format) -> RangeInclusive<f32> {
    let scale_type = match format.scale {
        Scale::None => return 1.0..=1.0,
        Scale::Multiple { .. } => return format.multiples().0..=format.multiples().1,
        Scale::Float(scale_type) => scale_type,
    };
    let min = match format.rule {
        _ if scale_type == ScaleType::E8M0 || format.rounding == Rounding::Quotient => {
            scale_type.min()
        }
        Rule::Ggml(_) | Rule::Search { .. } => -scale_type.max(),
        _ if format.has_offset() => -scale_type.max(),
        _ => 0.0,
    };
    min..=scale_type.max()
}

fn codes(
    tensor: &'static str,
    values: &[f32],
    count: usize,
    range: &RangeInclusive<f32>,
    encode: impl Fn(f32) -> u32,
) -> Result<Vec<u32>> {
    check_length(tensor, count, values.len())?;
    let code = |(index, &value)| check_float(tensor, index, value, range).map(|()| encode(value));
    values.iter().enumerate().map(code).collect()
}

/// Packs every block's codes.
pub(crate) fn pack_stored(layout: &Layout, blocks: impl Iterator<Item = RawQParams>) -> Vec<u32> {
    let format = layout.format();
    let mut words = vec![0; layout.param_words()];
    let [zero_points, outers] = [layout.scale_words(), layout.outer_start()];
    for (block, stored) in blocks.enumerate() {
        for (start, index, bits, code) in [
            (0, block, format.scale_bits(), stored.scale),
            (zero_points, block, format.zero_point_bits(), stored.zero_point),
            (outers, layout.outer_of(block), format.outer_bits(), stored.outer),
        ] {
            if bits > 0 {
                bits::write(&mut words[start..], index, bits, code);
            }
        }
    }
    words
}
