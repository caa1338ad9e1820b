//! Decoding the qparams of consecutive blocks, in loops that vectorize.

use std::ops::Range;

use bytemuck::cast_slice;
use pulp::{Arch, Simd, WithSimd};

use crate::{
    Packed, ScaleType,
    format::{
        SUPER_BLOCK, Scale, ZeroKind,
        bits::{self, mask},
        scale,
    },
    host::{
        runtime::memory::prefetch_all,
        simd::{
            lanes::{MAX_LANES, Vectorize, from_fn, load, permute, store, to_floats, widen_f16},
            levels::joined,
        },
    },
    tensor::params::QParamReader,
};

/// The super-blocks whose scales are decoded at a time.
const OUTERS: usize = 64;

/// The scales and the zero points of each row in turn, and after each of the two `spare` zeros.
/// Implied zero points are whatever was `held`.
pub(crate) fn of_rows<'a>(
    arch: Arch,
    packed: &Packed<&[u32]>,
    rows: Range<usize>,
    spare: usize,
    held: &'a mut [Vec<f32>; 2],
) -> [&'a mut [f32]; 2] {
    let (layout, reader) = (&packed.layout, packed.qparams());
    let (grid_cols, block_rows) = (layout.grid_cols(), layout.block_rows());
    let count = rows.len() * grid_cols;
    let [scales, zero_points] = held.each_mut().map(|values| {
        values.resize(values.len().max(count + spare), 0.0);
        values[count..count + spare].fill(0.0);
        &mut values[..count + spare]
    });
    // With one row to a block, the rows' blocks follow each other and are read in one go.
    let piece = if block_rows == 1 { count } else { grid_cols };
    for (start, row) in (0..count).step_by(piece).zip(rows) {
        let (first, part) = (row / block_rows * grid_cols, start..start + piece);
        fill(arch, reader, first, &mut scales[part.clone()], &mut zero_points[part]);
    }
    [scales, zero_points]
}

/// Decodes the qparams of the blocks from `first` on. Implied zero points are left alone.
pub(crate) fn fill(
    arch: Arch,
    reader: QParamReader<'_>,
    first: usize,
    scales: &mut [f32],
    zero_points: &mut [f32],
) {
    let format = reader.layout.format();
    let integers = |words, bits: usize, zero: u32, output: &mut [f32]| {
        prefetch_next(words, first, output.len(), bits);
        arch.dispatch(Integers { words, first, bits, zero: zero as f32, output });
    };
    let stored_as_scales = |words, output: &mut [f32]| match format.scale {
        Scale::None => output.fill(1.0),
        Scale::Float(scale_type) => floats(arch, words, first, scale_type, output),
        Scale::Multiple { bits, zero } => integers(words, bits as usize, zero, output),
    };
    stored_as_scales(reader.scales, scales);
    match format.zero_point {
        ZeroKind::Implied => {}
        ZeroKind::ZeroPoint => integers(reader.zero_points, format.bits(), 0, zero_points),
        ZeroKind::Offset => stored_as_scales(reader.zero_points, zero_points),
    }
    arch.vectorize(
        #[inline(always)]
        || match format.search_block_size() {
            _ if format.has_tensor_scale() => multiply::<1>(scales, reader.outer(0).scale),
            _ if !format.has_super_blocks() => {}
            16 => apply_outer::<{ SUPER_BLOCK / 16 }>(reader, first, scales, zero_points),
            _ => apply_outer::<{ SUPER_BLOCK / 32 }>(reader, first, scales, zero_points),
        },
    );
}

/// Asks memory for the `count` values that follow those from `first` on.
#[inline(always)]
fn prefetch_next(words: &[u32], first: usize, count: usize, bits: usize) {
    let next = words.get((first + count) * bits / 32..).unwrap_or_default();
    prefetch_all(&next[..next.len().min((count * bits).div_ceil(32))]);
}

fn floats(arch: Arch, words: &[u32], first: usize, scale_type: ScaleType, output: &mut [f32]) {
    prefetch_next(words, first, output.len(), scale_type.bits());
    macro_rules! each {
        ($stored:ty, $scale_type:ident) => {
            for (value, &raw) in output.iter_mut().zip(&cast_slice::<_, $stored>(words)[first..]) {
                *value = scale::decode(raw.into(), ScaleType::$scale_type);
            }
        };
    }
    arch.vectorize(
        #[inline(always)]
        || match scale_type {
            ScaleType::F16 => widen_f16(&cast_slice(words)[first..], output),
            ScaleType::F32 => each!(u32, F32),
            ScaleType::Bf16 => each!(u16, Bf16),
            ScaleType::E8M0 => each!(u8, E8M0),
            ScaleType::E4M3 | ScaleType::PlainE4M3 => each!(u8, E4M3),
        },
    );
}

/// Writes each integer from `first` on, less `zero`.
struct Integers<'a> {
    words: &'a [u32],
    first: usize,
    bits: usize,
    zero: f32,
    output: &'a mut [f32],
}

impl WithSimd for Integers<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { words, first, bits, zero, output } = self;
        let (bytes, mut done) = (&cast_slice::<_, u8>(words)[first * bits / 8..], 0);
        // Eight integers fill whole bytes, so the same shifts serve every vector.
        let starts: S::u32s = from_fn(|lane| (first * bits % 8 + lane * bits) as u32);
        let lows = simd.wrapping_dyn_shr_u32s(starts, simd.splat_u32s(5));
        let highs = simd.add_u32s(lows, simd.splat_u32s(1));
        let shifts = simd.and_u32s(starts, simd.splat_u32s(31));
        while S::U32_LANES >= 8
            && done + S::U32_LANES <= output.len()
            && done * bits / 8 + 4 * MAX_LANES <= bytes.len()
        {
            let words = load(&bytes[done * bits / 8..]);
            let moved =
                joined(simd, [permute(simd, words, lows), permute(simd, words, highs)], shifts);
            let values = to_floats(simd, simd.and_u32s(moved, simd.splat_u32s(mask(bits))));
            store(simd.sub_f32s(values, simd.splat_f32s(zero)), &mut output[done..]);
            done += S::U32_LANES;
        }
        for (index, value) in (first + done..).zip(&mut output[done..]) {
            *value = bits::read(words, index, bits) as f32 - zero;
        }
    }
}

/// Multiplies by the scales that each `BLOCKS` blocks share. Stored offsets are negated too.
#[inline(always)]
fn apply_outer<const BLOCKS: usize>(
    reader: QParamReader<'_>,
    first: usize,
    scales: &mut [f32],
    offsets: &mut [f32],
) {
    let (has_offset, grid_cols) = (reader.layout.format().has_offset(), reader.layout.grid_cols());
    let (each, index) = (1 + usize::from(has_offset), reader.layout.outer_of(first));
    let (mut at, mut col, mut outers) = (0, first % grid_cols, [0.0; 2 * OUTERS]);
    prefetch_next(reader.outers, index, scales.len() / BLOCKS, 16 * each);
    for stored in cast_slice(reader.outers)[index * each..].chunks(OUTERS * each) {
        widen_f16(stored, &mut outers[..stored.len()]);
        for outer in outers[..stored.len()].chunks(each) {
            if at == scales.len() {
                return;
            }
            let count = (BLOCKS - col % BLOCKS).min(grid_cols - col).min(scales.len() - at);
            multiply::<BLOCKS>(&mut scales[at..][..count], outer[0]);
            if has_offset {
                multiply::<BLOCKS>(&mut offsets[at..][..count], -outer[1]);
            }
            at += count;
            col = if col + count == grid_cols { 0 } else { col + count };
        }
    }
}

/// The `USUAL` length gets its own loop, with no tail.
#[inline(always)]
fn multiply<const USUAL: usize>(values: &mut [f32], factor: f32) {
    if let Some(whole) = values.as_mut_array::<USUAL>() {
        for value in whole {
            *value *= factor;
        }
    } else {
        for value in values {
            *value *= factor;
        }
    }
}
