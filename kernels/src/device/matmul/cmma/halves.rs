//! Splitting floats into f16 *parts*. A row is first multiplied by its *prescale*, a power of two
//! that brings its largest value near the largest f16. Two parts then hold 21 bits of a value.

use cubecl::prelude::*;
use half::f16;

use crate::device::io::{
    floats::power_over,
    registers::{UVec4, Vec4},
};

pub(super) type Halves = Vector<f16, Const<4>>;

#[cube]
pub(super) fn prescale_for(largest: f32) -> f32 {
    power_over(14i32, largest)
}

/// The nearest f16s if `parts` is 1, else the high or the low part of the values.
#[cube]
pub(super) fn part_of(values: Vec4, #[comptime] part: usize, #[comptime] parts: usize) -> Halves {
    // Masking, because a compiler may drop a conversion to f16 and back.
    let high = Vec4::reinterpret(UVec4::reinterpret(values) & UVec4::new(0xffff_e000u32));
    Halves::cast_from(if comptime![parts == 1] {
        values
    } else if comptime![part == 0] {
        high
    } else {
        values - high
    })
}
