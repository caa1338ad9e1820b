//! Faults that quantization libraries are known to have, each with a small input worked by hand.

use burn::{
    module::Param,
    nn::{Embedding, Linear},
    prelude::*,
    tensor::FloatDType,
};
use burn_cubequant::{Error, prelude::*};
use rstest_reuse::apply;

use crate::common::{
    backends, decoded, device, dtypes, from_codes, given, recipe, scheme, tensor, values,
};

#[apply(backends)]
fn a_strided_input_packs_like_its_copy(backend: &str) {
    let device = &device(backend);
    let view = tensor(&[7., -14., 3.5, 1., 4., -1., -3., 6., 2., 2., -2., 0.5], [4, 3], device)
        .transpose();
    let rows = [7., 1., -3., 2., -14., 4., 6., -2., 3.5, -1., 2., 0.5];
    let packed = view.quantize_to(&scheme("int4-channel")).unwrap();
    let host = packed.to_host().unwrap();
    assert_eq!(host.params().scales, [1., 2., 0.5]);
    assert_eq!(host.codes(), [7, 1, -3, 2, -7, 2, 3, -1, 7, -2, 4, 1]);
    assert_eq!(decoded(&packed), rows);
    let copy = tensor(&rows, [3, 4], device).quantize_to(&scheme("int4-channel")).unwrap();
    assert_eq!(host, copy.to_host().unwrap());
}

#[apply(backends)]
fn a_transposed_packed_tensor_keeps_its_scales(backend: &str) {
    let weight = tensor(&[7., 1., 14., -4., 3.5, -1., 28., 8.], [2, 4], &device(backend));
    let packed = weight.quantize_to(&scheme("int4-g2")).unwrap();
    assert_eq!(packed.to_host().unwrap().params().scales, [1., 2., 0.5, 4.]);
    let transposed = packed.transpose();
    let expected = [7., 3.5, 1., -1., 14., 28., -4., 8.];
    assert_eq!(transposed.dims(), [4, 2]);
    assert_eq!(decoded(&transposed), expected);
    // Once inside a fused element-wise kernel, and once with no queue at all.
    assert_eq!(values(transposed.dequantize().unwrap() * 2.0 / 2.0), expected);
    assert_eq!(
        burn_cubequant::cubequant::reference::dequantize(&transposed.to_host().unwrap()),
        expected
    );
}

#[apply(backends)]
fn a_reshape_keeps_the_values(backend: &str) {
    let flat = [7., 1., 2., 3., 14., -2., 4., 6.];
    let packed = tensor(&flat, [8], &device(backend)).quantize_to(&scheme("int4-g4")).unwrap();
    let reshaped = packed.reshape([4, 2]).unwrap();
    assert_eq!(reshaped.to_host().unwrap().params().scales, [1., 2.]);
    assert_eq!((reshaped.dims(), decoded(&reshaped)), ([4, 2], flat.to_vec()));
}

#[apply(backends)]
fn a_sliced_input_is_read_from_its_offset(backend: &str) {
    let input =
        tensor(&[9., 9., 0.3, 1.1, 9., 9., -0.8, 2.6], [2, 4], &device(backend)).slice(s![.., 2..]);
    let scales = given("int8", 0.5, 0, &input);
    assert_eq!(
        input.clone().quantize_with(&scales).unwrap().to_host().unwrap().codes(),
        [1, 2, -2, 5]
    );
    assert_eq!(values(input.fake_quantize_with(&scales).unwrap()), [0.5, 1., -1., 2.5]);
}

#[apply(backends)]
fn a_slice_of_a_packed_tensor_keeps_its_scales(backend: &str) {
    let codes: Vec<_> = (0..24).map(|index| index / 4 + 1).collect();
    let scales = [1., 2., 4., 1., 2., 4.];
    let packed = from_codes("int8-g4", [2, 3, 4], &codes, &scales, &device(backend));
    // With the first four scales, the last two rows would be 16 and 5.
    assert_eq!(
        decoded(&packed.slice([0..2, 0..2, 0..4]).unwrap()),
        [[1.; 4], [4.; 4], [4.; 4], [10.; 4]].concat()
    );
}

#[apply(backends)]
fn a_short_last_group_round_trips(backend: &str) {
    let row = [7., 1., 2., 3., 14., -2.];
    let packed = tensor(&row, [1, 6], &device(backend)).quantize_to(&scheme("int4-g4")).unwrap();
    let host = packed.to_host().unwrap();
    assert_eq!((host.params().scales, host.codes()), (vec![1., 2.], vec![7, 1, 2, 3, 7, -1]));
    assert_eq!(decoded(&packed), row);
}

#[apply(backends)]
fn the_packed_matmul_has_its_axes_right(backend: &str) {
    let device = &device(backend);
    let codes: Vec<_> = (0..64).map(|index| (3 * (index % 8) + 5 * (index / 8)) % 15 - 7).collect();
    let weight = from_codes("int4", [8, 8], &codes, &[0.5], device);
    for rows in [1, 2] {
        let input = tensor(&[1., 2., 3., 4., 5., 6., 7., 8.].repeat(rows), [rows, 8], device);
        let expected = [-31.5, 21., -1.5, -31.5, 21., -1.5, -31.5, 21.].repeat(rows);
        assert_eq!(values(input.matmul_packed(&weight).unwrap()), expected);
    }
}

#[apply(backends)]
fn the_packed_matmul_reaches_the_last_output(backend: &str) {
    let device = &device(backend);
    for outputs in [1, 4, 33, 96] {
        let codes: Vec<_> = (0..32 * outputs as i32).map(|index| index / 32 % 7 + 1).collect();
        let weight = from_codes("int4", [outputs, 32], &codes, &[0.5], device);
        let expected: Vec<_> = (0..outputs).map(|row| 16. * (row % 7 + 1) as f32).collect();
        assert_eq!(
            values(Tensor::<2>::ones([1, 32], device).matmul_packed(&weight).unwrap()),
            expected
        );
    }
}

#[apply(backends)]
fn the_packed_matmul_reaches_the_last_input(backend: &str) {
    let device = &device(backend);
    let weight =
        from_codes("int4-g32", [1, 96], &[[1; 32], [1; 32], [3; 32]].concat(), &[0.5; 3], device);
    assert_eq!(values(Tensor::<2>::ones([1, 96], device).matmul_packed(&weight).unwrap()), [80.]);
}

#[apply(backends)]
fn sums_are_not_kept_in_half_precision(backend: &str) {
    let device = &device(backend);
    let ones = from_codes("int4-g128", [1, 4096], &[1; 4096], &[1.; 32], device);
    let small = from_codes("uint4-g32", [1, 32], &[1; 32], &[2f32.powi(-7)], device);
    for dtype in dtypes(device) {
        let input = Tensor::<2>::ones([1, 4096], device).cast(dtype);
        assert_eq!(values(input.matmul_packed(&ones).unwrap()), [4096.], "{dtype:?}");
        let input = Tensor::<2>::full([1, 32], 4096, device).cast(dtype);
        assert_eq!(values(input.matmul_packed(&small).unwrap()), [1024.], "{dtype:?}");
    }
}

#[apply(backends)]
fn no_batch_size_narrows_the_input(backend: &str) {
    let device = &device(backend);
    let weight = from_codes("int4-g32", [1, 32], &[1; 32], &[2f32.powi(-7)], device);
    let mut row = [0.; 32];
    row[0] = 131_072.;
    for rows in [1, 63, 64] {
        let output = tensor(&row.repeat(rows), [rows, 32], device).matmul_packed(&weight).unwrap();
        assert_eq!(values(output), vec![1024.; rows]);
    }
}

#[apply(backends)]
fn large_values_saturate(backend: &str) {
    let input = tensor(&[f32::INFINITY, f32::NEG_INFINITY, 3e9, -3e9], [4], &device(backend));
    let scales = given("uint8", 0.5, 10, &input);
    assert_eq!(
        input.clone().quantize_with(&scales).unwrap().to_host().unwrap().codes(),
        [255, 0, 255, 0]
    );
    assert_eq!(values(input.fake_quantize_with(&scales).unwrap()), [122.5, -5., 122.5, -5.]);
}

#[apply(backends)]
fn ties_round_to_even_before_the_zero_point_is_added(backend: &str) {
    let input = tensor(&[0.5, 1.5, 2.5, -0.5, -1.5, -2.5], [6], &device(backend));
    let scales = given("uint8", 1., 3, &input);
    assert_eq!(
        input.quantize_with(&scales).unwrap().to_host().unwrap().codes(),
        [3, 5, 5, 3, 1, 1]
    );
}

#[apply(backends)]
fn every_float_type_rounds_alike(backend: &str) {
    let device = &device(backend);
    assert!(dtypes(device).contains(&FloatDType::F16), "this test needs a device with f16");
    for dtype in dtypes(device) {
        let input = tensor(&[0.875, -0.875, 1.375], [3], device).cast(dtype);
        let scales = given("int8", 0.5, 0, &input);
        assert_eq!(
            input.quantize_with(&scales).unwrap().to_host().unwrap().codes(),
            [2, -2, 3],
            "{dtype:?}"
        );
    }
}

#[apply(backends)]
fn unsigned_symmetric_codes_are_offset_by_eight(backend: &str) {
    let packed = from_codes("uint4-full", [4], &[0, 8, 11, 15], &[0.25], &device(backend));
    assert_eq!(decoded(&packed), [-2., 0., 0.75, 1.75]);
}

#[apply(backends)]
fn a_zero_point_of_zero_survives_packing(backend: &str) {
    let device = &device(backend);
    let host = tensor(&[0., 1., 2., 7.5], [4], device)
        .quantize_to(&scheme("uint4"))
        .unwrap()
        .to_host()
        .unwrap();
    assert_eq!((host.params().scales, host.params().zero_points), (vec![0.5], vec![0]));
    assert_eq!(host.codes(), [0, 2, 4, 15]);
    assert_eq!(decoded(&PackedTensor::<1>::from_host(host, device).unwrap()), [0., 1., 2., 7.5]);
}

#[apply(backends)]
fn a_row_of_zeros_gives_no_nan(backend: &str) {
    let rows = [0., 0., 0., 0., 7., 1., -3., 2.];
    let packed =
        tensor(&rows, [2, 4], &device(backend)).quantize_to(&scheme("int4-channel")).unwrap();
    assert_eq!(packed.to_host().unwrap().params().scales, [1., 1.]);
    assert_eq!(decoded(&packed), rows);
}

#[cfg(feature = "autodiff")]
#[apply(backends)]
fn the_gradient_mask_is_on_the_rounded_code(backend: &str) {
    for device in [device(backend).autodiff(), device(backend).autodiff().gradient_checkpointing()]
    {
        let input = tensor(&[-4.5, -4., -0.2, 3.5, 3.7, 3.8], [6], &device).require_grad();
        let output = input.clone().fake_quantize_with(&given("int4-full", 0.5, 0, &input)).unwrap();
        let grads = output.clone().sum().backward();
        assert_eq!(values(output), [-4., -4., 0., 3.5, 3.5, 3.5]);
        assert_eq!(values(input.grad(&grads).unwrap()), [0., 1., 1., 1., 1., 0.]);
    }
}

#[cfg(feature = "autodiff")]
#[apply(backends)]
fn a_gradient_flows_through_a_packed_weight(backend: &str) {
    let device = &device(backend).autodiff();
    let weight = from_codes("int8", [2, 2], &[1, 3, 2, -4], &[1.], device);
    let input = tensor(&[1., 1.], [1, 2], device).require_grad();
    let output = input.clone().matmul_packed(&weight).unwrap();
    let grads = output.clone().sum().backward();
    assert_eq!(values(output), [4., -2.]);
    assert_eq!(values(input.grad(&grads).unwrap()), [3., -1.]);
}

#[apply(backends)]
fn fake_quant_gives_what_is_deployed(backend: &str) {
    let weight = tensor(&[-1., 0.3, 3.5], [3], &device(backend));
    let packed = weight.clone().quantize_to(&scheme("int4")).unwrap();
    assert_eq!(packed.to_host().unwrap().codes(), [-2, 1, 7]);
    assert_eq!(decoded(&packed), [-1., 0.5, 3.5]);
    assert_eq!(values(weight.fake_quantize(&scheme("int4")).unwrap()), [-1., 0.5, 3.5]);
}

#[apply(backends)]
fn sizes_count_padding_and_scales(backend: &str) {
    let bytes = |name, shape| {
        Tensor::<2>::ones(shape, &device(backend)).quantize_to(&scheme(name)).unwrap().bytes()
    };
    assert_eq!((bytes("int4", [3, 5]), bytes("int8", [4, 8])), (12 + 4, 32 + 4));
}

#[derive(Module, Debug)]
struct Tied {
    head: Linear,
    embedding: Embedding,
}

#[apply(backends)]
fn tied_weights_are_stored_once(backend: &str) {
    let device = &device(backend);
    let weight = Param::from_tensor(tensor(&[7., 1., -2., 14., 3.5, 0.5], [3, 2], device));
    let head = Linear { weight: weight.clone().map(Tensor::transpose), bias: None };
    let model = Tied { head, embedding: Embedding { weight } };

    let rejected = model.quantize(&recipe("int4-channel").skip("head")).unwrap_err();
    assert!(
        matches!(&rejected.error, Error::Weight { cause, .. } if matches!(**cause, Error::Tied { .. }))
    );
    assert_eq!(
        rejected.to_string(),
        "weight `embedding.weight`: it gets `int4-channel`, but is tied to `head.weight`, which gets `none`"
    );

    let (model, report) = rejected.model.quantize(&recipe("int4-channel")).unwrap();
    assert_eq!((report.weights.len(), report.bytes()), (1, 3 * 4 + 3 * 4));
    assert_eq!(report.weights[0].tied, ["embedding.weight"]);
    assert_eq!(values(model.embedding.forward(Tensor::from_data([[1]], device))), [-2., 14.]);
    assert_eq!(values(model.head.forward(Tensor::<2>::ones([1, 2], device))), [8., 12., 4.]);
    assert_eq!(model.packed_usage().len(), 1);
}

/// 7 * (1 + 2^-10) needs 13 bits, so `f16` loses it in whatever order the terms are summed.
#[apply(backends)]
fn no_partial_sum_is_rounded_to_half_precision(backend: &str) {
    let device = &device(backend);
    let weight = from_codes("int4-g128", [1, 1024], &[7; 1024], &[1.; 8], device);
    let row = [[1. + 2f32.powi(-10); 512], [-1.; 512]].concat();
    for rows in [1, 9] {
        let input = tensor(&row.repeat(rows), [rows, 1024], device).cast(FloatDType::F16);
        // 512 * 7 * 2^-10.
        assert_eq!(values(input.matmul_packed(&weight).unwrap()), vec![3.5; rows]);
    }
}

/// The rules that the sample of formats on software devices leaves out.
#[apply(backends)]
fn zeros_give_no_nan_in_fp8_or_ggml_blocks(backend: &str) {
    let zeros = Tensor::<2>::zeros([1, 256], &device(backend));
    for name in ["e4m3-channel", "q8_0", "q8_k", "q6_k", "ggml_mxfp4"] {
        let packed = zeros.clone().quantize_to(&scheme(name)).unwrap();
        let params = packed.to_host().unwrap().params();
        let scales = [params.scales, params.outer_scales].concat();
        assert!(scales.iter().all(|scale| scale.is_finite()), "{name}");
        assert_eq!(decoded(&packed), [0.; 256], "{name}");
    }
}

/// Mesa's drivers look for a desktop whenever adapters are listed.
#[cfg(all(feature = "wgpu", target_os = "linux"))]
#[test]
fn finding_a_device_prints_nothing_where_there_is_no_desktop() {
    const CHILD: &str = "CUBEQUANT_FIND_DEVICE";
    if std::env::var_os(CHILD).is_some() {
        return assert!(burn_cubequant::BackendKind::best().device().is_ok());
    }
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap()]).env(CHILD, "1");
    let output =
        child.env_remove("XDG_RUNTIME_DIR").env_remove("WAYLAND_DISPLAY").output().unwrap();
    assert!(output.status.success());
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
}

/// The smallest `f16` is 6e-8, and the smallest E4M3 scale 2^-9.
#[rstest::rstest]
fn a_weight_that_would_round_to_nothing_is_an_error(
    #[values("f16", "int4-g2-plain_e4m3")] name: &str,
) {
    let device = &device("flex");
    let layer = |values: [f32; 4]| Linear {
        weight: Param::from_tensor(tensor(&values, [2, 2], device)),
        bias: None,
    };
    let (tiny, recipe) = ([1e-9, -2e-9, 0., 1e-9], recipe(name));
    let message = layer(tiny).quantize(&recipe).unwrap_err().to_string();
    assert!(message.starts_with("weight `weight`") && message.contains("above 2e-9"), "{message}");
    // Training may grow it, so only converting it is an error.
    assert!(layer(tiny).prepare_qat(&recipe).unwrap().convert().is_err());
    for held in [[0.; 4], [1e-9, 1., 0., 1e-9]] {
        assert!(layer(held).quantize(&recipe).is_ok());
    }
}
