//! AVX2, and VNNI in 256 and 512 bits.

use std::arch::{asm, x86_64::*};

use pulp::x86::{V3, V4};

use super::{Dot, Isa, Words, cast};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Avx512Vnni(V4);
#[derive(Debug, Clone, Copy)]
pub(crate) struct AvxVnni(V3);
#[derive(Debug, Clone, Copy)]
pub(crate) struct Avx2(V3);

pub(super) fn detect(wide: Option<V4>, narrow: V3) -> [Option<Dot>; 3] {
    let wide = wide.filter(|_| is_x86_feature_detected!("avx512vnni"));
    [
        wide.map(|simd| Dot::Avx512Vnni(Avx512Vnni(simd))),
        is_x86_feature_detected!("avxvnni").then_some(Dot::AvxVnni(AvxVnni(narrow))),
        Some(Dot::Avx2(Avx2(narrow))),
    ]
}

impl Isa for Avx512Vnni {
    const SIGNS_FULL_CODES: bool = false;
    token_with!(
        V4,
        "avx2,fma,bmi1,bmi2,lzcnt,popcnt,avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512vnni"
    );

    #[inline(always)]
    fn shuffle_bytes(self, bytes: Words<Self>, indices: Words<Self>) -> Words<Self> {
        cast(self.0.avx512bw._mm512_shuffle_epi8(cast(bytes), cast(indices)))
    }

    #[inline(always)]
    fn add<const FULL: bool>(
        self,
        sums: Words<Self>,
        codes: Words<Self>,
        input: Words<Self>,
    ) -> Words<Self> {
        // SAFETY: the token shows that the processor has it.
        unsafe { cast(_mm512_dpbusd_epi32(cast(sums), cast(codes), cast(input))) }
    }
}

impl Isa for AvxVnni {
    const SIGNS_FULL_CODES: bool = false;
    token_with!(V3, "avx2,fma,bmi1,bmi2,lzcnt,popcnt,avxvnni");

    #[inline(always)]
    fn shuffle_bytes(self, bytes: Words<Self>, indices: Words<Self>) -> Words<Self> {
        Avx2(self.0).shuffle_bytes(bytes, indices)
    }

    #[inline(always)]
    fn add<const FULL: bool>(
        self,
        sums: Words<Self>,
        codes: Words<Self>,
        input: Words<Self>,
    ) -> Words<Self> {
        // SAFETY: the token shows that the processor has it.
        unsafe { cast(_mm256_dpbusd_avx_epi32(cast(sums), cast(codes), cast(input))) }
    }
}

/// Keeps the compiler from reordering a chain of additions, for which it would spill registers.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sums: __m256i) -> __m256i {
    // SAFETY: it is no instruction at all.
    unsafe { asm!("/* {} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}

impl Avx2 {
    #[inline(always)]
    fn add_pairs(self, pairs: __m256i) -> __m256i {
        self.0.avx2._mm256_madd_epi16(pairs, self.0.avx._mm256_set1_epi16(1))
    }
}

/// Its product of bytes sums pairs in 16 bits, and saturates. Two products of 255 and 127 would
/// pass that, so full codes are signed and give their sign to the input.
impl Isa for Avx2 {
    const SIGNS_FULL_CODES: bool = true;
    const HAS_SHORT_SUMS: bool = true;
    token_with!(V3, "avx2,fma,bmi1,bmi2,lzcnt,popcnt");

    #[inline(always)]
    fn shuffle_bytes(self, bytes: Words<Self>, indices: Words<Self>) -> Words<Self> {
        cast(self.0.avx2._mm256_shuffle_epi8(cast(bytes), cast(indices)))
    }

    #[inline(always)]
    fn add<const FULL: bool>(
        self,
        sums: Words<Self>,
        codes: Words<Self>,
        input: Words<Self>,
    ) -> Words<Self> {
        let (avx2, mut codes, mut input) = (self.0.avx2, cast(codes), cast(input));
        if FULL {
            (codes, input) = (avx2._mm256_abs_epi8(codes), avx2._mm256_sign_epi8(input, codes));
        }
        let pairs = avx2._mm256_maddubs_epi16(codes, input);
        let sums = match FULL {
            true => avx2._mm256_add_epi32(cast(sums), self.add_pairs(pairs)),
            false => avx2._mm256_add_epi16(cast(sums), pairs),
        };
        // SAFETY: the token shows that the processor has AVX2.
        cast(unsafe { in_order(sums) })
    }

    #[inline(always)]
    fn correction<const FULL: bool>(self, inputs: Words<Self>, middle: i32) -> Words<Self> {
        let (avx, avx2, inputs) = (self.0.avx, self.0.avx2, cast(inputs));
        cast(match FULL {
            true => avx2._mm256_mullo_epi32(inputs, avx._mm256_set1_epi32(-middle)),
            false => avx2._mm256_mullo_epi16(inputs, avx._mm256_set1_epi16(-middle as i16)),
        })
    }

    #[inline(always)]
    fn end<const FULL: bool>(self, sums: Words<Self>) -> Words<Self> {
        if FULL { sums } else { cast(self.add_pairs(cast(sums))) }
    }
}
