//! Every strategy of the matmul, forced by its name, and the matmul that rounds its input.

use std::collections::BTreeSet;

use cubecl::{
    features::Plane,
    ir::FloatKind::{self, BF16, F16, F32},
    prelude::Client,
};
use cubequant::{Error, Host, Packed, Scheme, device, reference, testing};
use rstest::rstest;

use crate::{
    backend::{Backend, Executor, read, upload},
    data::{Input, Storage, layout, rounded},
};

fn weight(scheme: &str, shape: [usize; 2]) -> Packed {
    Host::new().quantize(&Input::random(1, &shape).values, &layout(scheme, &shape), None).unwrap()
}

/// Each strategy's name and output.
fn outputs(
    client: &Client,
    input: &Input,
    rounding: Option<&Scheme>,
    weight: &Packed,
) -> Vec<(String, Vec<f32>)> {
    let (input, weight) = (&upload(client, input), &device::upload(client, weight).unwrap());
    let names = device::matmul_strategies(client, input, rounding, weight).unwrap();
    assert_eq!(BTreeSet::from_iter(&names).len(), names.len(), "{names:?}");
    let run = |name: String| {
        let output = device::matmul_by(client, input, rounding, weight, &name).unwrap();
        (name, read(client, &output))
    };
    names.into_iter().map(run).collect()
}

fn check(client: &Client, scheme: &str, dtype: FloatKind, size: [usize; 3]) -> BTreeSet<String> {
    let [rows, outputs_each, cols] = size;
    let input = Input::random(2, &[rows, cols]).held_as(dtype, Storage::Dense);
    check_with(client, &input, &weight(scheme, [outputs_each, cols]))
}

/// Gives the kernels that ran.
fn check_with(client: &Client, input: &Input, weight: &Packed) -> BTreeSet<String> {
    let (dtype, size, scheme) = (input.dtype, &input.shape, weight.layout().scheme());
    let check = |(name, output): (String, Vec<f32>)| {
        let is_short = dtype == F32 && name.starts_with("wgmma");
        let precision = if is_short { FloatKind::TF32 } else { dtype };
        let compared = testing::compare_matmul(&output, &input.values, weight, precision);
        compared.unwrap_or_else(|error| panic!("{name}, {scheme} {size:?} {dtype:?}: {error}"));
        name.split('-').next().unwrap().to_owned()
    };
    outputs(client, input, None, weight).into_iter().map(check).collect()
}

/// The kernels that the device has the means for.
fn expected_kernels(client: &Client) -> BTreeSet<String> {
    let (properties, matmul) = (client.properties(), &client.features().matmul);
    let on_cpu = properties.hardware.num_cpu_cores.is_some();
    let has_planes = client.features().plane.contains(Plane::Ops);
    let kernels = [
        ("direct", on_cpu || has_planes),
        ("staged", !on_cpu),
        // Its smallest window fills the 16 KiB that WebGPU has by default.
        ("resident", !on_cpu && properties.hardware.max_shared_memory_size > 16 << 10),
        ("cmma", has_planes && !matmul.cmma.is_empty()),
        ("mma", !matmul.mma.is_empty()),
        ("wgmma", properties.identity.fingerprint == "ptx_sm90"),
    ];
    kernels.into_iter().filter(|kernel| kernel.1).map(|kernel| kernel.0.into()).collect()
}

#[rstest]
#[cfg_attr(feature = "wgpu", case::wgpu(Backend::Wgpu))]
#[cfg_attr(feature = "cpu", case::cpu(Backend::Cpu))]
#[cfg_attr(feature = "cuda", ignore = "needs an NVIDIA GPU", case::cuda(Backend::Cuda))]
fn every_kernel_runs_by_its_name(#[case] backend: Backend) {
    let client = &backend.client();
    let sizes = [[1, 70, 4200], [3, 70, 640], [19, 70, 640]];
    let ran = sizes.into_iter().flat_map(|size| check(client, "uint4-g128", F32, size));
    assert_eq!(BTreeSet::from_iter(ran), expected_kernels(client));
}

#[rstest]
#[cfg_attr(feature = "wgpu", ignore = "slow in software", case::wgpu(Backend::Wgpu))]
#[cfg_attr(feature = "cuda", ignore = "needs an NVIDIA GPU", case::cuda(Backend::Cuda))]
fn every_tile_is_within_budget(
    #[case] backend: Backend,
    #[values(("int4-g128", BF16), ("q4_k", F32), ("nf4-g64", F16))] kind: (&str, FloatKind),
    #[values(1, 7, 50, 300)] rows: usize,
) {
    let client = backend.client();
    let has_type = Executor::Device(client.clone()).dtypes().contains(&kind.1);
    let ran = check(&client, kind.0, if has_type { kind.1 } else { F32 }, [rows, 301, 4352]);
    assert!(ran.contains("staged"));
}

/// Each input row picks one column, so that the budget is that of a single weight. A quarter of the rows
/// have small weights beside an outlier, which a rounded offset would swamp.
#[cfg(feature = "cuda")]
#[rstest]
#[ignore = "needs an NVIDIA GPU"]
fn each_weight_on_cuda_is_within_a_few_roundings(
    #[values(("q4_0", BF16), ("q4_k", BF16), ("q5_1", F16), ("q6_k", BF16), ("iq4_xs", F32))] kind: (
        &str,
        FloatKind,
    ),
    #[values(16, 60)] rows: usize,
) {
    let (cols, mut weights) = (1280, Input::random(6, &[301, 1280]));
    for row in weights.values.chunks_mut(cols).step_by(4) {
        row.iter_mut().step_by(61).for_each(|value| *value *= 500.0);
    }
    let weight = Host::new().quantize(&weights.values, &layout(kind.0, &weights.shape), None);
    let mut input = Input::random(7, &[rows, cols]);
    for (at, value) in input.values.iter_mut().enumerate() {
        *value = f32::from(at % cols == at / cols * 83 % cols);
    }
    let input = input.held_as(kind.1, Storage::Dense);
    assert!(check_with(&Backend::Cuda.client(), &input, &weight.unwrap()).contains("mma"));
}

/// A real GPU times a shortlist for a weight of this size.
#[rstest]
#[cfg_attr(feature = "wgpu", ignore = "slow in software", case::wgpu(Backend::Wgpu))]
#[cfg_attr(feature = "cuda", ignore = "needs an NVIDIA GPU", case::cuda(Backend::Cuda))]
fn a_matmul_takes_the_first_strategy(#[case] backend: Backend, #[values(1, 70)] rows: usize) {
    let (client, input) = (&backend.client(), Input::random(3, &[rows, 2048]));
    let weight = weight("q4_0", [2050, 2048]);
    let plain = Executor::Device(client.clone()).matmul(&input, &weight);
    testing::compare_matmul(&plain, &input.values, &weight, FloatKind::TF32).unwrap();
    let (input, weight) = (&upload(client, &input), &device::upload(client, &weight).unwrap());
    let first = &device::matmul_strategies(client, input, None, weight).unwrap()[0];
    assert_eq!(
        read(client, &device::matmul_by(client, input, None, weight, first).unwrap()),
        plain
    );
}

#[cfg(feature = "wgpu")]
#[test]
fn a_wrong_name_or_input_scheme_is_refused() {
    let client = &Backend::Wgpu.client();
    let input = &upload(client, &Input::random(4, &[2, 64]));
    let weight = &device::upload(client, &weight("q4_0", [3, 64])).unwrap();
    let error = device::matmul_by(client, input, None, weight, "wgmma").unwrap_err().to_string();
    assert!(error.contains("staged-") && error.ends_with("got `wgmma`"), "{error}");
    for scheme in ["int8", "uint8-channel", "int4-channel", "e5m2-channel", "int8-g32"] {
        let result =
            device::matmul_strategies(client, input, Some(&scheme.parse().unwrap()), weight);
        assert!(matches!(result, Err(Error::UnsupportedType { tensor: "input", .. })), "{scheme}");
    }
}

/// Row 1 is zero, row 2 has NaN, row 3 has an infinity, and the others differ in size. Gives the
/// strategies' names.
fn check_rounded(
    client: &Client,
    [inputs, weights]: [&str; 2],
    dtype: FloatKind,
    [rows, outputs_each, cols]: [usize; 3],
) -> Vec<String> {
    let mut input = Input::random(5, &[rows, cols]);
    for (row, values) in input.values.chunks_mut(cols).enumerate() {
        let factor = if row == 1 { 0.0 } else { 2f32.powi(row as i32 % 9 - 6) };
        values.iter_mut().for_each(|value| *value *= factor);
    }
    let mut input = input.held_as(dtype, Storage::Dense);
    let (layout, weight) = (layout(inputs, &input.shape), weight(weights, [outputs_each, cols]));
    let exact = reference::fake_quantize(&input.values, &layout, None).unwrap();
    (input.values[2 * cols + 5], input.values[4 * cols - 1]) = (f32::NAN, f32::NEG_INFINITY);

    let (decoded, spoiled) = (reference::dequantize(&weight), 2 * outputs_each..4 * outputs_each);
    let check = |(name, output): (String, Vec<f32>)| {
        let in_bytes = name.starts_with("wgmma_");
        let values = if in_bytes { exact.clone() } else { rounded(exact.clone(), dtype) };
        let mut expected = reference::matmul(&values, rows, &weight).unwrap();
        expected[spoiled.clone()].fill(f32::NAN);
        // The tensor cores sum fp8 products in about 13 bits, and 16-bit weights are rounded.
        let of_terms = match () {
            () if name.starts_with("wgmma_fp8") => 2f32.powi(-12),
            () if in_bytes || (dtype == F32 && !name.starts_with("wgmma")) => 2f32.powi(-16),
            () => 2f32.powi(-10),
        };
        let of_result = if dtype == F32 { 0.0 } else { 2f32.powi(-8) };
        let compared = testing::compare_within(&output, &expected, |at| {
            let row = values[at / outputs_each * cols..][..cols].iter();
            let terms = row.zip(&decoded[at % outputs_each * cols..]).map(|(x, w)| (x * w).abs());
            of_terms * terms.sum::<f32>() + of_result * expected[at].abs()
        });
        compared.unwrap_or_else(|error| panic!("{name}, {inputs} by {weights}: {error}"));
        name
    };
    outputs(client, &input, Some(layout.scheme()), &weight).into_iter().map(check).collect()
}

#[rstest]
#[cfg_attr(feature = "wgpu", case::wgpu(Backend::Wgpu))]
#[cfg_attr(feature = "cuda", ignore = "needs an NVIDIA GPU", case::cuda(Backend::Cuda))]
fn a_few_rounded_rows_equal_fake_quant_and_a_matmul(#[case] backend: Backend) {
    for inputs in ["int8-channel", "e4m3-channel"] {
        let names = check_rounded(&backend.client(), [inputs, "int4-g128"], F32, [6, 21, 1155]);
        assert!(!names.is_empty());
    }
}

#[cfg(feature = "cuda")]
#[rstest]
#[case("e4m3-channel", "int4-g128", BF16, "wgmma_fp8")]
#[case("e4m3-channel", "uint4-g256", F32, "wgmma_fp8")]
#[case("e4m3-channel", "e4m3-channel", BF16, "wgmma_fp8")]
#[case("e4m3-channel", "e4m3-128x128", F16, "wgmma_fp8")]
#[case("int8-channel", "int4-channel", BF16, "wgmma_int8")]
#[case("int8-channel", "uint4-g128", F32, "wgmma_int8")]
#[ignore = "needs an NVIDIA GPU"]
fn a_rounded_batch_on_cuda_is_multiplied_in_bytes(
    #[case] inputs: &str,
    #[case] weights: &str,
    #[case] dtype: FloatKind,
    #[case] kernel: &str,
    #[values([70, 261, 1101], [330, 140, 9100])] size: [usize; 3],
) {
    let client = &Backend::Cuda.client();
    let is_hopper = client.properties().identity.fingerprint == "ptx_sm90";
    let names = check_rounded(client, [inputs, weights], dtype, size);
    assert!(!names.is_empty() && names.iter().all(|name| name.starts_with(kernel) == is_hopper));
}
