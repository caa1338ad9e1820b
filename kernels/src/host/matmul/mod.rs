//! `input · weightᵀ`, by the strategy that suits the batch and the format.

mod panels;
mod registers;

use pulp::Arch;

use crate::Packed;

pub(super) fn multiply(arch: Arch, input: &[f32], weight: &Packed<&[u32]>, output: &mut [f32]) {
    if input.is_empty() || output.is_empty() {
        output.fill(0.0);
    } else if panels::pays(arch, &weight.layout, input.len() / weight.layout.cols()) {
        panels::matmul(arch, input, weight, output);
    } else {
        registers::matmul(arch, input, weight, output);
    }
}
