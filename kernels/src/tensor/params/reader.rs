//! Looking up blocks in a parameter buffer.

use std::ops::RangeInclusive;

use super::Params;
use crate::{
    Error, Layout, Result, ScaleType,
    error::check_capacity,
    format::{
        Scale, bits,
        qparams::{self, QParams, RawQParams},
        scale,
    },
};

#[derive(Clone, Copy)]
pub(crate) struct QParamReader<'a> {
    pub layout: &'a Layout,
    pub scales: &'a [u32],
    pub zero_points: &'a [u32],
    pub outers: &'a [u32],
}

impl<'a> QParamReader<'a> {
    pub fn new(layout: &'a Layout, words: &'a [u32]) -> Self {
        let (per_block, outers) = words.split_at(layout.outer_start());
        let (scales, zeros) = per_block.split_at(layout.scale_words());
        Self { layout, scales, zero_points: zeros, outers }
    }

    pub fn checked(layout: &'a Layout, words: &'a [u32]) -> Result<Self> {
        check_capacity("parameters", layout.param_words(), words.len())?;
        Ok(Self::new(layout, words))
    }

    #[inline(always)]
    pub fn stored(&self, block: usize) -> RawQParams {
        let format = self.layout.format();
        RawQParams {
            scale: code(self.scales, block, format.scale_bits()),
            zero_point: code(self.zero_points, block, format.zero_point_bits()),
            outer: code(self.outers, self.layout.outer_of(block), format.outer_bits()),
        }
    }

    #[inline(always)]
    pub fn outer(&self, index: usize) -> QParams {
        let format = self.layout.format();
        qparams::outer(code(self.outers, index, format.outer_bits()), format)
    }

    pub fn params(&self) -> Params {
        let format = self.layout.format();
        let blocks = (0..self.layout.blocks()).map(|block| self.stored(block));
        let zeros =
            blocks.clone().map(|stored| qparams::block_zero_point(stored.zero_point, format));
        let outers = (0..self.layout.outers()).map(|index| self.outer(index));
        let scales: Vec<_> =
            blocks.map(|stored| qparams::block_scale(stored.scale, format)).collect();
        let outer_scales: Vec<_> = outers.clone().map(|outer| outer.scale).collect();
        let params = Params::new(scales).with_outer_scales(outer_scales);
        if format.has_offset() {
            let outer_offsets: Vec<_> = outers.map(|outer| outer.zero_point).collect();
            params.with_offsets(zeros.collect::<Vec<_>>()).with_outer_offsets(outer_offsets)
        } else if format.integer().is_some() {
            let zero_points = zeros.map(|zero| zero as i32 - format.element.code_offset());
            params.with_zero_points(zero_points.collect::<Vec<_>>())
        } else {
            params
        }
    }

    /// Checks that no scale or offset is an infinity or NaN, which the kernels do not decode.
    pub fn check_finite(&self) -> Result<()> {
        let (layout, format) = (self.layout, self.layout.format());
        let check = |tensor, words, (count, stride, first), scale_type: ScaleType| {
            let range = -scale_type.max()..=scale_type.max();
            (0..count).try_for_each(|index: usize| {
                let code = bits::read(words, index * stride + first, scale_type.bits());
                check_float(tensor, index, scale::decode_any(code, scale_type), &range)
            })
        };
        let offsets = usize::from(format.has_offset());
        let (blocks, outers) = (layout.blocks(), layout.outers());
        match format.scale {
            Scale::None => Ok(()),
            Scale::Float(scale_type) => {
                check("scales", self.scales, (blocks, 1, 0), scale_type)?;
                check("offsets", self.zero_points, (offsets * blocks, 1, 0), scale_type)?;
                check("outer_scales", self.outers, (outers, 1, 0), ScaleType::F32)
            }
            Scale::Multiple { .. } => {
                check("outer_scales", self.outers, (outers, 1 + offsets, 0), ScaleType::F16)?;
                check("outer_offsets", self.outers, (offsets * outers, 2, 1), ScaleType::F16)
            }
        }
    }
}

#[inline(always)]
fn code(words: &[u32], index: usize, bits: usize) -> u32 {
    if bits == 0 { 0 } else { bits::read(words, index, bits) }
}

pub(super) fn check_float(
    tensor: &'static str,
    index: usize,
    value: f32,
    range: &RangeInclusive<f32>,
) -> Result<()> {
    let (min, max) = (*range.start(), *range.end());
    if range.contains(&value) {
        Ok(())
    } else {
        Err(Error::Scale { tensor, index, value, min, max })
    }
}
