//! 16-bit floats as fields of a word, so that devices without such a type can hold them.

use cubecl::prelude::*;

use super::exact::{self, INFINITY, MAGNITUDE};

/// What separates the exponent biases of `f32` and `f16`, in place.
const REBIAS: u32 = 112 << 23;
/// The smallest normal `f16`, as `f32` bits.
const F16_MIN_NORMAL: u32 = 113 << 23;
const F16_SUBNORMALS_IN_ONE: f32 = 16_777_216.0;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Half {
    F16,
    Bf16,
}

impl Half {
    #[inline(always)]
    pub fn max_field(self) -> u32 {
        match self {
            Self::F16 => 0x7bff,
            Self::Bf16 => 0x7f7f,
        }
    }

    #[inline(always)]
    pub fn max(self) -> f32 {
        self.decode(self.max_field())
    }

    /// Rounds to nearest even and saturates. NaN gives zero.
    #[inline(always)]
    pub fn encode(self, value: f32) -> u32 {
        let value = exact::normal_or_zero(value);
        let bits = value.to_bits() & MAGNITUDE;
        let shift_to_even =
            |bits: u32, by: u32| (bits + (1 << (by - 1)) - 1 + ((bits >> by) & 1)) >> by;
        let field = match self {
            Self::Bf16 => shift_to_even(bits, 16),
            Self::F16 if bits >= F16_MIN_NORMAL => shift_to_even(bits - REBIAS, 13),
            // Adding a half leaves the count of 2^-24 steps in the mantissa.
            Self::F16 => (value.abs() + 0.5).to_bits() & 0xffff,
        };
        field.min(self.max_field()) | ((value.to_bits() >> 16) & 0x8000)
    }

    /// Decodes a finite field.
    #[inline(always)]
    pub fn decode(self, field: u32) -> f32 {
        let magnitude = field & 0x7fff;
        let bits = match self {
            Self::Bf16 => magnitude << 16,
            Self::F16 if magnitude >= 0x400 => (magnitude << 13) + REBIAS,
            Self::F16 => (magnitude as f32 / F16_SUBNORMALS_IN_ONE).to_bits(),
        };
        f32::from_bits(bits | ((field & 0x8000) << 16))
    }
}

#[cube]
fn shift_to_even(bits: u32, #[comptime] by: u32) -> u32 {
    (bits + comptime![(1u32 << (by - 1)) - 1] + ((bits >> by) & 1)) >> by
}

#[cube]
pub(crate) fn encode(value: f32, #[comptime] half: Half) -> u32 {
    let finite = exact::finite_magnitude(value);
    let bits = u32::reinterpret(finite);
    let field = if comptime![half == Half::Bf16] {
        shift_to_even(bits, 16u32)
    } else {
        let subnormal = exact::round_half_even(finite.min(1.0f32) * F16_SUBNORMALS_IN_ONE);
        select(bits >= F16_MIN_NORMAL, shift_to_even(bits - REBIAS, 13u32), subnormal)
    };
    let sign = select(bits == 0, 0u32, (u32::reinterpret(value) >> 16) & 0x8000);
    let signed = field.min(comptime![half.max_field()]) | sign;
    select(exact::magnitude(value) > INFINITY, 0u32, signed)
}

#[cube]
pub(crate) fn decode(field: u32, #[comptime] half: Half) -> f32 {
    if comptime![half == Half::Bf16] {
        f32::reinterpret(field << 16)
    } else {
        let magnitude = field & 0x7fff;
        let subnormal = f32::cast_from(magnitude) * comptime![F16_SUBNORMALS_IN_ONE.recip()];
        let bits =
            select(magnitude >= 0x400, (magnitude << 13) + REBIAS, u32::reinterpret(subnormal));
        f32::reinterpret(bits | ((field & 0x8000) << 16))
    }
}

#[cfg(test)]
mod tests {
    use ::half::{bf16, f16};

    use super::Half;

    #[test]
    fn fields_match_the_half_crate() {
        for bits in (0x0080_0000..0x477f_e000u32).step_by(0x800) {
            for value in [f32::from_bits(bits), -f32::from_bits(bits + 1)] {
                let (short, brain) = (f16::from_f32(value), bf16::from_f32(value));
                assert_eq!(Half::F16.encode(value), u32::from(short.to_bits()));
                assert_eq!(Half::Bf16.encode(value), u32::from(brain.to_bits()));
                assert_eq!(Half::F16.decode(short.to_bits().into()), short.to_f32());
                assert_eq!(Half::Bf16.decode(brain.to_bits().into()), brain.to_f32());
            }
        }
    }
}
