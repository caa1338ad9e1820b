//! Rounding the input to int8, with a scale for each 32 values.

use bytemuck::{Pod, Zeroable, cast};
use pulp::Simd;

use super::{
    codes::{Plan, groups},
    isa::Isa,
};
use crate::{
    format::exact::{MAGNITUDE, ROUNDER},
    host::simd::lanes::{MAX_LANES, from_fn, lane, load, store},
};

pub(super) const BLOCK: usize = 32;
/// A block has an outlier if its scale is this many times the geometric mean of its row's scales.
/// Such blocks are few, and cause most of a language model's error.
const OUTLIER: f32 = 3.5;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Block {
    /// Four codes each, in the order of the weight's [`groups`].
    pub words: [u32; BLOCK / 4],
    /// It includes the weight's unit.
    pub scale: f32,
    /// An [`Isa::correction`] for each of the plan's parts.
    pub corrections: [u32; 2],
    /// The sums of the rounded values, likewise, which multiply the weight's offsets.
    pub sums: [f32; 2],
}

/// The codes of up to [`BLOCK`] values, and their scale, which is not finite if a value is not.
#[inline(always)]
pub(super) fn round<S: Simd>(simd: S, values: &[f32]) -> ([i32; BLOCK], f32) {
    let mut padded = [0.0; BLOCK];
    let values = match values.as_array::<BLOCK>() {
        Some(whole) => whole,
        None => {
            padded[..values.len()].copy_from_slice(values);
            &padded
        }
    };
    // As integers, magnitudes order as they do as floats, and NaN is above them all.
    let mut peaks = simd.splat_u32s(0);
    for at in (0..BLOCK).step_by(S::F32_LANES) {
        peaks =
            simd.max_u32s(peaks, simd.and_u32s(load(&values[at..]), simd.splat_u32s(MAGNITUDE)));
    }
    let mut peak = 0;
    for index in 0..S::F32_LANES {
        peak = peak.max(lane(&peaks, index));
    }
    let scale = f32::from_bits(peak) / 127.0;
    let inverse =
        simd.splat_f32s(if scale.is_normal() { 127.0 / f32::from_bits(peak) } else { 0.0 });
    let (rounder, mut codes) = (simd.splat_f32s(ROUNDER), [0; BLOCK]);
    for at in (0..BLOCK).step_by(S::F32_LANES) {
        let shifted = simd.mul_add_e_f32s(load(&values[at..]), inverse, rounder);
        store(simd.sub_u32s(cast(shifted), cast(rounder)), &mut codes[at..]);
    }
    (codes, scale)
}

impl Block {
    #[inline(always)]
    pub fn new<I: Isa, const BITS: usize, const FULL: bool>(
        isa: I,
        values: &[f32],
        plan: &Plan,
    ) -> Self {
        let (simd, groups) = (isa.simd(), groups(BITS));
        let (codes, scale) = round(simd, values);
        let mut bytes = [0u8; 4 * MAX_LANES];
        for at in 0..BLOCK {
            bytes[at] = codes[at] as u8;
        }
        let column = |at: usize| at / (4 * groups) * 4 * groups + at % 4 * groups + at / 4 % groups;
        if groups == 8 {
            let in_order = bytes;
            (0..BLOCK).for_each(|at| bytes[at] = in_order[column(at)]);
        } else if groups > 1 {
            for at in (0..BLOCK).step_by(4 * I::LANES) {
                let order = from_fn(|byte| column(byte % 16) as u8);
                store(isa.shuffle_bytes(load(&bytes[at..]), order), &mut bytes[at..]);
            }
        }
        let words: [u32; BLOCK / 4] = load(&bytes);
        let mut block = Self { words, scale: scale * plan.unit, ..Self::zeroed() };
        let mut inputs = simd.splat_u32s(0);
        for (half, words) in words.chunks(BLOCK / 8).enumerate() {
            for &word in words {
                inputs =
                    isa.add::<FULL>(inputs, simd.splat_u32s(0x0101_0101), simd.splat_u32s(word));
            }
            if half == 1 || plan.parts == 2 {
                let (part, sum): (_, i32) =
                    (half * (plan.parts - 1), lane(&isa.end::<FULL>(inputs), 0));
                block.corrections[part] = lane(&isa.correction::<FULL>(inputs, plan.middle), 0);
                (block.sums[part], inputs) = (sum as f32 * scale, simd.splat_u32s(0));
            }
        }
        block
    }
}

/// Calls `found` with the index and the remainder of each block of `row` that has an outlier.
#[inline(always)]
pub(super) fn remainders<I: Isa, const BITS: usize, const FULL: bool>(
    isa: I,
    row: &[f32],
    scales: &[f32],
    plan: &Plan,
    mut found: impl FnMut(usize, Block),
) {
    // The bits of a float are close to its logarithm.
    let total: u64 = scales.iter().map(|scale| u64::from(scale.to_bits() & MAGNITUDE)).sum();
    let count = scales.iter().filter(|&&scale| scale != 0.0).count().max(1);
    let limit = OUTLIER * f32::from_bits((total / count as u64) as u32);
    for (index, (values, &scale)) in row.chunks(BLOCK).zip(scales).enumerate() {
        if scale > limit {
            let ((codes, scale), mut left) = (round(isa.simd(), values), [0.0; BLOCK]);
            for ((left, &value), code) in left.iter_mut().zip(values).zip(codes) {
                *left = (code as f32).mul_add(-scale, value);
            }
            found(index, Block::new::<_, BITS, FULL>(isa, &left, plan));
        }
    }
}
