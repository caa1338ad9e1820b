//! The operations of `lanes` in WebAssembly's SIMD128, which the compiler does not find by itself.

use std::arch::wasm32::*;

use bytemuck::cast;

#[inline(always)]
pub(super) fn permute(values: v128, indices: v128) -> v128 {
    let first_bytes = i32x4_mul(v128_and(indices, u32x4_splat(3)), u32x4_splat(0x0404_0404));
    i8x16_swizzle(values, v128_or(first_bytes, u32x4_splat(0x0302_0100)))
}

/// The difference between the exponents' biases in `f32` and in `f16`.
const REBIAS: u32 = (127 - 15) << 23;

/// No float on the way is subnormal, which would be slow.
#[inline(always)]
pub(super) fn widen_low_f16s(halves: v128) -> v128 {
    const EXPONENT: u32 = 0x1f << 23;

    let signed = i32x4_extend_low_i16x8(halves);
    let magnitude = u32x4_shl(v128_and(signed, u32x4_splat(0x7fff)), 13);
    let exponent = v128_and(magnitude, u32x4_splat(EXPONENT));
    let is_special = u32x4_eq(exponent, u32x4_splat(EXPONENT));
    let rebias = v128_bitselect(u32x4_splat(2 * REBIAS), u32x4_splat(REBIAS), is_special);
    let least_normal = u32x4_splat(REBIAS + (1 << 23));
    let subnormal = f32x4_sub(u32x4_add(magnitude, least_normal), least_normal);
    let is_subnormal = u32x4_eq(exponent, u32x4_splat(0));
    let value = v128_bitselect(subnormal, u32x4_add(magnitude, rebias), is_subnormal);
    v128_or(value, v128_and(signed, u32x4_splat(1 << 31)))
}

/// Returns how many it has converted. Eight that are all normal, as scales are, take a short way.
#[target_feature(enable = "simd128")]
pub(super) fn widen_by_eights(bits: &[u16], output: &mut [f32]) -> usize {
    let pairs = bits.as_chunks::<8>().0.iter().zip(output.as_chunks_mut::<8>().0);
    let done = 8 * pairs.len();
    for (&halves, output) in pairs {
        let halves: v128 = cast(halves);
        // Adding 1 to an exponent of all zeros or all ones leaves its four high bits clear.
        let high_bits = v128_and(u16x8_add(halves, u16x8_splat(0x400)), u16x8_splat(0x7800));
        let normal = |signed| {
            let moved = v128_and(u32x4_shl(signed, 13), u32x4_splat(0x8fff_ffff));
            u32x4_add(moved, u32x4_splat(REBIAS))
        };
        *output = cast(match u16x8_all_true(high_bits) {
            true => {
                [normal(i32x4_extend_low_i16x8(halves)), normal(i32x4_extend_high_i16x8(halves))]
            }
            false => {
                [widen_low_f16s(halves), widen_low_f16s(u64x2_shuffle::<1, 1>(halves, halves))]
            }
        });
    }
    done
}
