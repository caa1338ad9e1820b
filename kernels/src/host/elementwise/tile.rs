//! Encoding and decoding one piece of a row.
//!
//! A tile's qparams are first repeated for each value. Every granularity is then the same flat loop
//! over the rules that the reference and the kernels use, which the compiler vectorizes.

use bytemuck::{cast_slice, cast_slice_mut};
use pulp::Arch;

use super::{
    blockwise,
    broadcast::{BlockSizes, QParamArrays},
};
use crate::{
    Layout,
    format::{
        Format, Scale, bits,
        element::{Element, Minifloat},
        encoding, noise, packing,
        qparams::QParams,
        rounding::Rounding,
    },
    host::simd::{
        lanes::{Vectorize, widen_f16s},
        specialize::{for_decoders, for_encoders},
    },
    rules::learned,
};

/// Which qparams a tile needs: those that decode, the inverse ones that encode, or both.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Uses {
    pub decodes: bool,
    pub encodes: bool,
}

impl Uses {
    pub const DECODING: Self = Self { decodes: true, encodes: false };
}

#[derive(Clone, Copy)]
pub(super) struct Values<'a> {
    pub values: &'a [f32],
    /// The index of the first in its tensor, from which stochastic rounding draws its noise.
    pub first: usize,
}

/// One value, with all that the rules need to know about it.
#[derive(Clone, Copy)]
struct Point {
    value: f32,
    qparams: QParams,
    inverse: QParams,
    noise: f32,
}

/// Each value's terms of the gradients of fake-quant with learned qparams.
pub(super) struct GradientTerms<'a> {
    pub input: &'a mut [f32],
    pub scales: &'a mut [f32],
    pub zero_points: &'a mut [f32],
}

pub(super) struct Tile {
    pub arch: Arch,
    format: Format,
    noise_key: u32,
    /// Where rounding divides by the scale, the qparams that decode serve to encode too.
    pub uses: Uses,
    /// Each block's qparams, and its inverse ones.
    pub blocks: [QParamArrays; 2],
    /// The same for each value.
    elements: [QParamArrays; 2],
    /// Set if it only decodes, and can do so without `elements`.
    block_shift: Option<u32>,
    unpacked: Vec<u64>,
}

impl Tile {
    pub fn new(arch: Arch, layout: &Layout, cols: usize, uses: Uses) -> Self {
        let (format, blocks) = (layout.format(), cols.div_ceil(layout.block_cols()) + 1);
        Self {
            arch,
            format,
            noise_key: layout.scheme().noise_key(),
            uses: if format.rounding == Rounding::Quotient { Uses::DECODING } else { uses },
            blocks: [(); 2].map(|()| QParamArrays::new(blocks, format)),
            elements: [(); 2].map(|()| QParamArrays::new(0, format)),
            block_shift: blockwise::block_shift(layout).filter(|_| uses == Uses::DECODING),
            unpacked: vec![0; cols.div_ceil(32) * 4 + 1],
        }
    }

    /// Gives the first `count` values the qparams that were set in `blocks`.
    pub fn broadcast(&mut self, count: usize, sizes: BlockSizes) {
        let kinds = self.blocks.iter().zip(&mut self.elements);
        for ((blocks, elements), is_used) in kinds.zip([self.uses.decodes, self.uses.encodes]) {
            if is_used && self.block_shift.is_none() {
                self.arch.vectorize(
                    #[inline(always)]
                    || elements.broadcast(blocks, count, sizes, self.format),
                );
            }
        }
    }

    #[inline(always)]
    fn points<'a>(&'a self, Values { values, first }: Values<'a>) -> impl Iterator<Item = Point> {
        let of = |is_inverse: bool| {
            let QParamArrays { scales, zero_points } = &self.elements[usize::from(is_inverse)];
            let pairs = scales.iter().zip(zero_points.iter());
            pairs.map(|(&scale, &zero_point)| QParams { scale, zero_point })
        };
        let (key, all) =
            (self.noise_key, values.iter().zip(of(!self.uses.decodes)).zip(of(self.uses.encodes)));
        all.enumerate().map(
            #[inline(always)]
            move |(index, ((&value, qparams), inverse))| Point {
                value,
                qparams,
                inverse,
                noise: noise::uniform(key, (first + index) as u32),
            },
        )
    }

    pub fn encode(&mut self, values: Values<'_>, words: &mut [u32]) {
        let bits = self.format.bits();
        match bits {
            16 => self.encode_as(values, cast_slice_mut(words), |code| code as u16),
            8 => self.encode_as(values, cast_slice_mut(words), |code| code as u8),
            _ => {
                self.encode_unpacked(values);
                self.arch.vectorize(
                    #[inline(always)]
                    || packing::pack(bits, &self.unpacked, words),
                );
            }
        }
        // A row is padded with zeros.
        if let (Some(last), used @ 1..) = (words.last_mut(), values.values.len() * bits % 32) {
            *last &= bits::mask(used);
        }
    }

    fn encode_unpacked(&mut self, values: Values<'_>) {
        let mut unpacked = std::mem::take(&mut self.unpacked);
        self.encode_as(values, cast_slice_mut(&mut unpacked), |code| code as u8);
        self.unpacked = unpacked;
    }

    fn encode_as<T>(&self, values: Values<'_>, codes: &mut [T], narrow: impl Fn(u32) -> T) {
        let (format, table) = (self.format, self.format.element.table());
        // The search of a codebook vectorizes only if its length is a constant.
        let usual_table = table.as_array::<32>().copied();
        for_encoders!(self.arch, format, {
            if let (Element::Table(_), Some(table)) = (format.element, &usual_table) {
                for (code, at) in codes.iter_mut().zip(self.points(values)) {
                    *code = narrow(encoding::encode(at.value, at.inverse, at.noise, table, format));
                }
            } else {
                for (code, at) in codes.iter_mut().zip(self.points(values)) {
                    *code = narrow(encoding::encode(at.value, at.inverse, at.noise, table, format));
                }
            }
        });
    }

    pub fn fake_quant(&mut self, values: Values<'_>, output: &mut [f32]) {
        let (format, table) = (self.format, self.format.element.table());
        if let Element::Table(_) = format.element {
            // One loop that searched a codebook and then looked in it would not vectorize.
            self.encode_unpacked(values);
            self.decode_bytes(cast_slice(&self.unpacked), output);
            for (decoded, &value) in output.iter_mut().zip(values.values) {
                *decoded = encoding::unless_nan(value, *decoded);
            }
            return;
        }
        for_encoders!(self.arch, format, {
            for (output, at) in output.iter_mut().zip(self.points(values)) {
                let code = encoding::encode(at.value, at.inverse, at.noise, table, format);
                let decoded = encoding::decode(code, at.qparams, table, format);
                *output = encoding::unless_nan(at.value, decoded);
            }
        });
    }

    /// The straight-through gradient.
    pub fn gradient(&self, values: Values<'_>, upstream: &[f32], output: &mut [f32]) {
        let format = self.format;
        for_encoders!(self.arch, format, {
            for ((output, &upstream), at) in
                output.iter_mut().zip(upstream).zip(self.points(values))
            {
                let saturates = encoding::saturates(at.value, at.inverse, at.noise, format);
                *output = if saturates { 0.0 } else { upstream };
            }
        });
    }

    pub fn learned_gradients(
        &self,
        values: Values<'_>,
        upstream: &[f32],
        terms: GradientTerms<'_>,
    ) {
        let (format, table) = (self.format, self.format.element.table());
        let outputs = terms.input.iter_mut().zip(terms.scales).zip(terms.zero_points).zip(upstream);
        for_encoders!(self.arch, format, {
            for ((((input, scale), zero_point), &upstream), at) in outputs.zip(self.points(values))
            {
                let code = encoding::encode(at.value, at.inverse, at.noise, table, format);
                let saturates = encoding::saturates(at.value, at.inverse, at.noise, format);
                let slopes = learned::slopes(at.value, code, saturates, at.qparams, table, format);
                *input = if saturates { 0.0 } else { upstream };
                (*scale, *zero_point) = (upstream * slopes.scale, upstream * slopes.zero_point);
            }
        });
    }

    pub fn decode(&mut self, words: &[u32], output: &mut [f32]) {
        let format = self.format;
        match format.bits() {
            16 if format.element == Element::Float(Minifloat::F16)
                && format.scale == Scale::None =>
            {
                widen_f16s(self.arch, cast_slice(words), output);
            }
            16 => self.decode_each(cast_slice::<_, u16>(words), output),
            8 => self.decode_bytes(cast_slice(words), output),
            bits => {
                self.arch.vectorize(
                    #[inline(always)]
                    || packing::unpack(bits, words, &mut self.unpacked),
                );
                self.decode_bytes(cast_slice(&self.unpacked), output);
            }
        }
    }

    fn decode_bytes(&self, codes: &[u8], output: &mut [f32]) {
        let Some(block_shift) = self.block_shift else { return self.decode_each(codes, output) };
        let (format, blocks) = (self.format, &self.blocks[0]);
        self.arch.dispatch(blockwise::Decode { format, blocks, block_shift, codes, output });
    }

    fn decode_each<T: Copy + Into<u32>>(&self, codes: &[T], output: &mut [f32]) {
        let (format, table) = (self.format, self.format.element.table());
        let qparams = self.elements[0].scales.iter().zip(self.elements[0].zero_points.iter());
        for_decoders!(self.arch, format, {
            for ((value, &code), (&scale, &zero_point)) in output.iter_mut().zip(codes).zip(qparams)
            {
                *value =
                    encoding::decode(code.into(), QParams { scale, zero_point }, table, format);
            }
        });
    }
}
