//! WebAssembly's SIMD128, which multiplies pairs of 16-bit integers but no bytes.

use std::arch::wasm32::*;

use super::{Isa, Words, cast};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Simd128(pub pulp::wasm::Simd128);

impl Isa for Simd128 {
    const SIGNS_FULL_CODES: bool = false;
    const PREPARED: usize = 2;
    token_with!(pulp::wasm::Simd128, "simd128");

    #[inline(always)]
    fn shuffle_bytes(self, bytes: Words<Self>, indices: Words<Self>) -> Words<Self> {
        cast(i8x16_swizzle(cast(bytes), cast(indices)))
    }

    #[inline(always)]
    fn add<const FULL: bool>(
        self,
        sums: Words<Self>,
        codes: Words<Self>,
        input: Words<Self>,
    ) -> Words<Self> {
        let mut prepared = [input; 2];
        self.prepare::<FULL>(input, &mut prepared);
        self.add_prepared::<FULL>(sums, codes, &prepared)
    }

    /// Widens the even bytes, and the odd. Codes under 128 get no mask, so there the odd product takes
    /// back what its code adds to the even one.
    #[inline(always)]
    fn prepare<const FULL: bool>(self, input: Words<Self>, prepared: &mut [Words<Self>]) {
        let (lifted, odd) = (i16x8_shl(cast(input), 8), i16x8_shr(cast(input), 8));
        prepared[0] = cast(i16x8_shr(lifted, 8));
        prepared[1] = cast(if FULL { odd } else { i16x8_sub(odd, lifted) });
    }

    #[inline(always)]
    fn add_prepared<const FULL: bool>(
        self,
        sums: Words<Self>,
        codes: Words<Self>,
        prepared: &[Words<Self>],
    ) -> Words<Self> {
        let codes = cast(codes);
        let even_codes = if FULL { v128_and(codes, u16x8_splat(0xff)) } else { codes };
        let even = i32x4_dot_i16x8(even_codes, cast(prepared[0]));
        let odd = i32x4_dot_i16x8(u16x8_shr(codes, 8), cast(prepared[1]));
        cast(i32x4_add(cast(sums), i32x4_add(even, odd)))
    }
}
