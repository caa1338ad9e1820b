//! Each instruction set's dot product of bytes.

use bytemuck::cast;
use pulp::{Arch, Simd};

pub(super) type Words<I> = <<I as Isa>::Simd as Simd>::u32s;
pub(super) type Floats<I> = <<I as Isa>::Simd as Simd>::f32s;

/// A sum starts at a `correction`, takes up to eight `add`s, and is read by `end`. `FULL` says that the
/// codes take all 8 bits of their bytes. They are then signed if [`Isa::SIGNS_FULL_CODES`].
pub(super) trait Isa: Copy + Send + Sync {
    type Simd: Simd;
    const LANES: usize = Self::Simd::F32_LANES;
    const SIGNS_FULL_CODES: bool;
    /// Codes that are not full are summed in the 16-bit halves of each lane. A sum may wrap on its way,
    /// but must fit at its end.
    const HAS_SHORT_SUMS: bool = false;

    fn simd(self) -> Self::Simd;

    /// Compiles an `#[inline(always)]` closure for this instruction set.
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;

    /// Each byte takes the one that its index names, within its group of 16 bytes.
    fn shuffle_bytes(self, bytes: Words<Self>, indices: Words<Self>) -> Words<Self>;

    /// Adds to each lane the products of its four codes and its four inputs, of -127 to 127.
    fn add<const FULL: bool>(
        self,
        sums: Words<Self>,
        codes: Words<Self>,
        input: Words<Self>,
    ) -> Words<Self>;

    /// What takes the codes' `middle` back out of a sum. `inputs` is that sum for codes of one.
    #[inline(always)]
    fn correction<const FULL: bool>(self, inputs: Words<Self>, middle: i32) -> Words<Self> {
        self.simd().mul_u32s(inputs, self.simd().splat_u32s(-middle as u32))
    }

    /// The sums as `i32`s.
    #[inline(always)]
    fn end<const FULL: bool>(self, sums: Words<Self>) -> Words<Self> {
        sums
    }
}

pub(super) trait WithIsa {
    fn with_isa<I: Isa>(self, isa: I);
}

/// An instruction set that this processor has.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Dot {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(x86::Avx512Vnni),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(x86::AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(arm::NeonDot),
}

impl Dot {
    /// Those whose vectors are no wider than those of `arch`, fastest first.
    pub fn available(arch: Arch) -> impl DoubleEndedIterator<Item = Self> {
        let found: [Option<Self>; 3] = match arch {
            #[cfg(target_arch = "x86_64")]
            Arch::V4(simd) => x86::detect(Some(simd), *simd),
            #[cfg(target_arch = "x86_64")]
            Arch::V3(simd) => x86::detect(None, simd),
            #[cfg(target_arch = "aarch64")]
            Arch::Neon(simd) => [arm::detect(simd), None, None],
            _ => [None; 3],
        };
        found.into_iter().flatten()
    }

    pub(super) fn dispatch(self, work: impl WithIsa) {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(isa) => work.with_isa(isa),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(isa) => work.with_isa(isa),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(isa) => work.with_isa(isa),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(isa) => work.with_isa(isa),
        }
    }
}

/// The members of [`Isa`] that follow from a token's field and its processor features.
macro_rules! token_with {
    ($simd:ty, $features:literal) => {
        type Simd = $simd;

        #[inline(always)]
        fn simd(self) -> $simd {
            self.0
        }

        fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
            #[target_feature(enable = $features)]
            fn with_features<R>(work: impl FnOnce() -> R) -> R {
                work()
            }
            // SAFETY: a token is made only where the processor has its features.
            unsafe { with_features(work) }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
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
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

    use pulp::aarch64::Neon;

    use super::{Dot, Isa, Words, cast};

    #[derive(Debug, Clone, Copy)]
    pub(crate) struct NeonDot(Neon);

    pub(super) fn detect(simd: Neon) -> Option<Dot> {
        is_aarch64_feature_detected!("dotprod").then_some(Dot::Neon(NeonDot(simd)))
    }

    /// Its intrinsic is not stable yet.
    #[inline]
    #[target_feature(enable = "dotprod")]
    fn sdot(mut sums: int32x4_t, left: int8x16_t, right: int8x16_t) -> int32x4_t {
        // SAFETY: it touches only these registers.
        unsafe {
            asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) left, in(vreg) right, options(pure, nomem, nostack));
        }
        sums
    }

    impl Isa for NeonDot {
        const SIGNS_FULL_CODES: bool = true;
        token_with!(Neon, "neon,dotprod");

        #[inline(always)]
        fn shuffle_bytes(self, bytes: Words<Self>, indices: Words<Self>) -> Words<Self> {
            // SAFETY: the token shows that the processor has it.
            unsafe { cast(vqtbl1q_u8(cast(bytes), cast(indices))) }
        }

        #[inline(always)]
        fn add<const FULL: bool>(
            self,
            sums: Words<Self>,
            codes: Words<Self>,
            input: Words<Self>,
        ) -> Words<Self> {
            // SAFETY: as above.
            unsafe { cast(sdot(cast(sums), cast(codes), cast(input))) }
        }
    }
}
