//! Floats of up to 16 bits, in software, so that devices without such a type can hold them.
//!
//! A code is a sign, an exponent and a mantissa, from its high bit down, with subnormals.

use cubecl::prelude::*;

use crate::format::{
    bits::mask,
    exact::{self, INFINITY, LEADING_ONE, SIGN},
    rounding::Rounding,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Minifloat {
    pub exponent: u32,
    pub mantissa: u32,
    /// The largest finite code.
    top: u32,
    /// Whether the codes past that, an infinity or NaN, are written and read.
    pub overflows: bool,
}

/// Each row has a type, its name in a scheme, and the arguments of [`Minifloat::new`].
macro_rules! float_types {
    ($($(#[$doc:meta])* $kind:ident = $name:literal, $shape:tt;)*) => {
        /// A small float, named by the bits of its exponent and its mantissa.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum FloatType {
            $($(#[$doc])* $kind,)*
        }

        impl FloatType {
            pub(crate) const NAMED: &[(&str, Self)] = &[$(($name, Self::$kind)),*];

            pub(crate) fn minifloat(self) -> Minifloat {
                match self {
                    $(Self::$kind => Minifloat::$kind,)*
                }
            }
        }

        impl Minifloat {
            $(pub const $kind: Self = Self::new $shape;)*
        }
    };
}

float_types! {
    /// 8 bits, up to 448, with NaN and no infinity.
    E4M3 = "e4m3", (4, 3, 0x7e);
    /// 8 bits, up to 57,344, with NaN and infinities.
    E5M2 = "e5m2", (5, 2, 0x7b);
    /// 6 bits, up to 7.5.
    E2M3 = "e2m3", (2, 3, 0x1f);
    /// 6 bits, up to 28.
    E3M2 = "e3m2", (3, 2, 0x1f);
    /// 4 bits, up to 6.
    E2M1 = "e2m1", (2, 1, 0x7);
}

impl Minifloat {
    pub const F16: Self = Self::new(5, 10, 0x7bff);
    pub const BF16: Self = Self::new(8, 7, 0x7f7f);

    const fn new(exponent: u32, mantissa: u32, top: u32) -> Self {
        Self { exponent, mantissa, top, overflows: false }
    }

    pub const fn overflowing(self, overflows: bool) -> Self {
        Self { overflows, ..self }
    }

    #[inline(always)]
    pub fn bits(self) -> usize {
        (1 + self.exponent + self.mantissa) as usize
    }

    #[inline(always)]
    pub fn sign_bit(self) -> u32 {
        1 << (self.bits() - 1)
    }

    #[inline(always)]
    pub fn bias(self) -> u32 {
        (1 << (self.exponent - 1)) - 1
    }

    #[inline(always)]
    pub fn max(self) -> f32 {
        decode(self.top, 0, self)
    }

    /// What separates the exponents of this type and of `f32`, in place.
    #[inline(always)]
    pub fn rebias(self) -> u32 {
        (127 - self.bias()) << 23
    }

    #[inline(always)]
    pub fn min_normal(self) -> f32 {
        f32::from_bits(self.rebias() + LEADING_ONE)
    }

    /// The bits of an `f32`'s mantissa that this type lacks.
    #[inline(always)]
    pub fn dropped(self) -> u32 {
        23 - self.mantissa
    }

    /// The float whose mantissa counts this type's subnormal steps.
    #[inline(always)]
    fn counter(self) -> f32 {
        f32::from_bits(self.min_normal().to_bits() + (self.dropped() << 23))
    }

    /// An infinity has an empty mantissa, so E4M3 has none.
    #[inline(always)]
    fn first_nan(self) -> u32 {
        self.top + 1 + u32::from((self.top + 1) & mask(self.mantissa as usize) == 0)
    }

    /// The valid codes of the sign that `code` has.
    pub(crate) fn signed_code_range(self, code: i32) -> (u32, u32) {
        let first = if code < self.sign_bit() as i32 { 0 } else { self.sign_bit() };
        (first, first + if self.overflows { self.sign_bit() - 1 } else { self.top })
    }
}

/// The code of a finite value's magnitude, as if the exponent had no end.
#[cube]
#[inline(always)]
fn unclamped(
    value: f32,
    noise: f32,
    #[comptime] float: Minifloat,
    #[comptime] rounding: Rounding,
) -> u32 {
    let (dropped, counter) = (comptime![float.dropped()], comptime![float.counter()]);
    let min_normal = comptime![float.min_normal().to_bits()];
    let mut bits = exact::magnitude(value);
    if comptime![rounding == Rounding::TiesToZero] {
        bits = bits.max(1u32) - 1;
    }
    let normal = bits.max(min_normal) - comptime![float.rebias()];
    let small = f32::from_bits(bits.min(min_normal));
    if comptime![rounding == Rounding::Stochastic] {
        let added = ((noise + 1.0f32).to_bits() & exact::MANTISSA) >> comptime![float.mantissa];
        let steps = small * comptime![8_388_608.0f32 / counter];
        let subnormal = exact::add(steps, noise).floor() as u32;
        select(bits < min_normal, subnormal, (normal + added) >> dropped)
    } else {
        // A tie that was moved toward zero is no tie, but the float above it has become one.
        let is_moved = comptime![rounding == Rounding::TiesToZero];
        let odd = if is_moved { 1u32.runtime() } else { (normal >> dropped) & 1 };
        let added = comptime![(1u32 << (dropped - 1)) - 1] + odd;
        let subnormal = if is_moved {
            let halves = (small * comptime![16_777_216.0f32 / counter]).floor() as u32;
            (halves + 1) >> 1
        } else {
            (small + counter).to_bits() - comptime![counter.to_bits()]
        };
        select(bits < min_normal, subnormal, (normal + added) >> dropped)
    }
}

/// Encodes a finite value that is not subnormal.
#[cube]
#[inline(always)]
pub(crate) fn encode(
    value: f32,
    noise: f32,
    #[comptime] float: Minifloat,
    #[comptime] rounding: Rounding,
) -> u32 {
    let last = comptime![float.top + u32::from(float.overflows)];
    let size = unclamped(value, noise, float, rounding).min(last);
    let sign = (value.to_bits() & SIGN) >> comptime![32 - float.bits() as u32];
    if comptime![rounding == Rounding::TiesToZero] {
        // ggml takes the first of equally near codes, so it has no negative zero.
        select(size == 0, 0u32, size | sign)
    } else {
        size | sign
    }
}

#[cube]
#[inline(always)]
pub(crate) fn nearest(value: f32, #[comptime] float: Minifloat) -> u32 {
    encode(exact::number(value), 0.0f32, float, Rounding::Even)
}

#[cube]
#[inline(always)]
pub(crate) fn saturates(
    value: f32,
    noise: f32,
    #[comptime] float: Minifloat,
    #[comptime] rounding: Rounding,
) -> bool {
    unclamped(value, noise, float, rounding) > comptime![float.top]
}

/// Decodes the code at `shift` in `word`. No subnormal `f32` occurs on the way.
#[cube]
#[inline(always)]
pub(crate) fn decode(word: u32, #[comptime] shift: u32, #[comptime] float: Minifloat) -> f32 {
    let leading = word << comptime![32 - shift - float.bits() as u32];
    if comptime![float.exponent == 8] {
        f32::from_bits(leading & 0xffff_0000u32)
    } else {
        let magnitude_mask = comptime![(float.sign_bit() - 1) << float.dropped()];
        let moved = (leading >> comptime![8 - float.exponent]) & magnitude_mask;
        let normal = f32::from_bits(moved + comptime![float.rebias()]);
        // A subnormal has the exponent above and no leading one. A normal value is the smaller.
        let subnormal = normal * 2.0f32 - comptime![float.min_normal()];
        let mut size = select(subnormal < normal, subnormal, normal).to_bits();
        if comptime![float.overflows] {
            let is_nan = moved >= comptime![float.first_nan() << float.dropped()];
            let beyond = INFINITY | select(is_nan, LEADING_ONE / 2, 0u32);
            size = select(moved > comptime![float.top << float.dropped()], beyond, size);
        }
        f32::from_bits(size | (leading & SIGN))
    }
}

#[cfg(test)]
mod tests {
    use half::{bf16, f16};

    use super::{Minifloat, decode, nearest};

    #[test]
    fn fields_match_the_half_crate() {
        for bits in (0x0080_0000..0x477f_e000u32).step_by(0x800) {
            for value in [f32::from_bits(bits), -f32::from_bits(bits + 1)] {
                let (short, brain) = (f16::from_f32(value), bf16::from_f32(value));
                assert_eq!(nearest(value, Minifloat::F16), u32::from(short.to_bits()));
                assert_eq!(nearest(value, Minifloat::BF16), u32::from(brain.to_bits()));
                assert_eq!(decode(short.to_bits().into(), 0, Minifloat::F16), short.to_f32());
                assert_eq!(decode(brain.to_bits().into(), 0, Minifloat::BF16), brain.to_f32());
            }
        }
    }
}
