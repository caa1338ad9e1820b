//! The norm before a matmul, and the bias, activation, gate and residual after it.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use pulp::{Arch, Simd, WithSimd};

use crate::{
    Activation, Fused,
    host::{
        runtime::pool,
        simd::lanes::{Vectorize, dot, exp},
    },
};

/// Enough values to hide the cost of handing out a task.
const TASK_VALUES: usize = 1 << 14;

/// The RMS norm of each row.
pub(crate) fn normalized(arch: Arch, input: &[f32], gain: &[f32], epsilon: f32) -> Vec<f32> {
    let mut output = vec![0.0; input.len()];
    pool::for_rows(&mut output, gain.len(), TASK_VALUES, |row, output| {
        arch.dispatch(Normalize {
            input: &input[row * gain.len()..][..gain.len()],
            gain,
            epsilon,
            output,
        });
    });
    output
}

struct Normalize<'a> {
    input: &'a [f32],
    gain: &'a [f32],
    epsilon: f32,
    output: &'a mut [f32],
}

impl WithSimd for Normalize<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { input, gain, epsilon, output } = self;
        let factor = (dot(simd, input, input) / input.len() as f32 + epsilon).sqrt().recip();
        for ((output, value), gain) in output.iter_mut().zip(input).zip(gain) {
            *output = value * factor * gain;
        }
    }
}

/// From the sums, in rows of `width`, to the outputs.
pub(crate) fn epilogue(
    arch: Arch,
    mut sums: Vec<f32>,
    width: usize,
    fused: &Fused<&[f32]>,
) -> Vec<f32> {
    let outputs = width / fused.sums_per_output();
    pool::for_rows(&mut sums, width, TASK_VALUES, |row, sums| {
        arch.vectorize(
            #[inline(always)]
            || {
                add(sums, fused.bias.unwrap_or_default());
                let (values, gated) = sums.split_at_mut(outputs);
                activate(values, fused.activation);
                values.iter_mut().zip(gated).for_each(|(value, up)| *value *= *up);
                add(values, fused.residual.map_or(&[], |residual| &residual[row * outputs..]));
            },
        );
    });
    if fused.is_gated {
        let rows = sums.len() / width;
        (1..rows)
            .for_each(|row| sums.copy_within(row * width..row * width + outputs, row * outputs));
        sums.truncate(rows * outputs);
    }
    sums
}

#[inline(always)]
fn add(values: &mut [f32], terms: &[f32]) {
    for (value, term) in values.iter_mut().zip(terms) {
        *value += term;
    }
}

#[inline(always)]
fn activate(values: &mut [f32], activation: Option<Activation>) {
    macro_rules! each {
        ($x:ident => $value:expr) => {
            for place in values {
                let $x = *place;
                *place = $value;
            }
        };
    }
    match activation {
        None => {}
        // NaN stays.
        Some(Activation::Relu) => each!(x => if x < 0.0 { 0.0 } else { x }),
        Some(Activation::Silu) => each!(x => x * sigmoid(x)),
        Some(Activation::Gelu) => each!(x => x * normal_mass_below(x)),
        Some(Activation::GeluTanh) => {
            each!(x => x * sigmoid(2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044_715 * x * x * x)));
        }
    }
}

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    let small = exp(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

/// By formula 7.1.26 of Abramowitz and Stegun, whose `erf` is within 1.5e-7.
#[inline(always)]
fn normal_mass_below(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
    let series = t
        * (0.254_829_6
            + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))));
    let tail = 0.5 * series * exp(-0.5 * x * x);
    if x < 0.0 { tail } else { 1.0 - tail }
}
