//! `input · weightᵀ`, by the strategy that suits the batch and the format.

pub(super) mod fused;
mod int8;
mod operands;
pub(super) mod panels;
mod pieces;
mod registers;

use pulp::Arch;

pub(super) use self::{int8::Dot, operands::Operands};

/// With `dot`, it may round the input to int8. It writes nothing if the input is empty.
pub(super) fn multiply(arch: Arch, dot: Option<Dot>, operands: &Operands<'_>) {
    if operands.input.is_empty() || operands.rows.is_empty() {
        return;
    }
    if dot.is_some_and(|dot| int8::matmul(arch, dot, operands)) {
        return;
    }
    if panels::pays(arch, operands) {
        panels::matmul(arch, operands);
    } else {
        registers::matmul(arch, operands);
    }
}
