//! NEON with its dot product.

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
