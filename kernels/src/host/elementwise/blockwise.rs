//! Decoding codes to floats.

use bytemuck::{Pod, cast};
use pulp::{Simd, WithSimd};

use crate::{host::{tile::blockwise::Blockwise, simd::lanes::{Line, MAX_LANES, from_fn, line_of, look_up}, runtime::memory::{Outlet, prefetch}}, format::{bits::mask, exact::ROUNDER}};

/// How many bytes ahead memory is asked for codes.
const LEAD: usize = 1024;

/// A tile's codes, by the room that each has.
#[derive(Clone, Copy)]
pub(in crate::host::elementwise::tile) enum Codes<'a> {
    Crumbs(&'a [u32]),
    Nibbles(&'a [u32]),
    Bytes(&'a [u8]),
    Shorts(&'a [u16]),
}

impl Blockwise {
    /// Decodes as many codes as the outlet takes.
    pub fn decode(&self, codes: Codes<'_>, outlet: Outlet<'_, f32>) {
        self.arch.dispatch(Decode { blocks: self, codes, outlet });
    }

    /// Writes `rule` of each vector of codes, their scale and their zero point. A line's codes are in
    /// `COUNT` of the `units`, and `vector` finds some.
    #[inline(always)]
    fn map_fields<S: Simd, T: Pod, const COUNT: usize>(
        &self,
        simd: S,
        (units, outlet): (&[T], Outlet<'_, f32>),
        vector: impl Fn(S, &[T; COUNT], usize) -> S::u32s,
        rule: impl Fn(S::u32s, S::f32s, S::f32s) -> S::f32s,
    ) {
        outlet.map_chunks(
            simd,
            units,
            self.block_size() / MAX_LANES,
            #[inline(always)]
            |block| (simd.splat_f32s(self.scales[block]), simd.splat_f32s(self.zero_points[block])),
            #[inline(always)]
            |&(scale, zero_point), line| {
                prefetch(line.as_ptr().wrapping_byte_add(LEAD));
                line_of::<S>(
                    #[inline(always)]
                    |at| rule(vector(simd, line, at), scale, zero_point),
                )
            },
        );
    }
}

struct Decode<'a, 'b> {
    blocks: &'a Blockwise,
    codes: Codes<'a>,
    outlet: Outlet<'b, f32>,
}

impl Decode<'_, '_> {
    #[inline(always)]
    fn by<S: Simd>(self, simd: S, rule: impl Fn(S::u32s, S::f32s, S::f32s) -> S::f32s) {
        let Self { blocks, codes, outlet } = self;
        match codes {
            Codes::Crumbs(words) => {
                blocks.map_fields(simd, (words, outlet), shifted::<S, 1>, rule)
            }
            Codes::Nibbles(words) => blocks.map_fields(simd, (words, outlet), nibbles::<S>, rule),
            Codes::Bytes(bytes) => blocks.map_fields(simd, (bytes, outlet), widened::<S, _>, rule),
            Codes::Shorts(shorts) => {
                blocks.map_fields(simd, (shorts, outlet), widened::<S, _>, rule);
            }
        }
    }
}

impl WithSimd for Decode<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (format, rounder) = (self.blocks.format, simd.splat_f32s(ROUNDER));
        if let Some(levels) = self.blocks.levels {
            // The compiler would gather, which some processors take several times as long for.
            self.by(
                simd,
                #[inline(always)]
                |codes, scale, _| simd.mul_f32s(look_up::<S, 4>(simd, &levels, codes), scale),
            );
        } else if format.has_offset() {
            let zero = simd.splat_f32s(format.implied_zero() + ROUNDER);
            self.by(
                simd,
                #[inline(always)]
                |codes, scale, offset| {
                    simd.add_f32s(simd.mul_f32s(levels(simd, codes, zero), scale), offset)
                },
            );
        } else {
            self.by(
                simd,
                #[inline(always)]
                |codes, scale, zero| {
                    simd.mul_f32s(levels(simd, codes, simd.add_f32s(zero, rounder)), scale)
                },
            );
        }
    }
}

/// The vector of a line's codes from `at` on.
#[inline(always)]
fn widened<S: Simd, T: Copy + Into<u32>>(_: S, line: &Line<T>, at: usize) -> S::u32s {
    from_fn(|lane| -> u32 { line[at + lane].into() })
}

/// The same where the line has only these `WORDS`.
#[inline(always)]
fn shifted<S: Simd, const WORDS: usize>(simd: S, line: &[u32; WORDS], at: usize) -> S::u32s {
    let bits = 32 * WORDS / MAX_LANES;
    let words = from_fn(|lane| line[(at + lane) * bits / 32]);
    let shifts = from_fn(|lane| ((at + lane) * bits % 32) as u32);
    simd.and_u32s(simd.wrapping_dyn_shr_u32s(words, shifts), simd.splat_u32s(mask(bits)))
}

/// Some processors with AVX2 take several cycles to shift each lane by its own count.
#[inline(always)]
fn nibbles<S: Simd>(simd: S, line: &[u32; 2], at: usize) -> S::u32s {
    #[cfg(target_arch = "x86_64")]
    if S::U32_LANES == 8 {
        use std::arch::x86_64::*;
        // SAFETY: every x86-64 processor has these.
        let bytes = unsafe {
            let pairs = _mm_set1_epi64x(cast(*line));
            _mm_and_si128(_mm_unpacklo_epi8(pairs, _mm_srli_epi16::<4>(pairs)), _mm_set1_epi8(15))
        };
        return widened::<S, u8>(simd, &cast(bytes), at);
    }
    shifted(simd, line, at)
}

/// `zero` is the code of level zero, plus [`ROUNDER`].
#[inline(always)]
fn levels<S: Simd>(simd: S, codes: S::u32s, zero: S::f32s) -> S::f32s {
    simd.sub_f32s(cast(simd.or_u32s(codes, simd.splat_u32s(ROUNDER.to_bits()))), zero)
}
