//! WebAssembly's SIMD128, which multiplies pairs of 16-bit integers but no bytes.

use std::arch::wasm32::*;

use super::{Isa, Words, cast};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Simd128(pub pulp::wasm::Simd128);

impl Isa for Simd128 {
    const SIGNS_FULL_CODES: bool = false;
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
        let (codes, input) = (cast(codes), cast(input));
        let lifted = i16x8_shl(input, 8);
        let (even_inputs, odd_inputs) = (i16x8_shr(lifted, 8), i16x8_shr(input, 8));
        // Codes under 128 need no mask: the odd product takes back what its code adds to the even one.
        let (even_codes, odd_inputs) = match FULL {
            true => (v128_and(codes, u16x8_splat(0xff)), odd_inputs),
            false => (codes, i16x8_sub(odd_inputs, lifted)),
        };
        let even = i32x4_dot_i16x8(even_codes, even_inputs);
        let odd = i32x4_dot_i16x8(u16x8_shr(codes, 8), odd_inputs);
        cast(i32x4_add(cast(sums), i32x4_add(even, odd)))
    }
}
