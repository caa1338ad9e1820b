//! Sizes that get the kernels which only Hopper GPUs have. Each ends inside its last tile.

use cubecl::ir::FloatKind::{self, BF16, F16, F32};
use cubequant::{Host, reference};
use rstest::rstest;

use crate::{
    backend::{Backend, Executor},
    data::{Input, Storage, assert_same, layout, rounded},
    matmul, w8a8,
};

fn cuda() -> Executor {
    Executor::Device(Backend::Cuda.client())
}

#[rstest]
#[case::plain("uint4-g32", BF16)]
#[case::straddling("int3-g128", BF16)]
#[case::long_chunks("int2-g128", BF16)]
#[case::short_runs("int8-g32", BF16)]
#[case::segments("nvfp4", BF16)]
#[case::codebook("nf4-g64", BF16)]
#[case::small_blocks("q4_0", BF16)]
#[case::offsets("q4_k", BF16)]
#[case::gains("int4-g128", F16)]
#[case::f16_scales("q4_0", F16)]
#[case::long_scales("int4-channel", F16)]
#[case::rounded_input("int4-g128", F32)]
#[case::rounded_offsets("q4_1", F32)]
#[ignore = "needs an NVIDIA GPU"]
fn batches_on_cuda_are_within_budget(
    #[case] scheme: &str,
    #[case] dtype: FloatKind,
    #[values([33, 51_456], [65, 25_856], [70, 768], [300, 1100])] shape: [usize; 2],
) {
    matmul::check(&cuda(), &Input::random(4, &shape).held_as(dtype, Storage::Dense), scheme, 261);
}

/// These get the tiles of 256 and of 128 input rows.
#[rstest]
#[ignore = "needs an NVIDIA GPU"]
fn wide_tiles_on_cuda_are_within_budget(
    #[values(("int4-g128", BF16), ("q4_k", F32), ("int8-g32", F16))] kind: (&str, FloatKind),
    #[values(250, 100)] rows: usize,
) {
    let input = Input::random(7, &[rows, 512]).held_as(kind.1, Storage::Dense);
    matmul::check(&cuda(), &input, kind.0, 12_701);
}

#[rstest]
#[ignore = "needs an NVIDIA GPU"]
fn f32_operands_on_cuda_may_be_far_outside_the_range_of_f16(
    #[values("int4-g128", "uint4-g32-offset")] scheme: &str,
) {
    let powers =
        if scheme.ends_with("offset") { [[0, 80], [-10, -80]] } else { [[40, 60], [-60, -40]] };
    for powers in powers {
        matmul::check_far_weights(&cuda(), scheme, [40, 70], F32, powers);
    }
}

#[rstest]
#[ignore = "needs an NVIDIA GPU"]
fn a_row_that_is_not_finite_on_cuda_spoils_no_other(#[values(f32::NAN, f32::INFINITY)] value: f32) {
    let (mut input, weights) = (Input::random(8, &[40, 256]), Input::random(9, &[9, 256]));
    input.values[256 + 7] = value;
    let weight = Host::new().quantize(&weights.values, &layout("q4_0", &[9, 256]), None).unwrap();
    for (at, output) in cuda().matmul(&input, &weight).into_iter().enumerate() {
        assert_eq!(output.is_finite(), at / 9 != 1, "at {at}");
    }
}

#[rstest]
#[case(BF16, Storage::Dense)]
#[case(F16, Storage::Transposed)]
#[case(F32, Storage::Sliced)]
#[ignore = "needs an NVIDIA GPU"]
fn a_ragged_batch_on_cuda_is_within_budget(
    #[case] dtype: FloatKind,
    #[case] storage: Storage,
    #[values(13, 37)] rows: usize,
) {
    let input = Input::random(6, &[rows, 4099]).held_as(dtype, storage);
    matmul::check(&cuda(), &input, "uint4-g128", 2051);
}

#[rstest]
#[ignore = "needs an NVIDIA GPU"]
fn w8a8_layers_on_cuda_equal_the_reference(
    #[values([1030, 3100, 1037], [260, 4300, 1024], [130, 3000, 1040], [61, 70, 9005])] size: [usize;
        3],
    #[values(0, 1)] turn: usize,
) {
    let [rows, outputs, inputs] = size;
    w8a8::check(Backend::Cuda, turn, [[rows, inputs], [outputs, inputs]], &[], 1);
}

#[rstest]
#[case("int4-g128", [4100, 4100], F32)]
#[case("uint3", [4099, 4101], F32)]
#[case("q8_0", [8200, 4128], BF16)]
#[ignore = "needs an NVIDIA GPU"]
fn a_tensor_past_the_cache_on_cuda_decodes_as_the_reference(
    #[case] scheme: &str,
    #[case] shape: [usize; 2],
    #[case] dtype: FloatKind,
) {
    let values = Input::random(5, &shape).values;
    let packed = Host::new().quantize(&values, &layout(scheme, &shape), None).unwrap();
    let expected = rounded(reference::dequantize(&packed), dtype);
    assert_same(&cuda().dequantize(&packed, dtype), &expected, scheme);
}
