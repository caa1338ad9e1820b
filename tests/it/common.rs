//! The backends to test on, and small helpers.

use burn::{prelude::*, tensor::FloatDType};
use burn_cubequant::{BackendKind, Layout, Params, Scales, cubequant::Packed, prelude::*};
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

/// `f32`, and those of the other float types that the device has.
pub fn dtypes(device: &Device) -> Vec<FloatDType> {
    let others = [FloatDType::F16, FloatDType::BF16, FloatDType::F64];
    let has = |&dtype: &FloatDType| {
        device.supports_dtype(dtype) && (dtype != FloatDType::BF16 || casts_to_bf16(device))
    };
    let others = others.into_iter().filter(has);
    [FloatDType::F32].into_iter().chain(others).collect()
}

/// Without the instruction, Burn's own cast on CubeCL's CPU runtime needs the libgcc of GCC 13.
fn casts_to_bf16(device: &Device) -> bool {
    #[cfg(target_arch = "x86_64")]
    let has_instruction = is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    let has_instruction = true;
    has_instruction || !BackendKind::Cpu.device().is_ok_and(|cpu| cpu == *device)
}

pub fn scheme(name: &str) -> Scheme {
    name.parse().unwrap()
}

/// Gives every layer exactly this scheme, so a bare name has one scale.
pub fn recipe(name: &str) -> Recipe {
    Recipe::uniform(scheme(name).literally())
}

pub fn tensor<const D: usize>(values: &[f32], shape: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values.to_vec(), shape), device)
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

pub fn from_codes<const D: usize>(
    name: &str,
    shape: [usize; D],
    codes: &[i32],
    scales: &[f32],
    device: &Device,
) -> PackedTensor<D> {
    let layout = Layout::new(&scheme(name), &shape).unwrap();
    let packed = Packed::from_codes(layout, codes, &Params::new(scales)).unwrap();
    PackedTensor::from_host(packed, device).unwrap()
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
