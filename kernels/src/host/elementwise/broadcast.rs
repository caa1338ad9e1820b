//! Writing out each block's step for each of its elements.

use crate::{format::{Format, ZeroKind, qparams::QParams}, host::{simd::specialize::with_side, runtime::memory::Aligned}};

/// Steps are written this many at a time, past the block's end if need be.
const STRIDE: usize = 16;

/// Steps side by side.
pub(in crate::host) struct Steps {
    pub scales: Aligned,
    pub zero_points: Aligned,
}

impl Steps {
    pub fn new(count: usize, format: Format) -> Self {
        let [scales, mut zero_points] = [count + STRIDE; 2].map(Aligned::new);
        zero_points.fill(format.implied_zero());
        Self { scales, zero_points }
    }

    #[inline(always)]
    pub fn set(&mut self, index: usize, step: QParams) {
        (self.scales[index], self.zero_points[index]) = (step.scale, step.zero_point);
    }

    /// Gives the first `count` their blocks' steps. The first block is `sides[0]` long.
    /// Room is made only here, as many tiles never need it.
    #[inline(always)]
    pub fn spread(&mut self, blocks: &Self, count: usize, block_sizes: [usize; 2], format: &Format) {
        if self.scales.len() < count + STRIDE {
            *self = Self::new(count, *format);
        }
        spread(&blocks.scales, block_sizes, &mut self.scales[..count + STRIDE]);
        if format.zero_point != ZeroKind::Implied {
            spread(&blocks.zero_points, block_sizes, &mut self.zero_points[..count + STRIDE]);
        }
    }
}

/// Returns the blocks done.
#[inline(always)]
fn spread_whole(blocks: &[f32], block_size: usize, elements: &mut [f32]) -> usize {
    for (own, &value) in elements.chunks_exact_mut(block_size).zip(blocks) {
        own.fill(value);
    }
    elements.len() / block_size
}

/// `elements` has a spare [`STRIDE`] at its end.
#[inline(always)]
fn spread(blocks: &[f32], [first, block_size]: [usize; 2], elements: &mut [f32]) {
    let count = elements.len() - STRIDE;
    let aligned = if first == block_size { &mut elements[..count] } else { &mut [] };
    // Blocks of 16 would be compiled to scatters.
    let whole = with_side!(block_size in [32, 64, 128], spread_whole(blocks, block_size, aligned));
    let (mut at, mut end) = (whole * block_size, whole * block_size + first);
    for &value in &blocks[whole..] {
        let stop = end.min(count);
        while at < stop {
            // SAFETY: `at` is below `count`. A check here would take longer than the stores.
            unsafe { elements.get_unchecked_mut(at..at + STRIDE).fill(value) };
            at += STRIDE;
        }
        if stop == count {
            break;
        }
        (at, end) = (stop, end + block_size);
    }
}
