//! What a small tensor costs a device. CubeCL counts for the whole process, so this has its own.
#![cfg(any(feature = "wgpu", feature = "cpu", feature = "cuda"))]

use std::sync::{
    Arc, Mutex, PoisonError,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use cubecl::{
    Device,
    device::WgpuDeviceKind,
    ir::FloatKind,
    launched::LaunchedKernels,
    logging::{LaunchObservation, LaunchObserver},
    prelude::*,
    std::tensor::TensorHandle,
};
use cubequant::{Layout, device, testing};
use rstest::rstest;

#[derive(Default)]
struct Count(AtomicUsize);

impl LaunchObserver for Count {
    fn launched(&self, _: &'static str) {
        self.0.fetch_add(1, Relaxed);
    }
}

/// The identity of the only kernel that `work` launches.
#[track_caller]
fn only_kernel<T>(what: &str, work: impl FnOnce() -> cubequant::Result<T>) -> String {
    let count = Arc::new(Count::default());
    let (_observation, kernels) = (LaunchObservation::new(count.clone()), LaunchedKernels::new());
    work().unwrap();
    assert_eq!(count.0.load(Relaxed), 1, "launches for {what}");
    format!("{what}: {:?}", kernels.finish())
}

fn kernels(client: &Client, scheme: &str, [rows, cols]: [usize; 2]) -> [String; 5] {
    let floats = |rows| {
        let words =
            device::upload_words(client, bytemuck::cast_slice(&testing::random(1, rows * cols)));
        TensorHandle::new_contiguous([rows, cols], words, FloatKind::F32.into())
    };
    let layout = &Layout::new(&scheme.parse().unwrap(), &[rows, cols]).unwrap();
    let (input, row) = (&floats(rows), &floats(1));
    let packed = &device::quantize(client, input, layout, None).unwrap();
    let (given, name) = (Some(packed.words().1), |op| format!("{op} at {scheme}"));
    [
        only_kernel(&name("quantize"), || device::quantize(client, input, layout, None)),
        only_kernel(&name("dequantize"), || device::dequantize(client, packed, input.dtype)),
        only_kernel(&name("fake-quant"), || device::fake_quantize(client, input, layout, None)),
        only_kernel(&name("given scales"), || device::fake_quantize(client, input, layout, given)),
        only_kernel(&name("matmul"), || device::matmul(client, row, packed)),
    ]
}

#[rstest]
#[cfg_attr(feature = "wgpu", case::wgpu("wgpu"))]
#[cfg_attr(feature = "cpu", case::cpu("cpu"))]
#[cfg_attr(feature = "cuda", ignore = "needs an NVIDIA GPU", case::cuda("cuda"))]
fn a_small_tensor_takes_one_launch_of_a_kernel_that_other_shapes_share(#[case] backend: &str) {
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    let device = match backend {
        "wgpu" => Device::wgpu(WgpuDeviceKind::DefaultDevice),
        "cpu" => Device::cpu(),
        _ => Device::cuda(0),
    };
    let client = &device.expect("the test needs this device").client();
    for scheme in ["int4-g32", "uint4-g32"] {
        assert_eq!(kernels(client, scheme, [8, 256]), kernels(client, scheme, [24, 384]));
    }
    // A process that exits while the device's thread is in LLVM crashes as LLVM is torn down.
    cubecl::future::block_on(client.sync()).unwrap();
}
