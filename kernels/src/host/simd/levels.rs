//! Decoding a vector of codes in registers.

use bytemuck::cast;
use pulp::{Arch, Simd};

use super::lanes::{self, MAX_LANES};
use crate::{
    Layout,
    format::{
        Format, ZeroKind,
        bits::mask,
        element::{
            Element, Minifloat,
            integer::{carrier, position},
            minifloat,
        },
        encoding,
    },
};

#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub arch: Arch,
    /// How many lanes of a row share their qparams, as a power of two.
    pub block_lanes_log2: u32,
}

impl Plan {
    /// `None` if the layout cannot be decoded in registers.
    pub fn new(arch: Arch, layout: &Layout) -> Option<Self> {
        let (bits, block_size) = (layout.format().bits(), layout.block_cols());
        let decodes = match layout.format().element {
            Element::Integer(_) | Element::Sign => bits <= 8,
            // What lies past a row's end meets an input of zero, so it must be finite.
            Element::Float(float) if bits <= 4 => !float.overflows,
            // The loop is compiled for each of these.
            Element::Float(float) => matches!(
                float,
                Minifloat::E4M3 | Minifloat::E5M2 | Minifloat::E2M3 | Minifloat::E3M2
            ),
            Element::Table(_) => bits <= 4,
        };
        // A vector's codes must end on a byte.
        let loads = bits.is_power_of_two() || !matches!(arch, Arch::Scalar);
        let block_lanes_log2 = match layout.grid_cols() {
            1 => Some(usize::BITS - 1),
            _ => block_size
                .ilog2()
                .checked_sub(lane_codes(bits).ilog2())
                .filter(|_| block_size.is_power_of_two()),
        };
        block_lanes_log2
            .filter(|_| decodes && loads)
            .map(|block_lanes_log2| Self { arch, block_lanes_log2 })
    }
}

/// A loop that is compiled for each kind of [`Levels`].
pub(crate) trait WithLevels {
    fn with_levels<S: Simd, L: Levels>(self, simd: S, levels: L);
}

/// Runs `work` with the levels of a format that has a [`Plan`].
#[inline(always)]
pub(crate) fn dispatch<S: Simd>(simd: S, format: Format, work: impl WithLevels) {
    macro_rules! by_width {
            ($($bits:literal)*, $levels:expr) => {
                match format.bits() {
                    $($bits => {
                        const BITS: usize = $bits;
                        work.with_levels(simd, $levels)
                    })*
                    _ => unreachable!("the plan takes no other width"),
                }
            };
        }
    match format.element {
        Element::Integer(_) if format.zero_point == ZeroKind::ZeroPoint => {
            by_width!(1 2 3 4 5 6 7 8, Integers::<BITS, true>)
        }
        #[cfg(target_arch = "x86_64")]
        Element::Integer(_) if format.bits() == 8 && S::F32_LANES == 8 => {
            work.with_levels(simd, Bytes::new());
        }
        // One permutation is quicker than the arithmetic.
        Element::Integer(_) if format.bits() > 4 || 1 << format.bits() > S::F32_LANES => {
            by_width!(1 2 3 4 5 6 7 8, Integers::<BITS, false>)
        }
        Element::Float(Minifloat::E4M3) => work.with_levels(simd, Floats::<8>(Minifloat::E4M3)),
        Element::Float(Minifloat::E5M2) => work.with_levels(simd, Floats::<8>(Minifloat::E5M2)),
        Element::Float(Minifloat::E2M3) => work.with_levels(simd, Floats::<6>(Minifloat::E2M3)),
        Element::Float(Minifloat::E3M2) => work.with_levels(simd, Floats::<6>(Minifloat::E3M2)),
        _ => by_width!(1 2 3 4, Listed::<BITS>(&encoding::listed_levels(format))),
    }
}

/// How many codes a lane takes: as many as a word has room for, in a power of two.
pub(crate) const fn lane_codes(bits: usize) -> usize {
    1 << (32 / bits).ilog2()
}

pub(crate) trait Levels: Copy {
    const BITS: usize;
    const HAS_ZEROS: bool = false;

    /// The levels of the code at `shift` in each lane.
    fn levels<S: Simd>(&self, simd: S, words: S::u32s, shift: u32, zero: S::f32s) -> S::f32s;
}

/// The 32 bits of each lane's two words that begin at its `start`. From 0 the top one is wrong.
#[inline(always)]
pub(crate) fn joined<S: Simd>(simd: S, [low, high]: [S::u32s; 2], starts: S::u32s) -> S::u32s {
    let rest = simd.sub_u32s(simd.splat_u32s(32), starts);
    simd.or_u32s(
        simd.wrapping_dyn_shr_u32s(low, starts),
        simd.wrapping_dyn_shl_u32s(high, simd.min_u32s(rest, simd.splat_u32s(31))),
    )
}

#[inline(always)]
pub(crate) fn lowered<S: Simd>(simd: S, words: S::u32s, shift: u32) -> S::u32s {
    #[cfg(target_arch = "wasm32")]
    if S::U32_LANES == 4 {
        return cast(std::arch::wasm32::u32x4_shr(cast(words), shift));
    }
    simd.wrapping_dyn_shr_u32s(words, simd.splat_u32s(shift))
}

#[derive(Clone, Copy)]
struct Integers<const BITS: usize, const HAS_ZEROS: bool>;

impl<const BITS: usize, const HAS_ZEROS: bool> Levels for Integers<BITS, HAS_ZEROS> {
    const BITS: usize = BITS;
    const HAS_ZEROS: bool = HAS_ZEROS;

    #[inline(always)]
    fn levels<S: Simd>(&self, simd: S, words: S::u32s, shift: u32, zero: S::f32s) -> S::f32s {
        let position = position(shift, BITS as u32);
        let code_mask = simd.splat_u32s(mask(BITS) << position);
        let code = simd.and_u32s(lowered(simd, words, shift - position), code_mask);
        let carrier = simd.splat_f32s(carrier(position));
        simd.sub_f32s(cast(simd.or_u32s(code, cast(carrier))), simd.add_f32s(carrier, zero))
    }
}

/// Integers of 8 bits under AVX2, which has no instruction that both masks and sets bits. Half of a
/// word is replaced by the top of a carrier, and then a shuffle makes a float of either other byte.
#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
struct Bytes {
    tops: u32,
}

#[cfg(target_arch = "x86_64")]
impl Bytes {
    #[inline(always)]
    fn new() -> Self {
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
        // From the highest byte: the carrier's top, a zero, and the code.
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
struct Listed<'a, const BITS: usize>(&'a [f32; MAX_LANES]);

impl<const BITS: usize> Levels for Listed<'_, BITS> {
    const BITS: usize = BITS;

    #[inline(always)]
    fn levels<S: Simd>(&self, simd: S, words: S::u32s, shift: u32, _: S::f32s) -> S::f32s {
        lanes::look_up::<S, BITS>(simd, self.0, lowered(simd, words, shift))
    }
}

#[derive(Clone, Copy)]
struct Floats<const BITS: usize>(Minifloat);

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
