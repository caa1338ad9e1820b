//! The formats in models, and beside Burn's own quantized tensors.

use burn::{
    nn::LinearConfig,
    prelude::*,
    tensor::quantization::{QuantScheme, QuantValue, ScaleDtype},
};
use burn_cubequant::{cubequant::testing, prelude::*};
use rstest_reuse::apply;

use crate::common::{
    assert_close, backends, decoded, device, random, recipe, scheme, tensor, tuning_backends,
    values,
};

/// Compiling is slow, and the kernels' own tests take every format to every device.
fn schemes(backend: &str) -> impl Iterator<Item = Scheme> {
    testing::schemes().into_iter().step_by(if backend == "flex" { 1 } else { 6 })
}

#[apply(tuning_backends)]
fn every_format_works_in_a_recipe(backend: &str) {
    let device = &device(backend);
    let (layer, input) =
        (LinearConfig::new(576, 8).with_bias(false).init(device), random(0, [1, 576], device));
    for scheme in schemes(backend) {
        let weight = layer.weight.val().transpose().fake_quantize(&scheme).unwrap();
        let (packed, report) =
            layer.clone().quantize(&Recipe::uniform(scheme.literally())).unwrap();
        assert_close(packed.forward(input.clone()), input.clone().matmul(weight.transpose()));
        assert!((1e-5..0.75).contains(&report.weights[0].error), "{scheme}: {report}");
    }
}

#[apply(backends)]
fn the_report_says_what_became_of_a_short_block(backend: &str) {
    let layer = LinearConfig::new(576, 8).init(&device(backend));
    let (_, report) = layer.clone().quantize(&recipe("q4_k")).unwrap();
    let note = "In 1 of 1 weights, 576 inputs in blocks of 256 end in a short block of 64, kept in \
                the same scheme with no padding.\n";
    assert!(report.to_string().ends_with(note), "{report}");
    assert_eq!(layer.quantize(&recipe("q4_0")).unwrap().1.weights[0].note, None);
}

#[apply(backends)]
fn zeros_come_back_as_zeros_with_finite_scales(backend: &str) {
    let zeros = Tensor::<2>::zeros([1, 256], &device(backend));
    for scheme in schemes(backend) {
        let packed = zeros.clone().quantize_to(&scheme).unwrap();
        let params = packed.to_host().unwrap().params();
        assert!(
            [params.scales, params.outer_scales].concat().iter().all(|scale| scale.is_finite()),
            "{scheme}"
        );
        assert_eq!(decoded(&packed), [0.0; 256], "{scheme}");
    }
}

#[apply(backends)]
fn burns_quantized_tensors_convert_both_ways(backend: &str) {
    let device = &device(backend);
    let mut x = values(random(1, [4, 64], device));
    x[..64].fill(0.0);
    let x = tensor(&x, [4, 64], device);
    for value in
        [QuantValue::Q8S, QuantValue::Q8F, QuantValue::Q4S, QuantValue::Q4F, QuantValue::Q2S]
    {
        let plain = QuantScheme::default().with_value(value);
        for native in [plain.per_tensor(ScaleDtype::F32), plain.per_block([32], ScaleDtype::F32)] {
            let theirs = x.clone().quantize_dynamic(&native);
            let ours = PackedTensor::from_burn_quantized(theirs.clone()).unwrap();
            assert_eq!(decoded(&ours), values(theirs.clone().dequantize()), "{native:?}");
            assert_eq!(
                values(ours.to_burn_quantized().unwrap().dequantize()),
                decoded(&ours),
                "{native:?}"
            );
            let turned = theirs.transpose();
            let ours = PackedTensor::from_burn_quantized(turned.clone()).unwrap();
            assert_eq!(decoded(&ours), values(turned.dequantize()), "{native:?}");
        }
    }
}

#[apply(backends)]
fn a_scheme_becomes_burns_or_says_why_not(backend: &str) {
    let x = random(2, [4, 64], &device(backend));
    let convert = |name: &str| {
        let packed = x.clone().quantize_to(&scheme(name)).unwrap();
        packed.to_burn_quantized().map(|theirs| {
            assert_eq!(
                decoded(&PackedTensor::from_burn_quantized(theirs.clone()).unwrap()),
                decoded(&packed)
            );
            assert_close(theirs.dequantize(), packed.dequantize().unwrap());
        })
    };
    for name in ["int8", "int4-channel", "int2-2x16-f32", "ternary"] {
        convert(name).unwrap();
    }
    // These need a type that not every backend has.
    for name in ["int4-g32", "q8_0", "int8-g32-e8m0", "int4-g16-e4m3", "e4m3", "mxfp4", "nvfp4"] {
        let message = convert(name).err().map(|error| error.to_string());
        assert!(
            message.as_ref().is_none_or(|m| m.contains("backend") || m.contains("lacks")),
            "{message:?}"
        );
    }
    for (name, reason) in [
        ("uint4-g32", "no zero points"),
        ("int3", "only 2, 4 and 8-bit"),
        ("nf4", "only 2, 4 and 8-bit"),
        ("q4_0", "no negative scales"),
        ("int8-g48", "no short blocks"),
    ] {
        let message = convert(name).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
    let message = PackedTensor::from_burn_quantized(x).unwrap_err().to_string();
    assert_eq!(message, "tensor: expected a quantized tensor, got f32");
}
