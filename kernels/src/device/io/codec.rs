//! Encoding and decoding in a kernel.

use cubecl::prelude::*;

use super::{
    floats::Chunk,
    registers::{UVec4, Vec4},
};
use crate::{
    device::launch::geometry::Geometry,
    format::{
        Format,
        element::{Integer, integer},
        encoding,
        exact::{self, INFINITY, MAGNITUDE},
        qparams::{self, QParams},
        rounding::Rounding,
    },
    rules::Choice,
};

/// The qparams that decode each column of a chunk, and the inverses that encode it.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(crate) struct ChunkQParams {
    pub qparams: Sequence<QParams>,
    pub inverses: Sequence<QParams>,
    /// Whether the whole chunk is in one block, so that each list has one entry.
    #[cube(comptime)]
    pub uniform: bool,
}

#[cube]
impl ChunkQParams {
    pub fn chosen(choice: Choice, #[comptime] format: Format) -> ChunkQParams {
        let mut qparams = Sequence::new();
        let mut inverses = Sequence::new();
        qparams.push(qparams::decode(choice.stored, format));
        inverses.push(choice.inverse);
        ChunkQParams { qparams, inverses, uniform: true }
    }

    pub fn at(&self, #[comptime] col: usize) -> QParams {
        self.qparams[comptime![if self.uniform { 0 } else { col }]]
    }

    pub fn inverse(&self, #[comptime] col: usize) -> QParams {
        self.inverses[comptime![if self.uniform { 0 } else { col }]]
    }
}

/// What a cube needs to encode and decode one scheme.
/// [`PackedView::codec`](crate::device::PackedView::codec) makes it.
#[derive(CubeType)]
pub struct Codec {
    pub(crate) table: Shared<[f32]>,
    #[cube(comptime)]
    pub(crate) format: Format,
}

#[cube]
impl Codec {
    pub(crate) fn new(#[comptime] format: Format) -> Codec {
        let entries = comptime![format.element.table()];
        let mut table = Shared::<[f32]>::new_slice(comptime![entries.len().max(1)]);
        if comptime![!entries.is_empty()] {
            // A barrier is slow on the CPU runtime, so there every unit writes the same values.
            let hardware = cubecl::frontend::comptime::hardware_properties();
            let on_cpu = comptime![hardware.num_cpu_cores.is_some()];
            let writer = if on_cpu { UNIT_POS } else { 0u32.runtime() };
            if UNIT_POS == writer {
                #[unroll]
                for i in 0..comptime![entries.len()] {
                    table[i] = f32::from_bits(comptime![entries[i].to_bits()].runtime());
                }
            }
            if comptime![!on_cpu] {
                sync_cube();
            }
        }
        Codec { table, format }
    }

    pub(crate) fn decode(&self, code: u32, qparams: QParams) -> f32 {
        encoding::decode(code, qparams, &self.table, self.format)
    }

    pub(crate) fn encode_vec4(
        &self,
        geometry: &Geometry,
        chunk: &Chunk,
        qparams: &ChunkQParams,
        #[comptime] vec4: usize,
    ) -> UVec4 {
        let values = chunk.vec4s[vec4];
        if comptime![self.format.rounding == Rounding::Stochastic] {
            let mut codes = UVec4::empty();
            #[unroll]
            for i in 0..4usize {
                let col = comptime![4 * vec4 + i];
                let noise = geometry.noise(chunk.place.row, chunk.place.col + col);
                let (value, inverse) = (values.extract(i), qparams.inverse(col));
                codes.insert(i, encoding::encode(value, inverse, noise, &self.table, self.format));
            }
            codes
        } else {
            self.encode_nearest(values, qparams, vec4)
        }
    }

    /// For a format whose rounding needs no noise. `values` are that vec4 of the chunk.
    pub(crate) fn encode_nearest(
        &self,
        values: Vec4,
        qparams: &ChunkQParams,
        #[comptime] vec4: usize,
    ) -> UVec4 {
        let format = comptime![self.format];
        let mut codes = UVec4::empty();
        if comptime![format.rounding == Rounding::Quotient] {
            let kind = comptime![format.integer().unwrap()];
            let unclamped = quotients(values, qparams, vec4, kind);
            #[unroll]
            for i in 0..4usize {
                codes.insert(i, integer::code(unclamped.extract(i), kind));
            }
        } else {
            #[unroll]
            for i in 0..4usize {
                let (value, inverse) =
                    (values.extract(i), qparams.inverse(comptime![4 * vec4 + i]));
                codes.insert(i, encoding::encode(value, inverse, 0.0f32, &self.table, format));
            }
        }
        codes
    }

    pub(crate) fn fake_quant(
        &self,
        geometry: &Geometry,
        chunk: &Chunk,
        qparams: &ChunkQParams,
        #[comptime] vec4: usize,
    ) -> Vec4 {
        let (values, codes) = (chunk.vec4s[vec4], self.encode_vec4(geometry, chunk, qparams, vec4));
        let mut results = Vec4::empty();
        #[unroll]
        for i in 0..4usize {
            let decoded = self.decode(codes.extract(i), qparams.at(comptime![4 * vec4 + i]));
            results.insert(i, encoding::unless_nan(values.extract(i), decoded));
        }
        results
    }

    /// Whether each value is outside the range of the codes.
    pub(crate) fn saturation(
        &self,
        geometry: &Geometry,
        chunk: &Chunk,
        qparams: &ChunkQParams,
        #[comptime] vec4: usize,
    ) -> Vector<bool, Const<4>> {
        let (values, format) = (chunk.vec4s[vec4], comptime![self.format]);
        let mut results = Vector::<bool, Const<4>>::empty();
        if comptime![format.rounding == Rounding::Quotient] {
            let kind = comptime![format.integer().unwrap()];
            let unclamped = quotients(values, qparams, vec4, kind);
            #[unroll]
            for i in 0..4usize {
                results.insert(i, integer::saturates(unclamped.extract(i), kind));
            }
        } else {
            #[unroll]
            for i in 0..4usize {
                let col = comptime![4 * vec4 + i];
                let noise = self.noise(geometry, chunk.place.row, chunk.place.col + col);
                let saturates =
                    encoding::saturates(values.extract(i), qparams.inverse(col), noise, format);
                results.insert(i, saturates);
            }
        }
        results
    }

    pub(crate) fn noise(&self, geometry: &Geometry, row: usize, col: usize) -> f32 {
        if comptime![self.format.rounding == Rounding::Stochastic] {
            geometry.noise(row, col)
        } else {
            f32::new(0.0f32)
        }
    }
}

/// [`exact::whole_quotient`] plus the zero point, but faster. Only values that saturate may differ.
///
/// A product with the reciprocal is within 2^-21 of the quotient, so it rounds the same way unless
/// it is that close to a tie. Only those rare vec4s pay for exact division.
#[cube]
fn quotients(
    values: Vec4,
    qparams: &ChunkQParams,
    #[comptime] vec4: usize,
    #[comptime] integer: Integer,
) -> Vec4 {
    let mut scales = Vec4::empty();
    let mut zeros = Vec4::empty();
    #[unroll]
    for i in 0..4usize {
        let inverse = qparams.inverse(comptime![4 * vec4 + i]);
        scales.insert(i, inverse.scale);
        zeros.insert(i, inverse.zero_point);
    }
    let ratio = values * (Vec4::new(1.0f32) / scales);
    let mut levels = ratio.round();
    let distance = (ratio - levels).abs();
    let magnitudes = UVec4::reinterpret(values) & UVec4::new(MAGNITUDE);
    // The product is unreliable for scales outside 2^-120 to 2^120, as subnormals may be flushed.
    let scale_offsets = UVec4::reinterpret(scales) - UVec4::new(7u32 << 23);

    let clear_of_tie = comptime![0.5f32 - 2f32.powi(integer.bits as i32 - 20)];
    if largest(distance) > clear_of_tie
        || largest(magnitudes) >= INFINITY
        || largest(scale_offsets) > 240u32 << 23
    {
        #[unroll]
        for i in 0..4usize {
            levels.insert(i, exact::whole_quotient(values.extract(i), scales.extract(i)));
        }
    }
    levels + zeros
}

#[cube]
fn largest<T: Numeric>(values: Vector<T, Const<4>>) -> T {
    let first = max(values.extract(0usize), values.extract(1usize));
    max(first, max(values.extract(2usize), values.extract(3usize)))
}
