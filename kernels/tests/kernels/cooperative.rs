//! Sizes that get the matmul by cooperative matrices. Each ends inside its last tile.

use cubecl::{
    features::Plane,
    ir::FloatKind::{self, F16, F32},
};
use rstest::rstest;

use crate::{
    backend::{Backend, Executor},
    data::{Input, Storage},
    matmul::{check, check_far_weights},
};

/// The device, and the outputs with which this many input rows are work enough.
fn device_for(rows: usize) -> (Executor, usize) {
    let client = Backend::Wgpu.client();
    assert!(client.features().plane.contains(Plane::Ops), "the tests need planes");
    let sides = client.features().matmul.cmma.iter().map(|config| config.m as usize);
    let side = sides.max().expect("the tests need cooperative matrices");
    (Executor::Device(client), (8 * side.pow(4) / rows + 70) | 1)
}

#[rstest]
#[case::few_rows("int4-g128", [9, 1100], Storage::Dense)]
#[case::zero_points("uint4-g32", [23, 1001], Storage::Sliced)]
#[case::straddling("int3-g128", [70, 640], Storage::Transposed)]
#[case::one_block("int8", [150, 777], Storage::Pitched)]
#[case::offsets("q4_k", [131, 768], Storage::Dense)]
#[case::segments("nvfp4", [40, 1024], Storage::Dense)]
#[case::codebook("nf4-g64", [12, 1216], Storage::Dense)]
#[case::signs("binary-g128", [200, 384], Storage::Dense)]
fn batches_are_within_budget(
    #[case] scheme: &str,
    #[case] shape: [usize; 2],
    #[case] storage: Storage,
    #[values(F16, F32)] dtype: FloatKind,
) {
    let (executor, outputs) = device_for(shape[0]);
    check(&executor, &Input::random(8, &shape).held_as(dtype, storage), scheme, outputs);
}

#[rstest]
fn the_largest_tile_is_within_budget(#[values(F16, F32)] dtype: FloatKind) {
    let (executor, outputs) = device_for(150);
    let input = Input::random(9, &[150, 300]).held_as(dtype, Storage::Dense);
    check(&executor, &input, "uint4-g64", 4 * outputs);
}

#[rstest]
fn operands_may_be_far_outside_the_range_of_a_half_float(#[values(-60, 50)] power: i32) {
    let (executor, outputs) = device_for(40);
    check_far_weights(&executor, "uint4-g32", [40, outputs], F32, [power, -power]);
}
