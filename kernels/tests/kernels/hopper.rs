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
#[case::scaled_sums("int4-channel", F16)]
#[case::input_in_parts("int4-g128", F32)]
#[case::both_in_parts("q4_1", F32)]
#[ignore = "needs an NVIDIA GPU"]
fn batches_on_cuda_are_within_budget(
    #[case] scheme: &str,
    #[case] dtype: FloatKind,
    #[values([33, 51_456], [65, 25_856], [70, 768])] shape: [usize; 2],
) {
    matmul::check(&cuda(), &Input::random(4, &shape).held_as(dtype, Storage::Dense), scheme, 261);
}

#[rstest]
#[case(BF16, Storage::Dense)]
#[case(F16, Storage::Transposed)]
#[case(F32, Storage::Sliced)]
#[ignore = "needs an NVIDIA GPU"]
fn a_padded_batch_on_cuda_is_within_budget(#[case] dtype: FloatKind, #[case] storage: Storage) {
    let input = Input::random(6, &[37, 4099]).held_as(dtype, storage);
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
