//! Decoding the qparams of consecutive blocks, in loops that vectorize.

use std::ops::Range;

use bytemuck::cast_slice;
use pulp::Arch;

use crate::{
    Packed, ScaleType,
    format::{Format, SUPER_BLOCK, Scale, ZeroKind, bits, packing, qparams},
    host::{runtime::memory::prefetch_all, simd::specialize::specialize},
    tensor::params::QParamReader,
};

/// The narrow codes that are unpacked at a time.
const PIECE: usize = 512;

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

/// Implied zero points are left alone.
pub(crate) fn fill(
    arch: Arch,
    reader: QParamReader<'_>,
    first: usize,
    scales: &mut [f32],
    zero_points: &mut [f32],
) {
    use {Scale::*, ScaleType::*};
    let format = reader.layout.format();
    specialize!(
        arch,
        format,
        {
            fill_first_level(reader, first, scales, zero_points, format);
            if format.has_tensor_scale() {
                multiply::<1>(scales, reader.outer(0).scale);
            } else if format.has_super_blocks() && format.search_block_size() == 16 {
                apply_outer::<{ SUPER_BLOCK / 16 }>(reader, first, scales, zero_points);
            } else if format.has_super_blocks() {
                apply_outer::<{ SUPER_BLOCK / 32 }>(reader, first, scales, zero_points);
            }
        },
        [scale: Multiple { bits, zero }],
        [scale: Float(F32)],
        [scale: Float(F16)],
        [scale: Float(Bf16)],
        [scale: Float(E8M0)],
        [scale: Float(E4M3)],
    );
}

#[inline(always)]
fn fill_first_level(
    reader: QParamReader<'_>,
    first: usize,
    scales: &mut [f32],
    zero_points: &mut [f32],
    format: Format,
) {
    unpack(
        reader.scales,
        first,
        format.scale_bits(),
        scales,
        #[inline(always)]
        |raw| qparams::block_scale(raw, format),
    );
    if format.has_offset() {
        let format = Format { zero_point: ZeroKind::Offset, ..format };
        unpack(
            reader.zero_points,
            first,
            format.scale_bits(),
            zero_points,
            #[inline(always)]
            |raw| qparams::block_zero_point(raw, format),
        );
    } else if format.zero_point == ZeroKind::ZeroPoint {
        unpack(reader.zero_points, first, format.bits(), zero_points, |raw| raw as i32 as f32);
    }
}

/// `BLOCKS` make a super-block.
#[inline(always)]
fn apply_outer<const BLOCKS: usize>(
    reader: QParamReader<'_>,
    first: usize,
    scales: &mut [f32],
    zero_points: &mut [f32],
) {
    let (has_offset, grid_cols) = (reader.layout.format().has_offset(), reader.layout.grid_cols());
    let (mut at, mut col, mut index) = (0, first % grid_cols, reader.layout.outer_of(first));
    while at < scales.len() {
        let count = (BLOCKS - col % BLOCKS).min(grid_cols - col).min(scales.len() - at);
        let outer = reader.outer(index);
        multiply::<BLOCKS>(&mut scales[at..][..count], outer.scale);
        if has_offset {
            multiply::<BLOCKS>(&mut zero_points[at..][..count], outer.zero_point);
        }
        (at, index) = (at + count, index + 1);
        col = if col + count == grid_cols { 0 } else { col + count };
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

/// Writes `decode` of each code from `first` on, and asks memory for as many after them.
#[inline(always)]
fn unpack(
    words: &[u32],
    first: usize,
    bits: usize,
    output: &mut [f32],
    decode: impl Fn(u32) -> f32 + Copy,
) {
    let next = words.get((first + output.len()) * bits / 32..).unwrap_or_default();
    prefetch_all(&next[..next.len().min(output.len() * bits / 32)]);
    match bits {
        0 => output.fill(decode(0)),
        32 => each(&words[first..], output, decode),
        16 => each(&cast_slice::<_, u16>(words)[first..], output, decode),
        8 => each(&cast_slice::<_, u8>(words)[first..], output, decode),
        _ => {
            let (mut unpacked, skipped) = ([0u64; PIECE / 8 + 8], first % 32);
            for (start, output) in (first..).step_by(PIECE).zip(output.chunks_mut(PIECE)) {
                let count = bits::words_for(skipped + output.len(), bits);
                packing::unpack(bits, &words[start / 32 * bits..][..count], &mut unpacked);
                each(&cast_slice::<_, u8>(&unpacked)[skipped..], output, decode);
            }
        }
    }
}

#[inline(always)]
fn each<T: Copy + Into<u32>>(codes: &[T], output: &mut [f32], decode: impl Fn(u32) -> f32) {
    for (value, &code) in output.iter_mut().zip(codes) {
        *value = decode(code.into());
    }
}
