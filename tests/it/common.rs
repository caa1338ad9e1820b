//! The backends to test on, and small helpers.

use burn::prelude::*;
use burn_cubequant::{BackendKind, Params, Scales, prelude::*};
pub use conformance::tensors::{dtypes, from_codes, scheme, tensor};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use rstest_reuse::template;

#[template]
#[rstest::rstest]
#[cfg_attr(feature = "flex", case::flex("flex"))]
#[cfg_attr(feature = "wgpu", case::wgpu("wgpu"))]
#[cfg_attr(feature = "cpu", case::cpu("cpu"))]
#[cfg_attr(feature = "cuda", ignore = "needs an NVIDIA GPU", case::cuda("cuda"))]
pub fn backends(#[case] backend: &str) {}

/// For tests that compare with Burn's float matmul or convolution, which software Vulkan spends up
/// to a minute tuning for each shape.
#[template]
#[rstest::rstest]
#[cfg_attr(feature = "flex", case::flex("flex"))]
#[cfg_attr(feature = "wgpu", ignore = "slow in software", case::wgpu("wgpu"))]
#[cfg_attr(feature = "cpu", case::cpu("cpu"))]
#[cfg_attr(feature = "cuda", ignore = "needs an NVIDIA GPU", case::cuda("cuda"))]
pub fn tuning_backends(#[case] backend: &str) {}

#[cfg(feature = "cube")]
#[template]
#[rstest::rstest]
#[cfg_attr(feature = "wgpu", case::wgpu("wgpu"))]
#[cfg_attr(feature = "cpu", case::cpu("cpu"))]
#[cfg_attr(feature = "cuda", ignore = "needs an NVIDIA GPU", case::cuda("cuda"))]
pub fn cube_backends(#[case] backend: &str) {}

/// Those of [`tuning_backends`] that fuse.
#[cfg(feature = "cube")]
#[template]
#[rstest::rstest]
#[cfg_attr(feature = "wgpu", ignore = "slow in software", case::wgpu("wgpu"))]
#[cfg_attr(feature = "cpu", case::cpu("cpu"))]
#[cfg_attr(feature = "cuda", ignore = "needs an NVIDIA GPU", case::cuda("cuda"))]
pub fn tuning_cube_backends(#[case] backend: &str) {}

/// For whole training runs, for which software devices spend minutes compiling Burn's own kernels.
#[cfg(all(feature = "autodiff", feature = "flex"))]
#[template]
#[rstest::rstest]
#[case::flex("flex")]
#[cfg_attr(feature = "wgpu", ignore = "slow in software", case::wgpu("wgpu"))]
#[cfg_attr(feature = "cpu", ignore = "slow in software", case::cpu("cpu"))]
#[cfg_attr(feature = "cuda", ignore = "needs an NVIDIA GPU", case::cuda("cuda"))]
pub fn slow_backends(#[case] backend: &str) {}

/// Fails the test if the backend has no device.
pub fn device(backend: &str) -> Device {
    backend.parse::<BackendKind>().unwrap().device().unwrap()
}

/// Gives every layer exactly this scheme, so a bare name has one scale.
pub fn recipe(name: &str) -> Recipe {
    Recipe::uniform(scheme(name).literally())
}

/// Seeded on the host, because tests that run side by side share a device's generator.
pub fn random<const D: usize>(seed: u64, shape: [usize; D], device: &Device) -> Tensor<D> {
    let mut rng = StdRng::seed_from_u64(seed);
    let values: Vec<_> = (0..shape.iter().product()).map(|_| rng.random_range(-1.0..1.0)).collect();
    tensor(&values, shape, device)
}

pub fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap()
}

pub fn decoded<const D: usize>(packed: &PackedTensor<D>) -> Vec<f32> {
    values(packed.dequantize().unwrap())
}

/// One scale and one zero point for the whole of `input`.
pub fn given<const D: usize>(name: &str, scale: f32, zero_point: i32, input: &Tensor<D>) -> Scales {
    let params = Params::new([scale]).with_zero_points([zero_point]);
    Scales::new(&scheme(name), input.dims(), &params, &input.device()).unwrap()
}

/// Within the rounding of two `f32` computations, one of which may use tensor cores.
#[track_caller]
pub fn assert_close<const D: usize>(actual: Tensor<D>, expected: Tensor<D>) {
    assert_eq!(actual.dims(), expected.dims());
    let (actual, expected) = (values(actual), values(expected));
    let budget = 3e-3 * expected.iter().fold(0f32, |largest, value| largest.max(value.abs()));
    for (index, (a, e)) in actual.iter().zip(&expected).enumerate() {
        assert!((a - e).abs() <= budget, "[{index}] is {a}, expected {e}");
    }
}
