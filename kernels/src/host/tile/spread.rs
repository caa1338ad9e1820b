//! Writing out each block's step for each of its elements.

use crate::{
    format::{Format, Origin},
    host::{known::with_side, memory::Aligned},
    step::Step,
};

/// Steps are written this many at a time, past the block's end if need be.
const STRIDE: usize = 16;

/// Steps side by side.
pub(in crate::host) struct Steps {
    pub scales: Aligned,
    pub origins: Aligned,
}

impl Steps {
    pub fn new(count: usize, format: Format) -> Self {
        let [scales, mut origins] = [count + STRIDE; 2].map(Aligned::new);
        origins.fill(format.implied_zero());
        Self { scales, origins }
    }

    #[inline(always)]
    pub fn set(&mut self, index: usize, step: Step) {
        (self.scales[index], self.origins[index]) = (step.scale, step.origin);
    }

    /// Gives the first `count` their blocks' steps. The first block is `sides[0]` long.
    /// Room is made only here, as many tiles never need it.
    #[inline(always)]
    pub fn spread(&mut self, blocks: &Self, count: usize, sides: [usize; 2], format: &Format) {
        if self.scales.len() < count + STRIDE {
            *self = Self::new(count, *format);
        }
        spread(&blocks.scales, sides, &mut self.scales[..count + STRIDE]);
        if format.origin != Origin::Implied {
            spread(&blocks.origins, sides, &mut self.origins[..count + STRIDE]);
        }
    }
}

/// Returns the blocks done.
#[inline(always)]
fn spread_whole(blocks: &[f32], side: usize, elements: &mut [f32]) -> usize {
    for (own, &value) in elements.chunks_exact_mut(side).zip(blocks) {
        own.fill(value);
    }
    elements.len() / side
}

/// `elements` has a spare [`STRIDE`] at its end.
#[inline(always)]
fn spread(blocks: &[f32], [first, side]: [usize; 2], elements: &mut [f32]) {
    let count = elements.len() - STRIDE;
    let aligned = if first == side { &mut elements[..count] } else { &mut [] };
    // Blocks of 16 would be compiled to scatters.
    let whole = with_side!(side in [32, 64, 128], spread_whole(blocks, side, aligned));
    let (mut at, mut end) = (whole * side, whole * side + first);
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
        (at, end) = (stop, end + side);
    }
}
