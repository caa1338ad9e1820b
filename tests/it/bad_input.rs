//! Bad input gives a typed error that says what was expected and what came.

use burn::{
    module::{Lora, Param},
    nn::{BatchNormConfig, EmbeddingConfig, Linear, LinearConfig},
    prelude::*,
};
use burn_cubequant::{BackendKind, Budget, Error, Layout, Params, Scales, cubequant, prelude::*};
use rstest_reuse::apply;

#[cfg(feature = "cube")]
use crate::common::cube_backends;
use crate::common::{backends, device, random, recipe, scheme, tensor, values};

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T, Error>, message: &str) {
    assert_eq!(result.unwrap_err().to_string(), message);
}

#[apply(backends)]
fn bad_parameters_and_shapes_are_named(backend: &str) {
    let device = &device(backend);
    let input = random(0, [2, 8], device);
    let scales = |params| Scales::new(&scheme("uint4-channel"), [2, 8], &params, device);
    let error = scales(Params::new([1.0, f32::NAN])).unwrap_err();
    assert!(matches!(error, Error::Kernel(cubequant::Error::Scale { index: 1, .. })));
    assert_says(scales(Params::new([1.0])), "scales: expected 2 elements, got 1");
    assert_says(
        scales(Params::new([1.0; 2]).with_zero_points([0, 16])),
        "zero_points[1]: expected a value from 0 to 15, got 16",
    );
    assert_says(
        input.clone().transpose().quantize_with(&scales(Params::new([1.0; 2])).unwrap()),
        "input: expected shape [2, 8], or another with [2, 1] blocks, got [8, 2]",
    );
    assert_says(
        input.clone().fake_quantize(&scheme("int8-axis2")),
        "scheme `int8-axis2` needs a tensor with an axis 2, got shape [2, 8]",
    );
    assert_says(
        Scales::from_range(&scheme("uint4-channel"), [2, 8], input.clone(), input.clone()),
        "min: expected 2 elements, got 16",
    );
    let packed = input.clone().quantize_to(&scheme("int4-g3")).unwrap();
    assert_says(
        input.transpose().matmul_packed(&packed),
        "input: expected shape [.., 8] for a weight of 2 outputs by 8 inputs, got [8, 2]",
    );
    assert_says(
        PackedTensor::<3>::from_host(packed.to_host().unwrap(), device),
        "packed tensor: expected shape of rank 3, got [2, 8]",
    );
    assert!(matches!(
        packed.slice([0..2, 1..8]),
        Err(Error::Kernel(cubequant::Error::View { .. }))
    ));
    assert!(matches!(packed.reshape([16]), Err(Error::Kernel(cubequant::Error::View { .. }))));
}

#[cfg(feature = "flex")]
#[test]
fn flex_refuses_a_row_that_is_not_there_and_burns_own_quantized_type() {
    let device = &device("flex");
    let packed = random(0, [2, 8], device).quantize_to(&scheme("int8")).unwrap();
    assert_says(
        packed.gather(Tensor::from_data([0, 2], device)),
        "indices[1]: expected a value from 0 to 1, got 2",
    );
    let quantized = random(0, [2, 8], device).quantize_dynamic(&Default::default());
    let error = quantized.quantize_to(&scheme("int8")).unwrap_err();
    assert!(matches!(
        error,
        Error::Kernel(cubequant::Error::UnsupportedType { tensor: "input", .. })
    ));
}

#[cfg(feature = "cube")]
#[apply(cube_backends)]
fn other_backends_give_nan_for_a_row_that_is_not_there(backend: &str) {
    let device = &device(backend);
    let packed = random(0, [4, 4], device).quantize_to(&scheme("int8")).unwrap();
    for table in [packed.clone(), packed.transpose()] {
        let rows = values(table.gather(Tensor::from_data([-1, 3, 4], device)).unwrap());
        let are_nan = Vec::from_iter(rows.into_iter().map(f32::is_nan));
        assert_eq!(are_nan, [[true; 4], [false; 4], [true; 4]].concat());
    }
}

#[cfg(all(feature = "flex", feature = "wgpu"))]
#[test]
fn operands_must_share_a_device() {
    let packed = random(0, [2, 8], &device("flex")).quantize_to(&scheme("int8")).unwrap();
    let error = random(0, [2, 8], &device("wgpu")).matmul_packed(&packed).unwrap_err();
    assert!(matches!(error, Error::WrongDevice { tensor: "input", .. }));
}

#[test]
fn an_unknown_backend_is_named() {
    assert_eq!(" WGPU".parse(), Ok(BackendKind::Wgpu));
    assert_says(
        "tpu".parse::<BackendKind>(),
        "backend `tpu` is not available: expected `flex`, `wgpu`, `cuda` or `cpu`",
    );
}

/// Runs itself again with every Vulkan driver and CUDA device hidden.
#[cfg(all(target_os = "linux", feature = "flex"))]
#[test]
fn a_machine_with_no_adapter_gives_an_error_and_chooses_flex() {
    const NO_DRIVER: &str = "no-driver.json";
    if std::env::var("VK_ICD_FILENAMES").is_ok_and(|files| files == NO_DRIVER) {
        for backend in [BackendKind::Wgpu, BackendKind::Cuda] {
            assert!(matches!(backend.device(), Err(Error::Unavailable { .. })), "{backend}");
        }
        return assert_eq!(BackendKind::best(), BackendKind::Flex);
    }
    let child = std::process::Command::new(std::env::current_exe().unwrap())
        .arg("a_machine_with_no_adapter")
        .envs(
            ["VK_ICD_FILENAMES", "VK_DRIVER_FILES", "__EGL_VENDOR_LIBRARY_FILENAMES"]
                .map(|name| (name, NO_DRIVER)),
        )
        .env("CUDA_VISIBLE_DEVICES", "")
        .output()
        .unwrap();
    let output = String::from_utf8_lossy(&child.stdout);
    assert!(output.contains("ok. 1 passed"), "{output}");
}

#[apply(backends)]
fn a_bad_weight_is_named_and_the_model_comes_back_whole(backend: &str) {
    let device = &device(backend);
    let layer = |values: &[f32]| Linear {
        weight: Param::from_tensor(tensor(values, [2, 1], device)),
        bias: None,
    };
    for bad in [f32::NAN, f32::INFINITY] {
        let rejected =
            vec![layer(&[0.3, 7.]), layer(&[1., bad])].quantize(&recipe("int4")).unwrap_err();
        assert_eq!(
            rejected.to_string(),
            "weight `1.weight`: expected finite values, got NaN or an infinity"
        );
        assert_eq!(values(rejected.model[0].weight.val()), [0.3, 7.]);
    }
    let rejected = layer(&[1., 2.]).quantize(&recipe("int4-axis2")).unwrap_err();
    assert!(
        rejected.to_string().starts_with("weight `weight`: scheme `int4-axis2` needs"),
        "{rejected}"
    );
}

#[apply(backends)]
fn a_packed_weight_is_not_quantized_again(backend: &str) {
    let model = vec![
        LinearConfig::new(8, 4).init(&device(backend)),
        LinearConfig::new(8, 4).init(&device(backend)),
    ];
    let (model, _) = model.quantize(&recipe("int8").skip("1")).unwrap();
    let rejected = model.quantize(&recipe("int4")).unwrap_err();
    assert!(
        rejected
            .to_string()
            .starts_with("weight `0.weight`: expected a plain weight, got a `quantized` one")
    );
    let (model, report) = rejected.model.quantize(&recipe("int4").skip("0")).unwrap();
    assert_eq!((report.weights.len(), model.packed_usage().len()), (1, 2));
}

/// 130 MiB as floats, which is past software Vulkan's largest buffer, and 8 MiB packed.
#[cfg(feature = "cube")]
#[apply(cube_backends)]
fn a_weight_past_the_largest_buffer_works_packed_and_is_not_decoded(backend: &str) {
    let (device, [rows, cols]) = (&device(backend), [8192, 4160]);
    let layout = Layout::new(&scheme("int2"), &[rows, cols]).unwrap();
    // Each field is 3, which is the code 1.
    let codes = vec![u32::MAX; layout.code_words()];
    let params = Params::new([1.0]).pack(&layout).unwrap();
    let packed = cubequant::Packed::from_words(layout, codes, params).unwrap();
    let weight = PackedTensor::<2>::from_host(packed, device).unwrap();
    let ones = |count| Tensor::<2>::ones([1, count], device);
    assert_eq!(values(ones(cols).matmul_packed(&weight).unwrap()), vec![4160.; rows]);
    assert_eq!(values(weight.gather(Tensor::from_data([8191], device)).unwrap()), vec![1.; cols]);
    match weight.dequantize() {
        Ok(floats) => assert_eq!(values(floats.slice(s![8191.., ..])), vec![1.; cols]),
        Err(refused) => {
            for error in [refused, ones(rows).matmul_packed(&weight.transpose()).unwrap_err()] {
                assert!(
                    matches!(error, Error::Kernel(cubequant::Error::TooLarge { .. })),
                    "{error}"
                );
            }
        }
    }
}

#[apply(backends)]
fn an_embedding_takes_sequences_of_no_tokens(backend: &str) {
    let device = &device(backend);
    let (layer, _) = EmbeddingConfig::new(5, 8).init(device).quantize(&recipe("int4")).unwrap();
    let hidden = layer.qforward(Tensor::zeros([2, 0], device));
    assert_eq!((hidden.dims(), layer.qlogits(hidden).dims()), ([2, 0, 8], [2, 0, 5]));
}

#[cfg(feature = "flex")]
#[test]
fn what_would_make_burn_panic_is_refused() {
    let device = &device("flex");
    let burns = random(0, [4, 4], device).quantize_dynamic(&Default::default());
    let error = Budget::bits(8.0).scheme(burns.clone()).unwrap_err();
    assert!(matches!(error, Error::Kernel(cubequant::Error::UnsupportedType { .. })), "{error}");
    let layer = Linear { weight: Param::initialized(Default::default(), burns), bias: None };
    let error = layer.fold_batch_norm(&BatchNormConfig::new(4).init(device)).unwrap_err();
    assert!(error.to_string().starts_with("folding: expected a float weight"), "{error}");

    let (layer, _) = LinearConfig::new(4, 4).init(device).quantize(&recipe("int4")).unwrap();
    let mut lora = Lora::new(2, 1.0);
    lora.init_std = Some(f64::NAN);
    let error = layer.add_adapters(&lora).map_err(Error::from);
    assert_says(error, "LoRA: expected a finite `init_std`, got NaN");

    let error = Layout::new(&scheme("q4_k"), &[1 << 58, 1]).unwrap().ggml_bytes().unwrap_err();
    assert!(matches!(error, cubequant::Error::TooLarge { .. }), "{error}");
}
