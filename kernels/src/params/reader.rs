//! Looking up blocks in a parameter buffer.

use super::Params;
use crate::{
    Layout, Result, bits,
    error::check_capacity,
    step::{self, Step, Stored},
};

#[derive(Clone, Copy)]
pub(crate) struct StepReader<'a> {
    pub layout: &'a Layout,
    pub scales: &'a [u32],
    pub origins: &'a [u32],
    pub outers: &'a [u32],
}

impl<'a> StepReader<'a> {
    pub fn new(layout: &'a Layout, words: &'a [u32]) -> Self {
        let (own, outers) = words.split_at(layout.outer_start());
        let (scales, origins) = own.split_at(layout.scale_words());
        Self { layout, scales, origins, outers }
    }

    pub fn checked(layout: &'a Layout, words: &'a [u32]) -> Result<Self> {
        check_capacity("parameters", layout.param_words(), words.len())?;
        Ok(Self::new(layout, words))
    }

    #[inline(always)]
    pub fn stored(&self, block: usize) -> Stored {
        let format = self.layout.format();
        Stored {
            scale: field(self.scales, block, format.scale_bits()),
            origin: field(self.origins, block, format.origin_bits()),
            outer: field(self.outers, self.layout.outer_of(block), format.outer_bits()),
        }
    }

    #[inline(always)]
    pub fn outer(&self, index: usize) -> Step {
        let format = self.layout.format();
        step::outer(field(self.outers, index, format.outer_bits()), format)
    }

    pub fn params(&self) -> Params {
        let format = self.layout.format();
        let blocks = (0..self.layout.blocks()).map(|block| self.stored(block));
        let origins = blocks.clone().map(|stored| step::own_origin(stored.origin, format));
        let outers = (0..self.layout.outers()).map(|index| self.outer(index));
        let scales: Vec<_> = blocks.map(|stored| step::own_scale(stored.scale, format)).collect();
        let outer_scales: Vec<_> = outers.clone().map(|outer| outer.scale).collect();
        let params = Params::new(scales).with_outer_scales(outer_scales);
        if format.has_offset() {
            let outer_offsets: Vec<_> = outers.map(|outer| outer.origin).collect();
            params.with_offsets(origins.collect::<Vec<_>>()).with_outer_offsets(outer_offsets)
        } else if format.integer().is_some() {
            let zero_points = origins.map(|zero| zero as i32 - format.element.code_offset());
            params.with_zero_points(zero_points.collect::<Vec<_>>())
        } else {
            params
        }
    }
}

#[inline(always)]
fn field(words: &[u32], index: usize, bits: usize) -> u32 {
    if bits == 0 { 0 } else { bits::read(words, index, bits) }
}
