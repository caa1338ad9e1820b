//! `wgmma`: matrix products by a *warpgroup* of four neighbouring planes.
//!
//! A warpgroup multiplies 64 rows of weights, held in registers as for `mma.sync`, by an input that
//! the tensor cores read straight from [panels](super::panels).

use cubecl::prelude::*;

use super::{emit, registers, sequence, values};
use crate::device::io::registers::{Sums, Vec4};

/// Loads a slice of 16 weight rows into registers. Each lane gives the address of row `lane % 16`
/// at column `lane / 16`.
#[cube]
pub(crate) fn load_weights(at: usize) -> Sequence<u32> {
    let (at, zero) = (16 * at as u32, 0u32.runtime());
    intrinsic!(|scope| {
        let text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];";
        sequence(scope, emit(scope, text, &[zero.read_value(scope); 4], &[at.read_value(scope)]))
    })
}

/// Adds a word's four unsigned bytes to a sum.
#[cube]
pub(crate) fn add_bytes(sum: i32, word: u32) -> i32 {
    intrinsic!(|scope| {
        let text = "dp4a.u32.u32 $0, $1, 0x01010101, $0;";
        emit(scope, text, &[sum.read_value(scope)], &[word.read_value(scope)])[0].into()
    })
}

/// An integer multiplication that LLVM neither moves nor drops.
#[cube]
pub(crate) fn product_now(left: u32, right: u32) -> u32 {
    intrinsic!(|scope| {
        let text = "mul.lo.u32 $0, $0, $1;";
        emit(scope, text, &[left.read_value(scope)], &[right.read_value(scope)])[0].into()
    })
}

/// Fills each byte of a word with its highest bit.
#[cube]
pub(crate) fn byte_signs(word: u32) -> u32 {
    intrinsic!(|scope| {
        emit(scope, "prmt.b32 $0, $0, 0, 0xba98;", &[word.read_value(scope)], &[])[0].into()
    })
}

/// The nearest four E4M3 floats, with ties to even and none past the largest.
#[cube]
pub(crate) fn nearest_e4m3(floats: Vec4) -> u32 {
    let (zero, mut each) = (0u32.runtime(), Sequence::<f32>::new());
    #[unroll]
    for i in 0..4usize {
        each.push(floats.extract(i));
    }
    intrinsic!(|scope| {
        let text = "{\n.reg .b16 low, high;\n\
                    cvt.rn.satfinite.e4m3x2.f32 low, $2, $1;\n\
                    cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;\n\
                    mov.b32 $0, {low, high};\n}";
        emit(scope, text, &[zero.read_value(scope)], &values(scope, &each))[0].into()
    })
}

/// Sums a warpgroup's products, and waits for them. Each product takes four words of `weights`, and one
/// address from `slices`. `kind` is the end of the instruction's name. Unless it `adds`, what `sums`
/// held is dropped.
#[cube]
pub(crate) fn multiply<C: Scalar>(
    sums: &mut Sums<C>,
    weights: &Sequence<u32>,
    slices: &Sequence<usize>,
    #[comptime] kind: &str,
    #[comptime] adds: bool,
) {
    let mut before = Sequence::<C>::new();
    #[unroll]
    for i in 0..comptime![4 * sums.len()] {
        let pair = sums.index(comptime![i / 4])[comptime![i / 2 % 2]];
        before.push(pair.extract(comptime![i % 2]));
    }
    let mut descriptors = Sequence::<u64>::new();
    #[unroll]
    for i in 0..slices.len() {
        descriptors.push(slices[i] as u64 | PANEL_DESCRIPTOR);
    }
    let after = products::<C>(&before, weights, &descriptors, kind, adds);
    #[unroll]
    for i in 0..comptime![2 * sums.len()] {
        let mut pair = Vector::<C, Const<2>>::empty();
        pair.insert(0usize, after[comptime![2 * i]]);
        pair.insert(1usize, after[comptime![2 * i + 1]]);
        let sum = sums.index_mut(comptime![i / 2]);
        sum[comptime![i % 2]] = pair;
    }
}

/// Says that rows are 128 swizzled bytes, and that each eight rows start 64 columns after the last.
const PANEL_DESCRIPTOR: u64 = (1 << 62) | (64 << 32) | (1 << 16);

/// One piece of PTX, so that the compiler cannot touch a register while the tensor cores have it.
#[cube]
fn products<C: Scalar>(
    sums: &Sequence<C>,
    weights: &Sequence<u32>,
    descriptors: &Sequence<u64>,
    #[comptime] kind: &str,
    #[comptime] adds: bool,
) -> Sequence<C> {
    intrinsic!(|scope| {
        let sums = values(scope, sums);
        let inputs = [values(scope, weights), values(scope, descriptors)].concat();
        // Floats also take a sign for each operand, and those of 16 bits whether the input is
        // transposed.
        let options = match () {
            () if kind.contains("f16") => ", 1, 1, 0",
            () if kind.contains("f32") => ", 1, 1",
            () => "",
        };
        let mut text = "wgmma.fence.sync.aligned;\n".to_owned();
        for i in 0..descriptors.len() {
            text += &format!(
                "wgmma.mma_async.sync.aligned.m64n{}{kind} {}, {}, ${}, {}{options};\n",
                2 * sums.len(),
                registers(0, sums.len()),
                registers(sums.len() + 4 * i, 4),
                sums.len() + weights.len() + i,
                u8::from(adds || i > 0),
            );
        }
        text += "wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;";
        sequence(scope, emit(scope, &text, &sums, &inputs))
    })
}
