//! Scalings and rotations leave the function as it is, and make it easier to quantize.

use burn::{module::Lora, nn::Linear, prelude::*};
use burn_cubequant::{Checkpoint, Fold, Hadamard, SmoothQuant, Stored, prelude::*};
use rstest_reuse::apply;

use super::{Block, Net, WIDTH, calibration, distance, inputs, linear};
use crate::common::{assert_close, device, random, recipe, scheme, slow_backends, tensor, values};

fn folded(recipe: Recipe) -> Recipe {
    recipe.fold(Fold::new("norm", &["gate", "up"])).fold(Fold::new("up", &["down"]))
}

fn transformed(model: &impl Module) -> usize {
    let file = Checkpoint::from_model(model, &Default::default()).unwrap();
    file.tensors()
        .filter(|info| matches!(file.read(&info.name), Ok(Stored::Transformed { .. })))
        .count()
}

/// At 16 bits the rounding is too fine to hide a change.
#[apply(slow_backends)]
fn the_function_stays_the_same(backend: &str) {
    let device = &device(backend);
    let expected = Net::new(device).output(Linear::forward);
    let start = |step: Step| recipe("int16-channel").step(step);
    let (smooth, rotate) = (
        Step::SmoothQuant(SmoothQuant::default()),
        Step::Hadamard(Hadamard::default().block_size(8)),
    );
    for (recipe, at_run_time) in [
        (start(rotate.clone()), 7),
        (start(smooth.clone()), 7),
        (folded(start(smooth.clone())), 1),
        (folded(start(smooth).skip("gate")).folded_only(), 0),
        (folded(start(Step::Awq(Default::default())).step(rotate)), 7),
    ] {
        let model = Net::quantized(&recipe, Linear::qforward, device);
        assert_eq!(transformed(&model), at_run_time);
        for call in [Linear::forward, Linear::qforward] {
            assert!(distance(model.output(call), expected.clone()) < 2e-3, "{recipe:?}");
        }
        let is_folded = values(model.blocks[0].norm.gamma.val()) != [1.0; WIDTH];
        assert_eq!(is_folded, serde_json::json!(recipe)["folds"].is_array());
    }
}

#[apply(slow_backends)]
fn a_rotation_folds_into_the_linear_before_it(backend: &str) {
    let device = &device(backend);
    let first = linear(tensor(&[1., 0., 0., 0., 0., 0., 0., 0.], [4, 2], device));
    let model = (first, linear(tensor(&[8., 0., 0., 0.], [1, 4], device)));
    let step = Step::Hadamard(Hadamard::default().folds(vec![Fold::new("0", &["1"])]));
    let (model, _) = model.quantize(&recipe("int2").skip("0").step(step)).unwrap();
    assert_eq!(values(model.0.weight.val()), [0.5, 0.5, 0.5, 0.5, 0., 0., 0., 0.]);
    assert_eq!((values(model.1.weight.val()), transformed(&model)), (vec![4.; 4], 0));
}

#[test]
fn a_folded_rotation_takes_the_bias_along() {
    let device = &device("flex");
    let Block { up, down, .. } = Net::new(device).blocks.remove(0);
    let run =
        |model: &[Linear; 2]| model[1].forward(model[0].forward(random(0, [8, WIDTH], device)));
    let step = Step::Hadamard(Hadamard::default().folds(vec![Fold::new("0", &["1"])]));
    let floats = [up, down];
    let (model, _) =
        floats.clone().quantize(&recipe("int16-channel").skip("0").step(step)).unwrap();
    assert!(distance(model[0].weight.val(), floats[0].weight.val()) > 0.5);
    assert!(distance(run(&model), run(&floats)) < 2e-3);
}

#[apply(slow_backends)]
fn scaling_spares_the_large_inputs(backend: &str) {
    let device = &device(backend);
    let (layer, input) = (linear(random(0, [32, 64], device)), inputs(9, [64, 64], device));
    let data = Calibration::new([inputs(0, [256, 64], device)], Linear::qforward);
    let run = |recipe: &Recipe| {
        let (packed, _) = layer.clone().quantize_calibrated(recipe, &data).unwrap();
        (
            distance(packed.qforward(input.clone()), layer.forward(input.clone())),
            packed.packed_usage()["weight"].integer,
        )
    };
    let weights = recipe("int4-channel");
    assert!(run(&weights.clone().step(Step::Awq)).0 < 0.8 * run(&weights).0);

    let both = recipe("int8-channel")
        .inputs("*", ActivationQuant::observed(scheme("int8"), Observer::MinMax));
    let (smoothed, in_integers) =
        run(&both.clone().step(Step::SmoothQuant(SmoothQuant::default())));
    assert!(smoothed < 0.6 * run(&both).0 && in_integers == 1);
}

#[apply(slow_backends)]
fn a_transform_is_saved_decoded_and_moved(backend: &str) {
    let (flex, device) = (&device("flex"), &device(backend));
    let recipe = recipe("uint4-g16").step(Step::Awq).step(Step::Hadamard(Hadamard::default()));
    let (model, report) = Net::new(device)
        .quantize_calibrated(&recipe, &calibration(Linear::qforward, device))
        .unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    model.save_quantized(&path).unwrap();
    let loaded = Net::new(device).load_quantized(&path).unwrap();
    // Burn fuses a first pass otherwise than later ones, which changes the last bits.
    _ = values(model.output(Linear::qforward));
    assert_eq!(values(loaded.output(Linear::qforward)), values(model.output(Linear::qforward)));

    let file = Checkpoint::open(&path).unwrap();
    assert_eq!(file.tensors().map(|info| info.bytes).sum::<usize>(), report.bytes());
    assert_eq!(file.recipe(), Some(&recipe));
    let floats = file.dequantize(burn::tensor::FloatDType::F32).unwrap();
    let floats = floats.load(Net::new(flex), &Default::default()).unwrap();
    assert_close(floats.output(Linear::forward), model.output(Linear::qforward));
    assert_close(loaded.move_to(flex).output(Linear::qforward), model.output(Linear::qforward));
    let error = model.save_quantized(folder.path().join("model.gguf")).unwrap_err().to_string();
    assert!(error.contains("folded_only"), "{error}");
}

#[test]
fn an_adapter_works_over_a_transform() {
    use burn::optim::{GradientsParams, SgdConfig};

    let device = &device("flex").autodiff();
    let recipe = recipe("int8-channel")
        .step(Step::SmoothQuant(SmoothQuant::default()))
        .step(Step::Hadamard(Hadamard::default()));
    let input = inputs(0, [16, 32], device);
    let data = Calibration::new([input.clone()], Linear::qforward);
    let (base, _) = linear(random(0, [8, 32], device)).quantize_calibrated(&recipe, &data).unwrap();
    let layer = base.clone().add_adapters(&Lora::new(2, 2.0)).unwrap();
    let grads =
        GradientsParams::from_grads(layer.qforward(input.clone()).mean().backward(), &layer);
    let layer = SgdConfig::new().init().step(20.0, layer, grads);
    let expected = layer.forward(input.clone());
    assert!(distance(base.qforward(input.clone()), expected.clone()) > 0.05);
    assert_close(layer.qforward(input.clone()), expected.clone());
    assert!(distance(layer.merge_adapters().unwrap().qforward(input), expected) < 0.02);
}

/// The branch adds about 1% to the stream, so the output hardly shows what happens to it.
#[rstest::rstest]
fn a_wrong_fold_is_refused_where_a_residual_hides_it(
    #[values(Linear::forward, Linear::qforward)] call: super::Call,
    #[values(0., 1.)] added_to_gain: f32,
) {
    use burn::{module::Param, tensor::DType};

    #[derive(Module, Debug)]
    struct Norm {
        weight: Param<Tensor<1>>,
    }

    let device = &device("flex");
    let narrow = |values: Tensor<2>| values.cast(DType::BF16);
    let norm =
        Norm { weight: Param::from_tensor(Tensor::full([WIDTH], 0.5, (device, DType::BF16))) };
    let layer = linear(narrow(random(0, [WIDTH, WIDTH], device) * 0.003));
    let batches = (0..2).map(|seed| narrow(inputs(seed, [128, WIDTH], device)));
    let data = Calibration::new(batches, |(norm, layer): &(Norm, Linear), stream: Tensor<2>| {
        stream.clone() + call(layer, stream * (norm.weight.val() + added_to_gain).unsqueeze())
    });
    let recipe = recipe("int4-g32").step(Step::Awq).fold(Fold::new("0", &["1"]));
    match (norm, layer).quantize_calibrated(&recipe, &data.features()) {
        Ok(_) => assert_eq!(added_to_gain, 0.),
        Err(error) => {
            assert!(error.to_string().starts_with("weight `1.weight`: folding"), "{error}");
            assert_eq!(added_to_gain, 1.);
        }
    }
}
