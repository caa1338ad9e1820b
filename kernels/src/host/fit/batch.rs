//! Choosing for several blocks at once, in loops that vectorize.

use crate::{
    fit::extent::{self, Extent},
    format::Format,
    step,
};

/// The blocks that are chosen for in one vector.
pub(super) const BATCH: usize = 8;

#[derive(Clone, Copy, Default)]
pub(super) struct Batch {
    /// Those of the scales, and of the origins.
    pub fields: [[u32; BATCH]; 2],
    /// The scales and the origins of the steps, and then of the aims.
    steps: [[[f32; BATCH]; 2]; 2],
}

impl Batch {
    /// For the first blocks with these ranges and signs.
    #[inline(always)]
    pub fn choose([lows, highs]: [&[f32]; 2], signs: &[u32], outer: u32, format: Format) -> Self {
        let (lows, highs, signs) = (&lows[..BATCH], &highs[..BATCH], &signs[..BATCH]);
        let Self { mut fields, mut steps } = Self::default();
        for i in 0..BATCH {
            let extent = Extent { below: -lows[i], above: highs[i], sign: signs[i] };
            let choice = extent::choose(extent, outer, format);
            (fields[0][i], fields[1][i]) = (choice.stored.scale, choice.stored.origin);
            for (own, step) in steps.iter_mut().zip([step::step(choice.stored, format), choice.aim])
            {
                (own[0][i], own[1][i]) = (step.scale, step.origin);
            }
        }
        Self { fields, steps }
    }

    /// Those of `kind` 0 are the steps, and of 1 the aims.
    #[inline(always)]
    pub fn write_steps(&self, kind: usize, [scales, origins]: [&mut [f32]; 2]) {
        scales[..BATCH].copy_from_slice(&self.steps[kind][0]);
        origins[..BATCH].copy_from_slice(&self.steps[kind][1]);
    }
}
