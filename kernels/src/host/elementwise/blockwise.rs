//! Decoding blocks that are whole vectors, which needs no qparams for each value.

use bytemuck::cast;
use pulp::{Simd, WithSimd};

use super::broadcast::QParamArrays;
use crate::{
    Layout,
    format::{Format, ZeroKind, encoding, exact::ROUNDER},
    host::simd::lanes::{MAX_LANES, from_fn, look_up, store},
};

/// The shift that takes a tile's column to its block, if the layout can be decoded here.
pub(super) fn block_shift(layout: &Layout) -> Option<u32> {
    let (format, block_size) = (layout.format(), layout.block_cols());
    let suits = match format.integer() {
        Some(_) => format.bits() <= 8,
        None => format.bits() <= 4 && format.zero_point == ZeroKind::Implied,
    };
    match layout.grid_cols() {
        _ if !suits => None,
        1 => Some(usize::BITS - 1),
        _ => (block_size >= MAX_LANES && block_size.is_power_of_two()).then(|| block_size.ilog2()),
    }
}

pub(super) struct Decode<'a> {
    pub format: Format,
    pub blocks: &'a QParamArrays,
    pub block_shift: u32,
    /// A byte for each value.
    pub codes: &'a [u8],
    pub output: &'a mut [f32],
}

impl WithSimd for Decode<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { format, blocks, block_shift, codes, output } = self;
        // The compiler would gather a codebook's levels, which is several times slower.
        let listed = format.integer().is_none().then(|| encoding::listed_levels(format));
        let ((lines, rest), (outputs, end)) =
            (codes[..output.len()].as_chunks::<MAX_LANES>(), output.as_chunks_mut::<MAX_LANES>());
        let (mut last, mut last_output) = ([0; MAX_LANES], [0.0; MAX_LANES]);
        last[..rest.len()].copy_from_slice(rest);
        let decode = {
            #[inline(always)]
            |index: usize, line: &[u8; MAX_LANES], output: &mut [f32; MAX_LANES]| {
                let block = (index * MAX_LANES) >> block_shift;
                let (scale, zero_point) = (blocks.scales[block], blocks.zero_points[block]);
                let (zero, offset) = match format.has_offset() {
                    true => (format.implied_zero(), zero_point),
                    false => (zero_point, -0.0),
                };
                for at in (0..MAX_LANES).step_by(S::F32_LANES) {
                    let codes = from_fn(|lane| u32::from(line[at + lane]));
                    let levels = match &listed {
                        Some(levels) => look_up::<S, 4>(simd, levels, codes),
                        None => {
                            let shifted = simd.or_u32s(codes, simd.splat_u32s(ROUNDER.to_bits()));
                            simd.sub_f32s(cast(shifted), simd.splat_f32s(zero + ROUNDER))
                        }
                    };
                    let scaled = simd.mul_f32s(levels, simd.splat_f32s(scale));
                    store(simd.add_f32s(scaled, simd.splat_f32s(offset)), &mut output[at..]);
                }
            }
        };
        for (index, (line, output)) in lines.iter().zip(outputs).enumerate() {
            decode(index, line, output);
        }
        if !rest.is_empty() {
            decode(lines.len(), &last, &mut last_output);
            end.copy_from_slice(&last_output[..rest.len()]);
        }
    }
}
