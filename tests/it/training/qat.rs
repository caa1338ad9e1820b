//! Preparing, training and converting a model.

use burn::{
    module::{Param, RunningState},
    nn::{
        BatchNormConfig, EmbeddingConfig, Initializer, Linear, LinearConfig,
        conv::{Conv2dConfig, ConvTranspose1dConfig},
        transformer::{TransformerEncoderConfig, TransformerEncoderInput},
    },
    optim::{GradientsParams, SgdConfig},
    prelude::*,
};
use burn_cubequant::{Error, cubequant::testing, prelude::*};
use rstest_reuse::apply;

use super::{Net, images, seeded, stateful_recipe};
use crate::common::{assert_close, device, random, recipe, scheme, slow_backends, tensor, values};

/// Two steps that pull each weight toward random values.
fn check_conversion<M: Module>(model: M, recipe: &Recipe, weights: impl Fn(&M) -> Tensor<1>) {
    let (mut model, mut optimizer) =
        (seeded(model).prepare_qat(recipe).unwrap(), SgdConfig::new().init());
    let before = values(weights(&model));
    for _ in 0..2 {
        let trained = weights(&model);
        let loss = (random(7, trained.dims(), &trained.device()) - trained).square().sum();
        let grads = GradientsParams::from_grads(loss.backward(), &model);
        model = optimizer.step(0.02, model, grads);
    }
    let trained = values(weights(&model));
    assert!(trained != before, "{recipe:?} did not train");
    assert!(values(weights(&model.convert().unwrap().0)) == trained, "{recipe:?}");
}

#[test]
fn every_format_converts_to_the_weights_that_training_saw() {
    let device = &device("flex").autodiff();
    for scheme in testing::schemes() {
        let plain = Recipe::uniform(scheme.literally());
        let learned = [Learned::Scale, Learned::ScaleAndZeroPoint, Learned::Clipping]
            .map(|learned| plain.clone().learn(learned));
        for recipe in learned.iter().chain([&plain]) {
            check_conversion(LinearConfig::new(320, 6).init(device), recipe, |layer| {
                layer.weight.val().reshape([-1])
            });
        }
    }
}

#[apply(slow_backends)]
fn every_kind_of_layer_converts_to_the_weights_that_training_saw(backend: &str) {
    let device = &device(backend).autodiff().gradient_checkpointing();
    for recipe in [
        recipe("int4-g16"),
        recipe("uint3-g16").learn(Learned::Clipping),
        recipe("q4_0").learn(Learned::Scale),
    ] {
        let model = (
            LinearConfig::new(48, 8).init(device),
            EmbeddingConfig::new(8, 48).init(device),
            Conv2dConfig::new([3, 8], [4, 4]).init(device),
            ConvTranspose1dConfig::new([16, 8], 3).init(device),
        );
        check_conversion(model, &recipe, |(linear, embedding, conv, transposed)| {
            let matrices =
                [linear.weight.val(), embedding.weight.val()].map(|weight| weight.reshape([-1]));
            Tensor::cat(
                [
                    matrices,
                    [conv.weight.val().reshape([-1]), transposed.weight.val().reshape([-1])],
                ]
                .concat(),
                0,
            )
        });
    }
}

#[apply(slow_backends)]
fn a_trained_model_improves_and_converts_to_the_same_outputs(backend: &str) {
    let (plain, device) = (&device(backend), &device(backend).autodiff());
    let model = Net::new(device).prepare_qat(&stateful_recipe()).unwrap();
    let loss = |model: &Net| values(model.valid().loss(images(99, plain)))[0];
    let (before, model) = (loss(&model), model.trained(30).valid());
    assert!(loss(&model) < 0.7 * before, "{} after {before}", loss(&model));
    let (converted, report) = model.clone().convert().unwrap();
    assert_eq!(report.weights.len(), 2);
    assert_close(converted.forward(images(98, plain)), model.forward(images(98, plain)));
}

#[test]
fn a_stock_transformer_trains_every_parameter_with_no_edit() {
    let device = &device("flex").autodiff();
    let float = TransformerEncoderConfig::new(32, 64, 2, 1).with_dropout(0.0).init(device);
    let run = |model: &burn::nn::transformer::TransformerEncoder| {
        let output = model.forward(TransformerEncoderInput::new(random(0, [2, 3, 32], device)));
        (
            values(output.clone()),
            GradientsParams::from_grads(output.square().sum().backward(), model).len(),
        )
    };
    let prepared = float.clone().prepare_qat(&recipe("int3-g16").learn(Learned::Scale)).unwrap();
    let ((float_output, float_count), (output, count)) = (run(&float), run(&prepared));
    assert_eq!(count, float_count + 6);
    assert_ne!(output, float_output);
    assert_eq!(run(&prepared.set_fake_quant(false)).0, float_output);
}

#[test]
fn what_cannot_be_trained_or_converted_is_named_and_comes_back() {
    let device = &device("flex");
    let layer = |values: &[f32], shape| Linear {
        weight: Param::from_tensor(tensor(values, shape, device)),
        bias: None,
    };
    let rejected =
        vec![layer(&[1.], [1, 1]), layer(&[], [0, 3])].prepare_qat(&recipe("int4")).unwrap_err();
    assert_eq!(
        rejected.to_string(),
        "weight `1.weight`: expected at least one value, got shape [0, 3]"
    );

    let prepared = layer(&[1., 0.3], [2, 1]).prepare_qat(&recipe("int2")).unwrap();
    let rejected = prepared.prepare_qat(&recipe("int4")).unwrap_err();
    assert!(
        matches!(&rejected.error, Error::Weight { cause, .. } if matches!(**cause, Error::Reparameterized { .. }))
    );
    assert_eq!(values(rejected.model.weight.val()), [1., 0.]);

    let rejected = Net::new(device).prepare_qat(&stateful_recipe()).unwrap().convert().unwrap_err();
    assert!(
        rejected
            .to_string()
            .starts_with("quantizer `conv.weight.quantized.input`: expected a range"),
        "{rejected}"
    );
}

#[apply(slow_backends)]
fn a_batch_norm_folds_into_the_layer_before_it(backend: &str) {
    let (plain, device) = (&device(backend), &device(backend).autodiff());
    let mut norm = seeded(BatchNormConfig::new(4).with_epsilon(0.1).init(device));
    norm.running_var = RunningState::new(tensor(&[0., 0.5, 2., 9.], [4], device));

    let conv = seeded(Conv2dConfig::new([2, 4], [3, 3]).with_bias(false).init(device));
    let expected = norm.valid().forward(conv.valid().forward(images(0, plain)));
    let folded = conv.fold_batch_norm(&norm).unwrap();
    assert_close(folded.valid().forward(images(0, plain)), expected);
    assert_eq!(
        GradientsParams::from_grads(folded.forward(images(0, device)).sum().backward(), &folded)
            .len(),
        2
    );

    let (linear, input) = (seeded(LinearConfig::new(5, 4).init(plain)), random(0, [3, 5], plain));
    let expected = norm.valid().forward(linear.forward(input.clone()));
    assert_close(linear.fold_batch_norm(&norm).unwrap().forward(input), expected);

    let rejected = LinearConfig::new(4, 5).init(plain).fold_batch_norm(&norm).unwrap_err();
    assert_eq!(rejected.to_string(), "batch norm: expected 5 elements, got 4");
}

#[test]
fn a_weight_that_starts_as_zeros_learns() {
    let device = &device("flex").autodiff();
    for name in ["int4-g16", "uint4-g16", "nf4-g16", "q4_k"] {
        let layer = LinearConfig::new(32, 2).with_initializer(Initializer::Zeros).init(device);
        let mut layer = layer.prepare_qat(&recipe(name).learn(Learned::Clipping)).unwrap();
        let target = random(0, [32, 2], device) * 0.04;
        for _ in 0..10 {
            let grads = (layer.weight.val() - target.clone()).square().sum().backward();
            let grads = GradientsParams::from_grads(grads, &layer);
            layer = SgdConfig::new().init().step(0.1, layer, grads);
        }
        let error = values((layer.weight.val() - target).abs().max())[0];
        assert!(error < 0.015, "{name}: {error}");
    }
}

#[test]
fn a_frozen_layer_starts_with_the_others() {
    let layer = seeded(LinearConfig::new(8, 2).init(&device("flex").autodiff()));
    let float = values(layer.weight.val());
    let layer = layer.prepare_qat(&recipe("int2").start_after(1)).unwrap().freeze();
    assert_eq!(values(layer.weight.val()), float);
    assert_ne!(values(layer.weight.val()), float);
}

#[test]
fn quantizing_one_layer_leaves_another_in_training() {
    let device = &device("flex").autodiff();
    let observed = ActivationQuant::observed(scheme("uint4"), Observer::MinMax);
    let head = Recipe::none().with("head", scheme("int4")).inputs("head", observed);
    let model = Net::new(device).prepare_qat(&head).unwrap();
    let (model, _) = model.quantize(&Recipe::none().with("conv", scheme("int8"))).unwrap();
    let (model, _) = model.trained(2).convert().unwrap();
    assert_eq!(model.packed_usage().len(), 2);

    let calibrated = model.calibrate(&Calibration::new([images(0, device)], Net::forward));
    assert!(
        calibrated
            .unwrap_err()
            .to_string()
            .starts_with("calibration: expected an observer that can move")
    );
    assert!(model.convert().unwrap_err().to_string().ends_with("got nothing to convert"));
}
