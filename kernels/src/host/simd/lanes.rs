//! The operations on vectors that `pulp` has no portable form of.

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};
use half::f16;
use pulp::{Arch, Simd, WithSimd};

use crate::format::exact;

/// The most lanes that any instruction set has.
pub(crate) const MAX_LANES: usize = 16;

pub(crate) trait Vectorize {
    /// Compiles an `#[inline(always)]` closure for this instruction set. `dispatch` would call one
    /// that is not `FnOnce` alone through a shim, in which a large body stays on the baseline's.
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R;
}

impl Vectorize for Arch {
    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        struct Once<F>(F);

        impl<R, F: FnOnce() -> R> WithSimd for Once<F> {
            type Output = R;

            #[inline(always)]
            fn with_simd<S: Simd>(self, _: S) -> R {
                self.0()
            }
        }

        self.dispatch(Once(work))
    }
}

#[inline(always)]
pub(crate) fn from_fn<V: Pod, T: Pod>(lane: impl Fn(usize) -> T) -> V {
    let mut vector = [V::zeroed()];
    for (index, value) in cast_slice_mut(&mut vector).iter_mut().enumerate() {
        *value = lane(index);
    }
    vector[0]
}

#[inline(always)]
pub(crate) fn lane<V: Pod, T: Pod>(vector: &V, index: usize) -> T {
    cast_slice(std::slice::from_ref(vector))[index]
}

/// The vector at the start of `values`, which need not be aligned.
#[inline(always)]
pub(crate) fn load<V: Pod, T: Pod>(values: &[T]) -> V {
    assert!(size_of::<V>() <= size_of_val(values));
    // SAFETY: it is in bounds, and both types are plain bytes. A cast of the slice would leave a test
    // for null in WebAssembly's inner loops.
    unsafe { values.as_ptr().cast::<V>().read_unaligned() }
}

/// Writes a vector at the start of `values`, which need not be aligned.
#[inline(always)]
pub(crate) fn store<V: Pod, T: Pod>(vector: V, values: &mut [T]) {
    values[..size_of::<V>() / size_of::<T>()].copy_from_slice(cast_slice(&[vector]));
}

/// Each lane takes the one that the low bits of its index name.
#[inline(always)]
pub(crate) fn permute<S: Simd>(_: S, values: S::u32s, indices: S::u32s) -> S::u32s {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_mm256_permutevar8x32_epi32, _mm512_permutexvar_epi32};
        // SAFETY: `Arch` gives vectors of 8 lanes only with AVX2, and of 16 only with AVX-512.
        unsafe {
            match S::U32_LANES {
                8 => return cast(_mm256_permutevar8x32_epi32(cast(values), cast(indices))),
                16 => return cast(_mm512_permutexvar_epi32(cast(indices), cast(values))),
                _ => {}
            }
        }
    }
    #[cfg(target_arch = "wasm32")]
    if S::U32_LANES == 4 {
        return cast(super::wasm::permute(cast(values), cast(indices)));
    }
    from_fn(|index| {
        lane::<_, u32>(&values, lane::<_, u32>(&indices, index) as usize % S::U32_LANES)
    })
}

/// Each lane takes the level that its low `BITS` name. Fewer than 16 levels repeat to fill `levels`.
#[inline(always)]
pub(crate) fn look_up<S: Simd, const BITS: usize>(
    simd: S,
    levels: &[f32; MAX_LANES],
    codes: S::u32s,
) -> S::f32s {
    if 1 << BITS <= S::U32_LANES {
        return cast(permute(simd, load(levels), codes));
    }
    #[cfg(target_arch = "x86_64")]
    if S::U32_LANES == 8 {
        use std::arch::x86_64::{_mm256_blendv_ps, _mm256_slli_epi32};
        let (low, high) =
            (permute(simd, load(levels), codes), permute(simd, load(&levels[8..]), codes));
        // SAFETY: as in `permute`.
        return unsafe {
            cast(_mm256_blendv_ps(
                cast(low),
                cast(high),
                cast(_mm256_slli_epi32::<28>(cast(codes))),
            ))
        };
    }
    from_fn(|index| levels[lane::<_, u32>(&codes, index) as usize % MAX_LANES])
}

/// The even lanes, and the odd. Each `group` of lanes takes those of the same group of the first
/// vector, and then of the second.
#[inline(always)]
pub(crate) fn alternate<S: Simd>(
    simd: S,
    [first, second]: [S::f32s; 2],
    group: usize,
) -> [S::f32s; 2] {
    let mut both = [first; 2];
    for (parity, taken) in both.iter_mut().enumerate() {
        let among_both = |lane: usize| lane % group * 2 + parity;
        let indices = from_fn(|lane| (lane / group * group + among_both(lane) % group) as u32);
        let sources = from_fn(|lane| (among_both(lane) / group) as u32);
        *taken = cast(simd.select_u32s(
            simd.equal_u32s(sources, simd.splat_u32s(0)),
            permute(simd, cast(first), indices),
            permute(simd, cast(second), indices),
        ));
    }
    both
}

/// Each lane's range with its value in it. NaN is skipped.
#[inline(always)]
pub(crate) fn widen_lanes<S: Simd>(
    simd: S,
    (low, high): (S::f32s, S::f32s),
    values: S::f32s,
) -> (S::f32s, S::f32s) {
    (
        simd.select_f32s(simd.less_than_f32s(values, low), values, low),
        simd.select_f32s(simd.greater_than_f32s(values, high), values, high),
    )
}

/// Each lane's two products of `i16` halves, added as an `i32`.
#[inline(always)]
pub(crate) fn pair_products<S: Simd>(_: S, left: S::u32s, right: S::u32s) -> S::u32s {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_mm256_madd_epi16, _mm512_madd_epi16};
        // SAFETY: as in `permute`; `Arch` asks for AVX-512's 16-bit operations too.
        unsafe {
            match S::U32_LANES {
                8 => return cast(_mm256_madd_epi16(cast(left), cast(right))),
                16 => return cast(_mm512_madd_epi16(cast(left), cast(right))),
                _ => {}
            }
        }
    }
    #[cfg(target_arch = "wasm32")]
    if S::U32_LANES == 4 {
        return cast(std::arch::wasm32::i32x4_dot_i16x8(cast(left), cast(right)));
    }
    let product =
        |half| i32::from(lane::<_, i16>(&left, half)) * i32::from(lane::<_, i16>(&right, half));
    from_fn(|index| product(2 * index).wrapping_add(product(2 * index + 1)))
}

#[inline(always)]
pub(crate) fn dot<S: Simd>(simd: S, input: &[f32], weights: &[f32]) -> f32 {
    let ((input, input_rest), (weights, weight_rest)) =
        (S::as_simd_f32s(input), S::as_simd_f32s(weights));
    let mut sums = [simd.splat_f32s(0.0); 4];
    for (&x, &w) in input.iter().zip(weights) {
        // Rotating through four sums hides the latency of the addition.
        sums = [sums[1], sums[2], sums[3], simd.mul_add_e_f32s(x, w, sums[0])];
    }
    let sum = simd.add_f32s(simd.add_f32s(sums[0], sums[1]), simd.add_f32s(sums[2], sums[3]));
    simd.reduce_sum_f32s(sum) + input_rest.iter().zip(weight_rest).map(|(x, w)| x * w).sum::<f32>()
}

/// The vector of `f16`s at the start of `bits`.
#[inline(always)]
pub(crate) fn load_f16s<S: Simd>(_: S, bits: &[u16]) -> S::f32s {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::{
            asm,
            x86_64::{__m128i, __m256, _mm512_cvtph_ps},
        };

        /// The intrinsic needs a feature that `pulp` does not enable, and so would not be inlined.
        #[inline]
        #[target_feature(enable = "avx2")]
        fn convert(bits: __m128i) -> __m256 {
            let floats;
            // SAFETY: every processor with AVX2 has this instruction, which touches only registers.
            unsafe {
                asm!("vcvtph2ps {}, {}", lateout(ymm_reg) floats, in(xmm_reg) bits, options(pure, nomem, nostack))
            };
            floats
        }
        // SAFETY: as in `permute`.
        unsafe {
            match S::F32_LANES {
                8 => return cast(convert(load(bits))),
                16 => return cast(_mm512_cvtph_ps(load(bits))),
                _ => {}
            }
        }
    }
    #[cfg(target_arch = "wasm32")]
    if S::U32_LANES == 4 {
        return cast(super::wasm::widen_low_f16s(std::arch::wasm32::u64x2_splat(load(bits))));
    }
    from_fn(|lane| f16::from_bits(bits[lane]).to_f32())
}

/// Converts as many `f16`s as `output` takes.
pub(crate) fn widen_f16s(arch: Arch, bits: &[u16], output: &mut [f32]) {
    struct Widen<'a>(&'a [u16], &'a mut [f32]);

    impl WithSimd for Widen<'_> {
        type Output = ();

        #[inline(always)]
        fn with_simd<S: Simd>(self, simd: S) {
            let (vectors, rest) = S::as_mut_simd_f32s(self.1);
            for (vector, bits) in vectors.iter_mut().zip(self.0.chunks_exact(S::F32_LANES)) {
                *vector = load_f16s(simd, bits);
            }
            for (value, &bits) in rest.iter_mut().zip(&self.0[vectors.len() * S::F32_LANES..]) {
                *value = f16::from_bits(bits).to_f32();
            }
        }
    }

    #[cfg(target_arch = "wasm32")]
    let (bits, output) = {
        let done = super::wasm::widen_by_eights(bits, output);
        (&bits[done..], &mut output[done..])
    };
    arch.dispatch(Widen(bits, output));
}

/// Each lane's `i32` as a float.
#[inline(always)]
pub(crate) fn to_floats<S: Simd>(_: S, values: S::u32s) -> S::f32s {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_mm256_cvtepi32_ps, _mm512_cvtepi32_ps};
        // SAFETY: as in `permute`.
        unsafe {
            match S::U32_LANES {
                8 => return cast(_mm256_cvtepi32_ps(cast(values))),
                16 => return cast(_mm512_cvtepi32_ps(cast(values))),
                _ => {}
            }
        }
    }
    #[cfg(target_arch = "wasm32")]
    if S::U32_LANES == 4 {
        return cast(std::arch::wasm32::f32x4_convert_i32x4(cast(values)));
    }
    from_fn(|index| lane::<_, i32>(&values, index) as f32)
}

/// `e^x` for an `x` that is not positive, in arithmetic that vectorizes. It stops at 2^-80, which
/// keeps products with it clear of the slow subnormals.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    let power = x * std::f32::consts::LOG2_E;
    let power = if power < -80.0 { -80.0 } else { power };
    let shifted = power + exact::ROUNDER;
    let rest = (power - (shifted - exact::ROUNDER)) * std::f32::consts::LN_2;
    let taylor = [120.0, 24.0, 6.0, 2.0, 1.0, 1.0]
        .iter()
        .fold(1.0 / 720.0, |sum, factorial: &f32| sum * rest + factorial.recip());
    taylor * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}
