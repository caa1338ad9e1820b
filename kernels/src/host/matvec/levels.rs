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

/// Integers of 8 bits under AVX2, which has no instruction that both masks and sets bits. Half of a
/// word is replaced by the top of a carrier, and then a shuffle makes a float of either other byte.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
pub(super) struct Bytes {
    tops: u32,
}

#[cfg(target_arch = "x86_64")]
impl Bytes {
    #[inline(always)]
    pub fn new() -> Self {
        // A compiler that knew these would mask and set them for each byte after all.
        Self { tops: std::hint::black_box((carrier(0).to_bits() >> 16) * 0x1_0001) }
    }
}

#[cfg(target_arch = "x86_64")]
impl Levels for Bytes {
    const BITS: usize = 8;

    #[inline(always)]
    fn levels<S: Simd>(&self, simd: S, words: S::u32s, shift: u32, zero: S::f32s) -> S::f32s {
        use std::arch::x86_64::{_mm256_blend_epi16, _mm256_shuffle_epi8};
        assert_eq!(S::F32_LANES, 8);
        let (words, tops) = (cast(words), cast(simd.splat_u32s(self.tops)));
        // From the highest byte: the carrier's top, a zero, and the field.
        let order = if shift < 16 { 0x0302_8000 } else { 0x0100_8000 } + shift / 8;
        let order: S::u32s = lanes::from_fn(|lane| order + lane as u32 % 4 * 0x0404_0004);
        // SAFETY: `Arch` gives vectors of 8 lanes only with AVX2.
        let carried = unsafe {
            let mixed = match shift < 16 {
                true => _mm256_blend_epi16::<0xaa>(words, tops),
                false => _mm256_blend_epi16::<0x55>(words, tops),
            };
            _mm256_shuffle_epi8(mixed, cast(order))
        };
        simd.sub_f32s(cast(carried), simd.add_f32s(simd.splat_f32s(carrier(0)), zero))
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
