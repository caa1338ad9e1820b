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
    /// The vectors that [`Isa::prepare`] makes of one.
    const PREPARED: usize = 1;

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

    /// The part of [`Isa::add`] that needs no codes, for an input that meets many.
    #[inline(always)]
    fn prepare<const FULL: bool>(self, input: Words<Self>, prepared: &mut [Words<Self>]) {
        prepared[0] = input;
    }

    /// The rest of it.
    #[inline(always)]
    fn add_prepared<const FULL: bool>(
        self,
        sums: Words<Self>,
        codes: Words<Self>,
        prepared: &[Words<Self>],
    ) -> Words<Self> {
        self.add::<FULL>(sums, codes, prepared[0])
    }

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
    #[cfg(target_arch = "wasm32")]
    Simd128(wasm::Simd128),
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
            #[cfg(target_arch = "wasm32")]
            Arch::Simd128(simd) => [Some(Self::Simd128(wasm::Simd128(simd))), None, None],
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
            #[cfg(target_arch = "wasm32")]
            Self::Simd128(isa) => work.with_isa(isa),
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

        #[allow(unused_unsafe, reason = "on WebAssembly it is safe")]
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

#[cfg(target_arch = "aarch64")]
mod arm;
#[cfg(target_arch = "wasm32")]
mod wasm;
#[cfg(target_arch = "x86_64")]
mod x86;
