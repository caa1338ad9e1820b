//! Repeating each block's qparams for each of its values.

use crate::{
    format::{Format, ZeroKind, qparams::QParams},
    host::{runtime::memory::Aligned, simd::lanes::MAX_LANES},
};

/// Qparams as one array for each member, which is how vectors load them.
pub(super) struct QParamArrays {
    pub scales: Aligned,
    pub zero_points: Aligned,
}

/// Where a tile's blocks begin and end.
#[derive(Clone, Copy)]
pub(super) struct BlockSizes {
    /// The first block may have begun in an earlier tile.
    pub first: usize,
    pub others: usize,
}

impl QParamArrays {
    pub fn new(count: usize, format: Format) -> Self {
        let [scales, mut zero_points] = [count + 2 * MAX_LANES; 2].map(Aligned::new);
        zero_points.fill(format.implied_zero());
        Self { scales, zero_points }
    }

    #[inline(always)]
    pub fn set(&mut self, index: usize, qparams: QParams) {
        (self.scales[index], self.zero_points[index]) = (qparams.scale, qparams.zero_point);
    }

    /// Gives the first `count` values their blocks' qparams. It grows as it needs to.
    #[inline(always)]
    pub fn broadcast(&mut self, blocks: &Self, count: usize, sizes: BlockSizes, format: Format) {
        if self.scales.len() < count + 2 * MAX_LANES {
            *self = Self::new(count, format);
        }
        repeat(&blocks.scales, count, sizes, &mut self.scales);
        if format.zero_point != ZeroKind::Implied {
            repeat(&blocks.zero_points, count, sizes, &mut self.zero_points);
        }
    }
}

/// It writes whole vectors, so `values` has room for two more.
#[inline(always)]
fn repeat(blocks: &[f32], count: usize, sizes: BlockSizes, values: &mut [f32]) {
    if sizes.others == 1 {
        return values[..count].copy_from_slice(&blocks[..count]);
    }
    if sizes.first == 32 && sizes.others == 32 {
        // With a constant length, a block is two stores.
        for (values, &block) in
            values.as_chunks_mut::<32>().0.iter_mut().zip(&blocks[..count.div_ceil(32)])
        {
            *values = [block; 32];
        }
        return;
    }
    let (mut at, mut end, mut block) = (0, sizes.first, 0);
    while at < count {
        values[at..at + MAX_LANES].fill(blocks[block]);
        at += MAX_LANES;
        if at >= end {
            (at, end, block) = (end, end + sizes.others, block + 1);
        }
    }
}
