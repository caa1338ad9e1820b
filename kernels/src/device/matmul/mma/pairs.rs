//! Two 16-bit floats in a word, which is what tensor cores multiply.
//!
//! A dot product does not care about the order of its terms. So weights are paired in whichever
//! order is cheapest to decode, and the input is put in the same order.

use cubecl::{ir::FloatKind, prelude::*};

use crate::{bits::mask, device::matmul::weight::level, element::Half, format::Format};

pub(super) type Pair<A> = Vector<A, Const<2>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Pairing {
    pub format: Format,
    pub half: Half,
}

impl Pairing {
    pub fn dtype(self) -> ElemType {
        ElemType::Float(if self.half == Half::F16 { FloatKind::F16 } else { FloatKind::BF16 })
    }

    fn mantissa_bits(self) -> usize {
        if self.half == Half::F16 { 10 } else { 7 }
    }

    /// Whether one mask can lift a field from each half of a word into two mantissas.
    fn masks_in_place(self) -> bool {
        self.format.bits().is_power_of_two() && self.format.bits() <= self.mantissa_bits()
    }

    /// How many columns apart the two of a pair are.
    pub fn gap(self) -> usize {
        if self.masks_in_place() { 16 / self.format.bits() } else { 1 }
    }
}

/// The column of a pair's first value.
pub(super) fn first_of(pair: usize, gap: usize) -> usize {
    pair / gap * 2 * gap + pair % gap
}

/// The unscaled values of pair `index` of the loaded words. They are small integers, so exact.
#[cube]
pub(super) fn decode_pair<A: Float>(
    words: &Array<u32>,
    zero: f32,
    #[comptime] index: usize,
    #[comptime] pairing: Pairing,
) -> Pair<A> {
    if comptime![pairing.masks_in_place()] {
        let bits = comptime![pairing.format.bits()];
        let shift = comptime![index % pairing.gap() * bits];
        let position = comptime![shift % (pairing.mantissa_bits() / bits * bits)];
        let carrier = comptime![(1u32 << (pairing.mantissa_bits() - position)) as f32];
        let word = words[comptime![index / pairing.gap()]] >> comptime![(shift - position) as u32];
        // `CUBE_POS_Z` is 0. It keeps the mask in a register; a constant is loaded for each use.
        let fields = word & (comptime![(mask(bits) << position) * 0x1_0001] ^ CUBE_POS_Z);
        let carried = fields | comptime![pairing.half.encode(carrier) * 0x1_0001];
        Pair::<A>::reinterpret(carried) - Pair::<A>::cast_from(zero + carrier)
    } else {
        let mut levels = Pair::<f32>::empty();
        levels.insert(0usize, level(words, zero, comptime![2 * index], pairing.format));
        levels.insert(1usize, level(words, zero, comptime![2 * index + 1], pairing.format));
        Pair::<A>::cast_from(levels)
    }
}
