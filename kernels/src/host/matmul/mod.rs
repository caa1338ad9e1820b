//! `input · weightᵀ`, by the strategy that suits the batch and the format.

pub(super) mod fused;
mod int8;
pub(super) mod panels;
mod pieces;
mod registers;

use pulp::Arch;

pub(super) use self::int8::Dot;
use crate::Packed;

/// With `dot`, it may round the input to int8.
pub(super) fn multiply(
    arch: Arch,
    dot: Option<Dot>,
    input: &[f32],
    weight: &Packed<&[u32]>,
    output: &mut [f32],
) {
    if input.is_empty() || output.is_empty() {
        return output.fill(0.0);
    }
    if dot.is_some_and(|dot| int8::matmul(arch, dot, input, weight, output)) {
        return;
    }
    if panels::pays(arch, &weight.layout, input.len() / weight.layout.cols()) {
        panels::matmul(arch, input, weight, output);
    } else {
        registers::matmul(arch, input, weight, output);
    }
}
