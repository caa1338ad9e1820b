//! Decoding a vector of fields in registers.

use bytemuck::cast;
use pulp::Simd;

use crate::{
    bits::mask,
    element::{
        Minifloat,
        integer::{carrier, position},
        minifloat,
    },
    host::lanes::{self, MAX_LANES},
};

/// How many fields a lane takes: as many as a word has room for, in a power of two.
pub(super) const fn lane_fields(bits: usize) -> usize {
    1 << (32 / bits).ilog2()
}

pub(super) trait Levels: Copy {
    const BITS: usize;
    const HAS_ZEROS: bool = false;

    /// The levels of the field at `shift` in each lane.
    fn levels<S: Simd>(&self, simd: S, words: S::u32s, shift: u32, zero: S::f32s) -> S::f32s;
}

#[inline(always)]
fn lowered<S: Simd>(simd: S, words: S::u32s, shift: u32) -> S::u32s {
    simd.wrapping_dyn_shr_u32s(words, simd.splat_u32s(shift))
}

#[derive(Clone, Copy)]
pub(super) struct Integers<const BITS: usize, const HAS_ZEROS: bool>;

impl<const BITS: usize, const HAS_ZEROS: bool> Levels for Integers<BITS, HAS_ZEROS> {
    const BITS: usize = BITS;
    const HAS_ZEROS: bool = HAS_ZEROS;

    #[inline(always)]
    fn levels<S: Simd>(&self, simd: S, words: S::u32s, shift: u32, zero: S::f32s) -> S::f32s {
        let position = position(shift, BITS as u32);
        let own = simd.splat_u32s(mask(BITS) << position);
        let field = simd.and_u32s(lowered(simd, words, shift - position), own);
        let carrier = simd.splat_f32s(carrier(position));
        simd.sub_f32s(cast(simd.or_u32s(field, cast(carrier))), simd.add_f32s(carrier, zero))
    }
}

/// Any element of up to four bits.
#[derive(Clone, Copy)]
pub(super) struct Listed<'a, const BITS: usize>(pub &'a [f32; MAX_LANES]);

impl<const BITS: usize> Levels for Listed<'_, BITS> {
    const BITS: usize = BITS;

    #[inline(always)]
    fn levels<S: Simd>(&self, simd: S, words: S::u32s, shift: u32, _: S::f32s) -> S::f32s {
        lanes::look_up::<S, BITS>(simd, self.0, lowered(simd, words, shift))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Floats<const BITS: usize>(pub Minifloat);

impl<const BITS: usize> Levels for Floats<BITS> {
    const BITS: usize = BITS;

    #[inline(always)]
    fn levels<S: Simd>(&self, _: S, words: S::u32s, shift: u32, _: S::f32s) -> S::f32s {
        lanes::from_fn(
            #[inline(always)]
            |lane| minifloat::decode(lanes::lane(&words, lane), shift, self.0),
        )
    }
}
