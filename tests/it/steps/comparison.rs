//! Comparing a quantized model with its float one.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use burn::{
    module::Param,
    nn::{Embedding, Linear},
    prelude::*,
};
use burn_cubequant::{Fold, prelude::*};
use rstest_reuse::apply;

use super::{Call, Net, WIDTH, calibration, distance, inputs, linear};
use crate::common::{backends, device, random, recipe, scheme, tensor};

#[track_caller]
fn assert_near(actual: Option<f64>, expected: f64) {
    assert!((actual.unwrap() - expected).abs() < 1e-3 * expected.abs(), "{actual:?} {expected}");
}

/// A model is one vector that it adds to its input, so that no test waits for a matmul to be tuned.
fn shifted(shift: [f32; 2], device: &Device) -> Param<Tensor<1>> {
    Param::from_tensor(tensor(&shift, [2], device))
}

fn rows(device: &Device) -> Calibration<'static, Param<Tensor<1>>> {
    let batches = [tensor(&[1., 0.], [1, 2], device), tensor(&[0., 2., 3., 0.], [2, 2], device)];
    let run = |shift: &Param<Tensor<1>>, batch: Tensor<2>| batch + shift.val().unsqueeze();
    Calibration::new(batches, run)
}

#[apply(backends)]
fn the_figures_are_those_of_their_definitions(backend: &str) {
    let device = &device(backend);
    let (float, other) = (shifted([0., 0.], device), shifted([0., 1.5], device));
    let logits = other.compare(&float, &rows(device)).unwrap();
    let first = |gap: f64| 1.0 / (1.0 + (-gap).exp());
    let kl = |gap: f64| {
        let (p, q) = (first(gap), first(gap - 1.5));
        p * (p / q).ln() + (1.0 - p) * ((1.0 - p) / (1.0 - q)).ln()
    };
    assert_near(logits.kl, (kl(1.0) + kl(-2.0) + kl(3.0)) / 3.0);
    assert_near(logits.top1_agreement, 2.0 / 3.0);
    assert_eq!((logits.rows, logits.cosine), (3, None));

    let features = other.compare(&float, &rows(device).features()).unwrap();
    assert_near(features.cosine, (1.0 / 3.25f64.sqrt() + 1.0 + 3.0 / 11.25f64.sqrt()) / 3.0);
    assert_near(features.relative_error, (6.75f64 / 14.0).sqrt());
    assert_near(features.unexplained_variance, 6.75 / (14.0 - 20.0 / 3.0));
    assert_eq!(features.kl, None);
}

#[test]
fn a_layers_cost_is_what_quantizing_it_alone_loses() {
    let device = &device("flex");
    let float = Net::new(device);
    let mixed = recipe("int8-channel").with("blocks.1.up", scheme("int2-channel"));
    let (model, _) = float.clone().quantize(&mixed).unwrap();
    for call in [Linear::qforward as Call, Linear::forward] {
        let comparison = model.compare(&float, &calibration(call, device)).unwrap();
        assert_eq!(comparison.costliest.len(), 7);
        assert_eq!(comparison.costliest[0].weights, ["blocks.1.up.weight"]);
        let all = Tensor::cat((0..4).map(|seed| inputs(seed, [128, WIDTH], device)).collect(), 0);
        for layer in &comparison.costliest {
            let alone = Recipe::none().with(&layer.weights[0][..], scheme(&layer.scheme));
            let (alone, _) = float.clone().quantize(&alone).unwrap();
            let loss = distance(alone.run(all.clone(), call), float.run(all.clone(), call));
            assert_near(Some(layer.loss), loss.into());
        }
    }
}

#[test]
fn quantized_activations_count_toward_their_layer() {
    let device = &device("flex");
    let coarse =
        recipe("int8-channel").inputs("blocks.0.down", ActivationQuant::dynamic(scheme("int2")));
    let (model, _) = Net::new(device).quantize(&coarse).unwrap();
    let comparison =
        model.compare(&Net::new(device), &calibration(Linear::qforward, device)).unwrap();
    assert_eq!(comparison.costliest[0].scheme, "int8-channel, input int2");
}

#[test]
fn layers_that_share_a_fold_are_measured_together() {
    let device = &device("flex");
    let data = calibration(Linear::qforward, device);
    let folded =
        recipe("int8-channel").step(Step::SmoothQuant).fold(Fold::new("norm", &["gate", "up"]));
    let (model, _) = Net::new(device).quantize_calibrated(&folded, &data).unwrap();
    let layers = model.compare(&Net::new(device), &data).unwrap().costliest;
    assert!(
        layers.iter().any(|layer| layer.weights == ["blocks.0.gate.weight", "blocks.0.up.weight"])
    );
    assert!(layers[0].loss < 0.02, "{layers:?}");
}

#[test]
fn a_ruined_model_says_so_first() {
    let device = &device("flex");
    let (float, data) = (Net::new(device), calibration(Linear::qforward, device));
    let compared = |name| float.clone().quantize(&recipe(name)).unwrap().0.compare(&float, &data);
    let (sound, ruined) = (compared("int8-channel").unwrap(), compared("int2").unwrap());
    assert!(!sound.is_ruined() && !sound.to_string().contains("RUINED"), "{sound}");
    assert!(ruined.is_ruined() && ruined.to_string().starts_with("RUINED"), "{ruined}");
    assert!(ruined.to_string().contains("\n  head.weight  "), "{ruined}");

    let broken = shifted([f32::NAN, 0.], device).compare(&shifted([0., 0.], device), &rows(device));
    assert!(broken.unwrap().to_string().starts_with("RUINED: the quantized model's output is not"));
}

/// Embeddings often share one large direction, so that any two have a high cosine.
#[test]
fn a_model_that_ignores_its_input_is_ruined_at_any_cosine() {
    let device = &device("flex");
    let float = linear(random(1, [8, WIDTH], device));
    let run = |layer: &Linear, batch| layer.forward(batch) + 20.0;
    let data = Calibration::new([random(2, [64, WIDTH], device)], run).features();
    let comparison = linear(Tensor::zeros([8, WIDTH], device)).compare(&float, &data).unwrap();
    assert!(comparison.cosine > Some(0.99) && comparison.is_ruined(), "{comparison}");
}

#[test]
fn a_deep_model_costs_about_one_pass_a_layer() {
    let (device, passes) = (&device("flex"), AtomicUsize::new(0));
    let float = Vec::from_iter((0..40).map(|seed| linear(random(seed, [8, 8], device) * 0.05)));
    let (model, _) = float.clone().quantize(&recipe("int8").with("27", scheme("int2"))).unwrap();
    let run = |layers: &Vec<Linear>, batch: Tensor<2>| {
        passes.fetch_add(1, Relaxed);
        layers.iter().fold(batch, |hidden, layer| hidden.clone() + layer.forward(hidden))
    };
    let data = Calibration::new((0..12).map(|seed| random(seed, [4, 8], device)), run);
    let layers = model.compare(&float, &data.features()).unwrap().costliest;
    assert_eq!((layers.len(), &layers[0].weights[0][..]), (10, "27.weight"));
    assert!(passes.into_inner() <= 2 * 12 + 40 + 80);
}

#[test]
fn masked_classes_are_fine_and_bad_input_is_refused() {
    let device = &device("flex");
    let masked = shifted([0., f32::NEG_INFINITY], device);
    assert_eq!(masked.compare(&masked, &rows(device)).unwrap().kl, Some(0.0));
    let error = masked.compare(&shifted([f32::NAN, 0.], device), &rows(device)).unwrap_err();
    assert_eq!(error, burn_cubequant::Error::NonFiniteActivations);

    let layer = |outputs| linear(random(0, [outputs, WIDTH], device));
    let (model, _) = layer(1).quantize(&recipe("int4")).unwrap();
    let data = Calibration::new([inputs(0, [4, WIDTH], device)], Linear::qforward);
    for (float, expected) in [(layer(1), "call `features`"), (layer(2), "[32, 2] for [32, 1]")] {
        let error = model.compare(&float, &data).unwrap_err();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[apply(backends)]
fn a_lone_layer_costs_what_its_model_loses(backend: &str) {
    let device = &device(backend);
    let float = Embedding { weight: Param::from_tensor(random(0, [4, WIDTH], device)) };
    let (model, report) = float.clone().quantize(&recipe("int4-g32")).unwrap();
    let all_rows = Tensor::<2, Int>::from_data([[0, 1, 2, 3]], device);
    let data = Calibration::new([all_rows], Embedding::forward).features();
    let comparison = model.compare(&float, &data).unwrap();
    assert_near(comparison.relative_error, report.weights[0].error);
    assert_near(Some(comparison.costliest[0].loss), report.weights[0].error);
}

#[test]
fn models_in_the_wrong_order_are_refused() {
    let device = &device("flex");
    let float = linear(random(0, [8, WIDTH], device));
    let (quantized, _) = float.clone().quantize(&recipe("uint4-g16")).unwrap();
    let data = Calibration::new([inputs(0, [4, WIDTH], device)], Linear::forward::<2>);
    let message = float.compare(&quantized, &data).unwrap_err().to_string();
    assert!(message.contains("the other way round"), "{message}");
}
