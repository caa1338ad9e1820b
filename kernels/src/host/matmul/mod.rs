//! `input · weightᵀ`, by the strategy that suits the batch and the format.

pub(super) mod fused;
mod int8;
pub(super) mod panels;
mod pieces;
mod registers;

use pulp::Arch;

pub(super) use self::int8::Dot;
use super::runtime::pool::Disjoint;
use crate::Packed;

/// With `dot`, it may round the input to int8. It writes nothing if the input is empty.
pub(super) fn multiply(
    arch: Arch,
    dot: Option<Dot>,
    input: &[f32],
    weight: &Packed<&[u32]>,
    output: &Disjoint<'_, f32>,
) {
    if input.is_empty() || weight.layout.rows() == 0 {
        return;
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
