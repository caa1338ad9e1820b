//! Decoding the qparams of consecutive blocks, in loops that vectorize.

use std::ops::Range;

use bytemuck::{cast, cast_slice};
use half::f16;
use pulp::{Arch, Simd, WithSimd};

use crate::{
    Packed, ScaleType,
    format::{
        Scale, ZeroKind,
        bits::{self, mask},
        scale,
    },
    host::simd::{
        lanes::{Vectorize, from_fn, load, load_f16s, permute, store, to_floats, widen_f16s},
        levels::{joined, lowered},
    },
    tensor::params::QParamReader,
};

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

/// The stored scales, zero points and outer scales of as many rows after these, to prefetch.
pub(crate) fn following<'a>(packed: &'a Packed<&[u32]>, rows: &Range<usize>) -> [&'a [u32]; 3] {
    let (reader, total) = (packed.qparams(), packed.layout.rows());
    let [start, end] = [rows.end, total.min(rows.end + rows.len())];
    [reader.scales, reader.zero_points, reader.outers].map(|words| {
        let at = |row: usize| (words.len() as f64 * row as f64 / total as f64) as usize;
        &words[at(start)..at(end)]
    })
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
    let integers = |words, bits: usize, zero: u32, outer: Option<Outer<'_>>, output: &mut [f32]| {
        arch.dispatch(Integers { words, first, bits, zero: zero as f32, outer, output });
    };
    let stored_as_scales = |words, is_offset: bool, output: &mut [f32]| match format.scale {
        Scale::None => output.fill(1.0),
        Scale::Float(scale_type) => floats(arch, words, first, scale_type, output),
        Scale::Multiple { bits, zero } => {
            integers(words, bits as usize, zero, Some(Outer { reader, is_offset }), output);
        }
    };
    stored_as_scales(reader.scales, false, scales);
    match format.zero_point {
        ZeroKind::Implied => {}
        ZeroKind::ZeroPoint => integers(reader.zero_points, format.bits(), 0, None, zero_points),
        ZeroKind::Offset => stored_as_scales(reader.zero_points, true, zero_points),
    }
    if format.has_tensor_scale() {
        let outer = reader.outer(0).scale;
        scales.iter_mut().for_each(|scale| *scale *= outer);
    }
}

fn floats(arch: Arch, words: &[u32], first: usize, scale_type: ScaleType, output: &mut [f32]) {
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
            ScaleType::F16 => widen_f16s(arch, &cast_slice(words)[first..], output),
            ScaleType::F32 => each!(u32, F32),
            ScaleType::Bf16 => each!(u16, Bf16),
            ScaleType::E8M0 => each!(u8, E8M0),
            ScaleType::E4M3 | ScaleType::PlainE4M3 => each!(u8, E4M3),
        },
    );
}

/// Writes each integer from `first` on, less `zero`, and times its super-block's scale if it has one.
struct Integers<'a> {
    words: &'a [u32],
    first: usize,
    bits: usize,
    zero: f32,
    outer: Option<Outer<'a>>,
    output: &'a mut [f32],
}

#[derive(Clone, Copy)]
struct Outer<'a> {
    reader: QParamReader<'a>,
    /// Offsets take a super-block's second `f16`, negated.
    is_offset: bool,
}

impl WithSimd for Integers<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let Some(Outer { reader, is_offset }) = self.outer else {
            return self.write(simd, 0..self.output.len(), None);
        };
        let (layout, format) = (reader.layout, reader.layout.format());
        let (blocks, stride) = (format.siblings(), 1 + usize::from(format.has_offset()));
        // Unless rows end in a short super-block, they are all done in one go.
        let row =
            if layout.grid_cols().is_multiple_of(blocks) { usize::MAX } else { layout.grid_cols() };
        let (mut start, mut index, mut col) = (0, layout.outer_of(self.first), self.first % row);
        while start < self.output.len() {
            let count = (row - col).min(self.output.len() - start);
            let halves = &cast_slice(reader.outers)[index * stride + usize::from(is_offset)..];
            let factors = Factors {
                halves,
                stride,
                shift: blocks.ilog2(),
                sign: if is_offset { -1.0 } else { 1.0 },
            };
            self.write(simd, start..start + count, Some(factors));
            (start, index, col) = (start + count, index + count.div_ceil(blocks), 0);
        }
    }
}

/// The factor of integer `i` is `sign * halves[(i >> shift) * stride]`.
#[derive(Clone, Copy)]
struct Factors<'a> {
    halves: &'a [u16],
    stride: usize,
    shift: u32,
    sign: f32,
}

impl Integers<'_> {
    /// It may write past the part's end.
    #[inline(always)]
    fn write<S: Simd>(&mut self, simd: S, part: Range<usize>, factors: Option<Factors<'_>>) {
        let (words, bits, zero, lanes) = (self.words, self.bits, self.zero, S::U32_LANES);
        let (first, output) = (self.first + part.start, &mut self.output[part.start..]);
        let bytes = &cast_slice::<_, u8>(words)[first * bits / 8..];
        // Eight integers fill whole bytes, so the same shifts serve every vector.
        let starts: S::u32s = from_fn(|lane| (first * bits % 8 + lane * bits) as u32);
        let lows = simd.wrapping_dyn_shr_u32s(starts, simd.splat_u32s(5));
        let highs = simd.add_u32s(lows, simd.splat_u32s(1));
        let shifts = simd.and_u32s(starts, simd.splat_u32s(31));
        let places = from_fn(|lane| {
            factors.map_or(0, |factors| (lane >> factors.shift) * factors.stride) as u32
        });
        let mut done = 0;
        while lanes >= 8 && done < part.len() {
            let (Some(bytes), Some(output)) = (
                bytes.get(done * bits / 8..done * bits / 8 + 4 * lanes),
                output.get_mut(done..done + lanes),
            ) else {
                break;
            };
            let words = load(bytes);
            let moved =
                joined(simd, [permute(simd, words, lows), permute(simd, words, highs)], shifts);
            let integers = to_floats(simd, simd.and_u32s(moved, simd.splat_u32s(mask(bits))));
            let mut values = simd.sub_f32s(integers, simd.splat_f32s(zero));
            if let Some(Factors { halves, stride, shift, sign }) = factors {
                let Some(halves) = halves[(done >> shift) * stride..].get(..lanes) else { break };
                let outers = cast(permute(simd, cast(load_f16s(simd, halves)), places));
                values = simd.mul_f32s(values, simd.mul_f32s(outers, simd.splat_f32s(sign)));
            }
            store(values, output);
            done += lanes;
        }
        let factor = |index: usize| {
            factors.map_or(1.0, |Factors { halves, stride, shift, sign }| {
                sign * f16::from_bits(halves[(index >> shift) * stride]).to_f32()
            })
        };
        // Four integers share a word and a super-block. SIMD128 has no shift by each lane's own
        // count, so a product lifts each to the top.
        while lanes == 4 && bits <= 8 && done + lanes <= part.len() {
            let bit = first * bits % 8 + done * bits;
            let Some(&eight) = bytes[bit / 8..].first_chunk() else { break };
            let word = simd.splat_u32s((u64::from_le_bytes(eight) >> (bit % 8)) as u32);
            let lifted = simd.mul_u32s(word, from_fn(|lane| 1u32 << (32 - (lane + 1) * bits)));
            let integers = to_floats(simd, lowered(simd, lifted, 32 - bits as u32));
            let values = simd.sub_f32s(integers, simd.splat_f32s(zero));
            store(simd.mul_f32s(values, simd.splat_f32s(factor(done))), &mut output[done..]);
            done += lanes;
        }
        for (index, value) in (done..).zip(&mut output[done.min(part.len())..part.len()]) {
            *value = (bits::read(words, first + index, bits) as f32 - zero) * factor(index);
        }
    }
}
