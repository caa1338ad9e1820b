//! Two 16-bit floats in a word, which is what tensor cores multiply.
//!
//! A dot product does not care about the order of its terms. So weights are paired in whichever
//! order is cheapest to decode, and the input is put in the same order.

use cubecl::{ir::FloatKind, prelude::*};

use crate::{
    device::{
        io::{codec::Codec, registers::opaque},
        matmul::weight::{level, shift_of, value, word_with},
    },
    format::{
        Format,
        bits::mask,
        element::{Element, Minifloat, minifloat},
        qparams::QParams,
    },
};

pub(super) type Pair<A> = Vector<A, Const<2>>;

/// Multiplying by this puts the same 16 bits in both halves of a word.
const BOTH: u32 = 0x1_0001;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Pairing {
    pub format: Format,
    pub half: Minifloat,
    /// Whether bit operations decode both halves of a word at once.
    in_halves: bool,
    is_scaled: bool,
}

impl Pairing {
    /// For pairs of levels.
    pub fn new(format: Format, half: Minifloat) -> Self {
        let in_halves = match format.element {
            Element::Integer(integer) => integer.bits <= half.mantissa,
            Element::Float(_) | Element::Sign => true,
            Element::Table(_) => false,
        };
        Self { format, half, in_halves, is_scaled: false }
    }

    /// For pairs of scaled values.
    pub fn scaled(format: Format, half: Minifloat) -> Self {
        Self { format, half, in_halves: false, is_scaled: true }
    }

    pub fn dtype(self) -> ElemType {
        ElemType::Float(if self.half == Minifloat::F16 { FloatKind::F16 } else { FloatKind::BF16 })
    }

    /// The largest relative error of a level in this type.
    pub fn level_error(self) -> f32 {
        let error = |&level: &f32| {
            let rounded = minifloat::decode(minifloat::nearest(level, self.half), 0, self.half);
            ((rounded - level) / level).abs()
        };
        match self.format.element {
            Element::Table(table) => table.levels().iter().map(error).fold(0.0, f32::max),
            _ if self.format.bits() <= 8 => 0.0,
            _ => 1.0,
        }
    }

    /// Whether a pair of levels is decoded at once, without passing through `f32`.
    pub fn is_direct(self) -> bool {
        self.in_halves || self.listed() > 0
    }

    /// How many columns apart the two of a pair are.
    pub fn gap(self) -> usize {
        if self.in_halves { 1 << (16 / self.format.bits()).ilog2() } else { 1 }
    }

    /// The number of pairs in a [`Decoder`]'s lookup table, or 0 if it has none.
    pub fn listed(self) -> usize {
        match self.format.element {
            Element::Table(table) if !self.is_scaled && table.bits() <= 4 => {
                1 << (2 * table.bits())
            }
            _ => 0,
        }
    }

    fn both(self, value: f32) -> u32 {
        minifloat::nearest(value, self.half) * BOTH
    }
}

/// A small codebook is looked up a pair at a time. Each lane has a copy of the table in a separate
/// bank of shared memory.
#[derive(CubeType)]
pub(super) struct Decoder {
    pub codec: Codec,
    pairs: Shared<[u32]>,
}

#[cube]
impl Decoder {
    /// A barrier must follow.
    pub fn new<A: Float>(#[comptime] pairing: Pairing, #[comptime] units: usize) -> Decoder {
        let (count, bits) = (comptime![pairing.listed()], comptime![pairing.format.bits()]);
        let codec = Codec::new(pairing.format);
        let mut pairs = Shared::<[u32]>::new_slice(comptime![(32 * count).max(1)]);
        #[unroll]
        for turn in 0..comptime![count.div_ceil(units)] {
            let index = UNIT_POS as usize + comptime![turn * units];
            let mut levels = Pair::<f32>::empty();
            levels.insert(0usize, codec.table[index % comptime![1usize << bits]]);
            levels.insert(1usize, codec.table[index % count / comptime![1usize << bits]]);
            let pair = u32::reinterpret(Pair::<A>::cast_from(levels));
            write_copies(&mut pairs, index, pair, count, units);
        }
        Decoder { codec, pairs }
    }
}

/// Writes the lanes' copies of pair `index % count`. With fewer pairs than units, a pair has several
/// indices, which divide its copies.
#[cube]
fn write_copies(
    pairs: &mut Shared<[u32]>,
    index: usize,
    pair: u32,
    #[comptime] count: usize,
    #[comptime] units: usize,
) {
    let copies = comptime![32usize.div_ceil((units / count).max(1))];
    let first = index / count * copies + index % count;
    #[unroll]
    for copy in 0..copies {
        pairs[index % count * 32 + (first + copy) % 32] = pair;
    }
}

/// The column of a pair's first value.
pub(super) fn first_of(pair: usize, gap: usize) -> usize {
    pair / gap * 2 * gap + pair % gap
}

/// A word whose low half has the first codes of `gap` pairs, and whose high half has the second.
#[cube]
fn halves(words: &Array<u32>, #[comptime] index: usize, #[comptime] pairing: Pairing) -> u32 {
    let count = comptime![pairing.gap() * pairing.format.bits()];
    if comptime![count == 16] {
        words[index]
    } else {
        let (first, second) = (comptime![2 * index * count], comptime![(2 * index + 1) * count]);
        let low = word_with(words, first, count) >> comptime![shift_of(first, count)];
        let high =
            moved(word_with(words, second, count), comptime![shift_of(second, count)], 16u32);
        (low & 0xffff) | (high & 0xffff_0000u32)
    }
}

/// Shifts a word so that its bit `from` becomes bit `to`.
#[cube]
fn moved(word: u32, #[comptime] from: u32, #[comptime] to: u32) -> u32 {
    if comptime![from > to] { word >> comptime![from - to] } else { word << comptime![to - from] }
}

#[cube]
fn masked(word: u32, #[comptime] bits: u32) -> u32 {
    word & opaque(comptime![bits * BOTH])
}

/// The unscaled values of pair `index` of the loaded words. An integer's code `zero` gives 0.
#[cube]
pub(super) fn level_pair<A: Float>(
    decoder: &Decoder,
    words: &Array<u32>,
    zero: f32,
    #[comptime] index: usize,
    #[comptime] pairing: Pairing,
) -> Pair<A> {
    if comptime![pairing.in_halves] {
        let word = halves(words, comptime![index / pairing.gap()], pairing);
        let shift = comptime![(index % pairing.gap() * pairing.format.bits()) as u32];
        match comptime![pairing.format.element] {
            Element::Float(float) => float_pair::<A>(word, shift, float, pairing),
            Element::Sign => Pair::<A>::reinterpret(
                masked(moved(word, shift, 15u32), 0x8000u32) ^ comptime![pairing.both(-1.0)],
            ),
            Element::Integer(_) | Element::Table(_) => {
                integer_pair::<A>(word, zero, shift, pairing)
            }
        }
    } else if comptime![pairing.listed() > 0] {
        let count = comptime![2 * pairing.format.bits()];
        let word = word_with(words, comptime![index * count], count);
        // As a byte address, this takes one shift and one logical operation. The minimum changes
        // nothing, but keeps a compiler from recomputing the lane's part.
        let lane = ((opaque(0u32) ^ (4 * UNIT_POS_X)) & 252).min(124u32);
        let pair = moved(word, comptime![shift_of(index * count, count)], 7u32);
        let byte = (pair & comptime![mask(count) << 7]) | lane;
        Pair::<A>::reinterpret(decoder.pairs[byte as usize / 4])
    } else {
        let mut levels = Pair::<f32>::empty();
        levels.insert(0usize, level(&decoder.codec, words, zero, comptime![2 * index]));
        levels.insert(1usize, level(&decoder.codec, words, zero, comptime![2 * index + 1]));
        Pair::<A>::cast_from(levels)
    }
}

/// One mask puts a code from each half into the mantissa of a power of two, where its last bit is
/// worth 1. Subtracting that power and the zero point leaves the levels.
#[cube]
fn integer_pair<A: Float>(
    word: u32,
    zero: f32,
    #[comptime] shift: u32,
    #[comptime] pairing: Pairing,
) -> Pair<A> {
    let (bits, mantissa) =
        (comptime![pairing.format.bits() as u32], comptime![pairing.half.mantissa]);
    let position = comptime![shift % (mantissa / bits * bits)];
    let carrier = comptime![(1u32 << (mantissa - position)) as f32];
    let codes =
        masked(word >> comptime![shift - position], comptime![mask(bits as usize) << position]);
    Pair::<A>::reinterpret(codes | comptime![pairing.both(carrier)])
        - Pair::<A>::cast_from(zero + carrier)
}

/// With their mantissas aligned, two float types differ by a power of two, subnormals included.
#[cube]
fn float_pair<A: Float>(
    word: u32,
    #[comptime] shift: u32,
    #[comptime] float: Minifloat,
    #[comptime] pairing: Pairing,
) -> Pair<A> {
    let position = comptime![pairing.half.mantissa - float.mantissa];
    let size =
        moved(word, shift, position) & comptime![((float.sign_bit() - 1) << position) * BOTH];
    let sign = moved(word, comptime![shift + float.bits() as u32 - 1], 15u32);
    let factor = comptime![pairing.both(2f32.powi((pairing.half.bias() - float.bias()) as i32))];
    Pair::<A>::reinterpret(size | (sign & comptime![0x8000 * BOTH]))
        * Pair::<A>::reinterpret(factor.runtime())
}

/// The scaled values of pair `index`, or for `part` 1 the error of rounding them.
#[cube]
pub(super) fn value_pair<A: Float>(
    codec: &Codec,
    words: &Array<u32>,
    qparams: QParams,
    #[comptime] index: usize,
    #[comptime] part: usize,
) -> Pair<A> {
    let mut values = Pair::<f32>::empty();
    values.insert(0usize, value(codec, words, qparams, comptime![2 * index]));
    values.insert(1usize, value(codec, words, qparams, comptime![2 * index + 1]));
    let high = Pair::<A>::cast_from(values);
    if comptime![part == 0] {
        high
    } else {
        Pair::<A>::cast_from(values - Pair::<f32>::cast_from(high))
    }
}

#[cfg(all(test, feature = "wgpu"))]
mod tests {
    use cubecl::device::WgpuDeviceKind;
    use rstest::rstest;

    use super::*;
    use crate::device::launch::operand::{bind_words, new_words};

    #[cube(launch)]
    fn fill_table(output: &mut [u32], #[comptime] count: usize, #[comptime] units: usize) {
        let (mut pairs, unit) = (Shared::<[u32]>::new_slice(32 * count), UNIT_POS as usize);
        write_copies(&mut pairs, unit, (unit % count + 1) as u32, count, units);
        sync_cube();
        for pair in 0..count {
            output[pair * 32 + unit % 32] = pairs[pair * 32 + unit % 32];
        }
    }

    /// A cube for short rows of experts can have any number of planes.
    #[rstest]
    fn every_lane_has_every_pair(#[values(16, 64)] count: usize, #[values(3, 5, 8)] planes: usize) {
        let client = &cubecl::Device::wgpu(WgpuDeviceKind::DefaultDevice).unwrap().client();
        let output = new_words(client, 32 * count);
        let (cubes, units) = (CubeCount::new_single(), CubeDim::new_2d(32, planes as u32));
        fill_table::launch(client, cubes, units, bind_words(&output), count, 32 * planes);

        let expected = Vec::from_iter((1..=count as u32).flat_map(|pair| [pair; 32]));
        let bytes = client.read_one(output).unwrap();
        assert_eq!(bytemuck::pod_collect_to_vec::<_, u32>(&bytes[..4 * expected.len()]), expected);
    }
}
