//! Making small tensors and reading them back. The other tests use these too.

use burn::{prelude::*, tensor::FloatDType};
use burn_cubequant::{BackendKind, Layout, Params, cubequant::Packed, prelude::*};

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

pub fn tensor<const D: usize>(values: &[f32], shape: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::from_data(TensorData::new(values.to_vec(), shape), device)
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

pub(crate) async fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data_async().await.unwrap().iter().collect()
}

pub(crate) async fn decoded<const D: usize>(packed: &PackedTensor<D>) -> Vec<f32> {
    values(packed.dequantize().unwrap()).await
}
