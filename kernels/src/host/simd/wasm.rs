//! The operations of `lanes` in WebAssembly's SIMD128, which the compiler does not find by itself.

use std::arch::wasm32::*;

#[inline(always)]
pub(super) fn permute(values: v128, indices: v128) -> v128 {
    let first_bytes = i32x4_mul(v128_and(indices, u32x4_splat(3)), u32x4_splat(0x0404_0404));
    i8x16_swizzle(values, v128_or(first_bytes, u32x4_splat(0x0302_0100)))
}

/// No float on the way is subnormal, which would be slow.
#[inline(always)]
pub(super) fn widen_f16s(bits: u64) -> v128 {
    const EACH: u64 = 0x1_0001_0001_0001;
    const EXPONENT: u32 = 0x1f << 23;
    const REBIAS: u32 = (127 - 15) << 23;
    const LEAST_NORMAL: u32 = REBIAS + (1 << 23);

    let signed = i32x4_extend_low_i16x8(u64x2_splat(bits));
    // Adding 1 to an exponent of all zeros or all ones leaves its four high bits clear.
    let high_bits = ((bits & (0x7c00 * EACH)) + 0x400 * EACH) & (0x7800 * EACH);
    if (high_bits + 0x7800 * EACH) & (0x8000 * EACH) == 0x8000 * EACH {
        let moved = v128_and(u32x4_shl(signed, 13), u32x4_splat(0x8fff_ffff));
        return u32x4_add(moved, u32x4_splat(REBIAS));
    }
    let magnitude = u32x4_shl(v128_and(signed, u32x4_splat(0x7fff)), 13);
    let exponent = v128_and(magnitude, u32x4_splat(EXPONENT));
    let is_special = u32x4_eq(exponent, u32x4_splat(EXPONENT));
    let normal = u32x4_add(
        magnitude,
        v128_bitselect(u32x4_splat(2 * REBIAS), u32x4_splat(REBIAS), is_special),
    );
    let least = u32x4_splat(LEAST_NORMAL);
    let subnormal = f32x4_sub(u32x4_add(magnitude, least), least);
    let value = v128_bitselect(subnormal, normal, u32x4_eq(exponent, u32x4_splat(0)));
    v128_or(value, v128_and(signed, u32x4_splat(1 << 31)))
}
