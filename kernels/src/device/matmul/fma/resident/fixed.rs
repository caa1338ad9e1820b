//! The input in fixed point, so that its products with codes of up to 4 bits are integer ones.
//!
//! Each chunk of the input shares one exponent, chosen so that its largest value has a *mantissa*
//! of 22 bits. The sum of a chunk's mantissas times its codes is exact.
//!
//! A code costs one shift and one multiply-add, with no mask. A word shifted down to code `i` is
//! that code plus 2^bits times the word shifted down to code `i + 1`. So storing differences of the
//! mantissas `m` cancels the higher codes:
//!
//! ```text
//! sum of code[i] * m[i] = sum of (word >> i * bits) * (m[i] - (m[i - 1] << bits))
//! ```
//!
//! The terms may wrap around, and their sum is still exact.

use cubecl::{ir::PciVendor, prelude::*};

use crate::{
    device::{
        io::registers::{UVec4, Vec4},
        launch::teams::{team_max, team_sum, widest_team},
        matmul::weight::{ChunkShape, ReadyChunks},
    },
    format::{
        Format, encoding,
        exact::{self, ROUNDER},
    },
};

/// 32 codes fill `bits` words.
const CHUNK: ChunkShape = ChunkShape { cols: 32, segments: 1 };
/// With more bits, a chunk's sum could overflow an `i32`.
const PRECISION: u32 = 22;
const NAN: u32 = f32::NAN.to_bits();

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Fixed {
    /// The bits of a code.
    bits: usize,
    /// How many neighbouring units convert one chunk together.
    team: usize,
}

impl Fixed {
    pub fn new(client: &Client, format: Format, chunk: ChunkShape) -> Option<Self> {
        let (card, bits) = (client.properties().identity.physical.as_ref(), format.bits());
        // Other vendors' cards multiply 32-bit integers at a quarter of their float rate. A
        // software device has no card.
        let is_fast = card.is_none_or(|card| card.vendor == Some(PciVendor::Nvidia));
        let suits = format.integer().is_some() && matches!(bits, 1 | 2 | 4) && chunk == CHUNK;
        (is_fast && suits).then(|| Self { bits, team: bits.min(widest_team(client)) })
    }

    /// The vec4s of the input that one unit converts. They match whole words of codes.
    pub fn share_vec4s(self) -> usize {
        CHUNK.cols / 4 / self.team
    }
}

/// One unit's share of a chunk of the input.
#[derive(CubeType)]
pub(super) struct FixedPoint {
    mantissas: Sequence<u32>,
    /// The bits of the `f32` that a mantissa of 1 stands for: NaN if the chunk is not finite.
    exponent_bits: u32,
    /// The sum of the whole chunk's mantissas, which zero points multiply.
    total: u32,
    #[cube(comptime)]
    fixed: Fixed,
}

#[cube]
pub(super) fn to_fixed_point(vec4s: &Sequence<Vec4>, #[comptime] fixed: Fixed) -> FixedPoint {
    // This floor keeps the exponent that of a normal float.
    let mut largest = comptime![PRECISION << 23].runtime();
    #[unroll]
    for i in 0..comptime![4 * vec4s.len()] {
        largest = largest.max(exact::magnitude(vec4s[comptime![i / 4]].extract(comptime![i % 4])));
    }
    let highest = team_max::<u32>(largest, fixed.team) >> 23;
    let exponent = highest - comptime![PRECISION - 1];
    let inverse = f32::from_bits((254 - exponent) << 23);
    let mut mantissas = Sequence::<u32>::new();
    let mut total = 0u32;
    #[unroll]
    for i in 0..comptime![4 * vec4s.len()] {
        let rounded = fma(vec4s[comptime![i / 4]].extract(comptime![i % 4]), inverse, ROUNDER);
        mantissas.push(rounded.to_bits() - comptime![ROUNDER.to_bits()]);
        total += mantissas[i];
    }
    let exponent_bits = select(highest == 255, NAN, exponent << 23);
    FixedPoint { mantissas, exponent_bits, total: team_sum::<u32>(total, fixed.team), fixed }
}

#[cube]
impl FixedPoint {
    /// The differences of mantissas that are stored for vec4 `index` of the share.
    pub fn vec4(&self, #[comptime] index: usize) -> UVec4 {
        let bits = comptime![self.fixed.bits];
        let mut vec4 = UVec4::new(0u32);
        #[unroll]
        for component in 0..4usize {
            let at = comptime![4 * index + component];
            let mut difference = self.mantissas[at];
            if comptime![!(at * bits).is_multiple_of(32)] {
                difference -= self.mantissas[comptime![at - 1]] << comptime![bits as u32];
            }
            vec4.insert(component, difference);
        }
        vec4
    }

    pub fn summary_vec4(&self) -> UVec4 {
        let mut vec4 = UVec4::new(self.exponent_bits);
        vec4.insert(1usize, self.total);
        vec4
    }
}

/// Adds the dot product of one chunk of the input, `vec4s`, with that chunk of each weight row.
#[cube]
pub(super) fn multiply(
    vec4s: &Sequence<UVec4>,
    chunks: &ReadyChunks,
    sums: &mut Array<f32>,
    #[comptime] rows: usize,
    #[comptime] format: Format,
    #[comptime] fixed: Fixed,
) {
    let products = dot_products(vec4s, &chunks.codes, rows, fixed.bits);
    let summary = vec4s[comptime![CHUNK.cols / 4]];
    let (exponent_bits, total_bits) = (summary.extract(0usize), summary.extract(1usize));
    let (power, total) = (f32::from_bits(exponent_bits), i32::reinterpret(total_bits));
    #[unroll]
    for row in 0..rows {
        let qparams = chunks.qparams[row];
        let sum =
            products[row] - total * i32::cast_from(encoding::zero(qparams.zero_point, format));
        sums[row] = fma(f32::cast_from(sum) * power, qparams.scale, sums[row]);
        if comptime![format.has_offset()] {
            sums[row] = fma(f32::cast_from(total) * power, qparams.zero_point, sums[row]);
        }
    }
}

/// Each row's sum of codes times mantissas.
#[cube]
fn dot_products(
    vec4s: &Sequence<UVec4>,
    codes: &Array<u32>,
    #[comptime] rows: usize,
    #[comptime] bits: usize,
) -> Sequence<i32> {
    let mut sums = Array::<u32>::new(rows);
    // One column at a time, so that few differences are in registers.
    #[unroll]
    for i in 0..comptime![CHUNK.cols * rows] {
        let (col, row) = (comptime![i / rows], comptime![i % rows]);
        let word = codes[comptime![row * bits + col * bits / 32]];
        let difference = vec4s[comptime![col / 4]].extract(comptime![col % 4]);
        let term = (word >> comptime![(col * bits % 32) as u32]) * difference;
        sums[row] = if comptime![col == 0] { term } else { sums[row] + term };
    }
    let mut products = Sequence::<i32>::new();
    #[unroll]
    for row in 0..rows {
        products.push(i32::reinterpret(sums[row]));
    }
    products
}
