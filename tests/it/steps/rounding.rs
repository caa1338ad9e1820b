//! Clipping, HQQ and the steps that train.

use burn::{
    module::Param,
    nn::{Embedding, Linear},
    prelude::*,
};
use burn_cubequant::{
    Awq, ClipSearch, Descent, Gptq, Hadamard, Hqq, SmoothQuant, cubequant::testing, prelude::*,
};
use rstest_reuse::apply;

use super::{Net, calibration, distance, heavy_tailed, inputs, linear};
use crate::common::{backends, device, recipe, scheme, slow_backends, tensor, values};

fn decoded(weight: &Tensor<2>, recipe: &Recipe) -> Tensor<2> {
    linear(weight.clone()).quantize(recipe).unwrap().0.weight.val().transpose()
}

#[apply(backends)]
fn clipping_comes_near_the_best_scale_there_is(backend: &str) {
    let weight = heavy_tailed([4, 64], &device(backend));
    let squared = |row: &[f32], scale: f32| -> f32 {
        row.iter()
            .map(|value| ((value / scale).round().clamp(-3.0, 3.0) * scale - value).powi(2))
            .sum()
    };
    let best = |row: &[f32]| {
        let peak = row.iter().fold(0f32, |a, b| a.max(b.abs()));
        (1..1000).map(|at| squared(row, peak * at as f32 / 2000.0)).fold(f32::MAX, f32::min)
    };
    let least: f32 = values(weight.clone()).chunks(64).map(best).sum();
    let errors = decoded(&weight, &recipe("int3-channel").step(Step::Mse)) - weight;
    let ours: f32 = values(errors.square()).iter().sum();
    assert!(ours < 1.01 * least, "{ours} {least}");
}

#[test]
fn every_format_takes_every_step_and_gains_by_them() {
    let device = &device("flex");
    let weight = heavy_tailed([12, 288], device);
    let data =
        Calibration::new((0..2).map(|seed| inputs(seed, [300, 288], device)), Linear::qforward)
            .features();
    let output = |weight: Tensor<2>| inputs(9, [64, 288], device).matmul(weight.transpose());
    let schemes =
        testing::schemes().into_iter().chain(["uint4-5x7", "int4", "int4-axis1"].map(scheme));
    let scalings = [Step::Awq(Default::default()), Step::SmoothQuant(SmoothQuant::default())];
    for (scheme, scaling) in schemes.zip(scalings.into_iter().cycle()) {
        let nearest = decoded(&weight, &Recipe::uniform(scheme.literally()));
        let clipped = decoded(&weight, &Recipe::uniform(scheme.literally()).step(Step::Mse));
        let [before, after] =
            [&nearest, &clipped].map(|ours| distance(ours.clone(), weight.clone()));
        assert!(after <= 1.001 * before, "{scheme}: {after} {before}");

        let brief = Descent::default().steps(2).rate(0.01);
        let steps = [
            Step::Hadamard(Hadamard::default()),
            scaling,
            Step::Importance(Default::default()),
            Step::Gptq(Gptq::default().correction(0.5)),
            Step::LearnedRounding(brief.clone()),
            Step::Distill(brief),
        ];
        let hqq =
            (scheme.has_offsets() || scheme.has_zero_points()).then_some(Step::Hqq(Hqq::default()));
        let recipe =
            steps.into_iter().chain(hqq).fold(Recipe::uniform(scheme.literally()), Recipe::step);
        let ours = linear(weight.clone())
            .quantize_calibrated(&recipe, &data)
            .unwrap()
            .0
            .weight
            .val()
            .transpose();
        let [before, after] =
            [nearest, ours].map(|ours| distance(output(ours), output(weight.clone())));
        let gain = if scheme.bits() == 16 { 1.0 } else { 0.8 };
        assert!(after <= gain * before, "{scheme}: {after} {before}");
    }
}

/// The largest input meets the weight 0.5, which a scale of 1 would round away.
#[apply(backends)]
fn importance_clips_a_weight_that_no_input_meets(backend: &str) {
    let device = &device(backend);
    let data = Calibration::new([tensor(&[0., 100.], [1, 2], device)], Linear::qforward);
    let layer = linear(tensor(&[1., 0.55], [1, 2], device));
    let (layer, _) =
        layer.quantize_calibrated(&recipe("int2").step(Step::Importance), &data).unwrap();
    assert!(values(layer.weight.val()).iter().all(|value| (value - 0.55).abs() < 1e-6));
}

#[test]
fn importance_leaves_an_embedding_to_round_to_nearest() {
    let device = &device("flex");
    let table = Embedding { weight: Param::from_tensor(heavy_tailed([4, 64], device)) };
    let data = Calibration::new([()], |table: &Embedding, ()| table.weight.val());
    let decoded =
        |recipe| values(table.clone().quantize_calibrated(&recipe, &data).unwrap().0.weight.val());
    assert_eq!(decoded(recipe("int3").step(Step::Importance)), decoded(recipe("int3")));
    assert_ne!(decoded(recipe("int3").step(Step::Mse)), decoded(recipe("int3")));
}

/// The paper's iteration, with its zero point as a float.
fn half_quadratic(row: &[f32], norm: f32, iterations: i32) -> Vec<f32> {
    let [low, high] = [f32::min, f32::max].map(|pick| row.iter().copied().reduce(pick).unwrap());
    let scale = (high - low) / 7.0;
    let code = |value: f32, zero: f32| (value / scale + zero).round().clamp(0.0, 7.0);
    let (mut zero, mut best) = (-low / scale, (f32::MAX, Vec::new()));
    for round in 0..iterations {
        let decoded = Vec::from_iter(row.iter().map(|&value| (code(value, zero) - zero) * scale));
        let errors = Vec::from_iter(row.iter().zip(&decoded).map(|(a, b)| a - b));
        match errors.iter().map(|value| value.abs()).sum() {
            sum if sum < best.0 => best = (sum, decoded),
            _ => break,
        }
        let shrunk = |value: f32| {
            value.signum()
                * (value.abs() - value.abs().powf(norm - 1.0) / (10.0 * 1.01f32.powi(round)))
                    .max(0.0)
        };
        let terms = row
            .iter()
            .zip(errors)
            .map(|(&value, error)| code(value, zero) - (value - shrunk(error)) / scale);
        zero = terms.sum::<f32>() / row.len() as f32;
    }
    best.1
}

#[apply(backends)]
fn hqq_follows_its_paper(backend: &str) {
    let device = &device(backend);
    let weight = heavy_tailed([1, 256], device);
    let row = values(weight.clone());
    let paper =
        |norm, iterations| tensor(&half_quadratic(&row, norm, iterations), [1, 256], device);
    let plain = || recipe("uint3-offset");
    assert!(distance(decoded(&weight, &plain()), paper(0.7, 20)) > 1e-2);
    assert!(distance(decoded(&weight, &plain().step(Step::Hqq)), paper(0.7, 20)) < 1e-4);
    let brief = Step::Hqq(Hqq::default().norm(1.0).iterations(2));
    assert!(distance(decoded(&weight, &plain().step(brief)), paper(1.0, 2)) < 1e-4);
}

/// With codes of -1, 0 and 1, the best scale for this row is its mean, 0.55.
#[test]
fn the_clip_search_tries_the_ranges_that_its_options_give() {
    let weight =
        tensor(&[1., 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5], [1, 10], &device("flex"));
    for (candidates, max_shrink, scale) in [(1, 0.25, 0.75 * 0.98), (4, 0.1, 0.9 * 0.98)] {
        let search = ClipSearch::default().candidates(candidates).max_shrink(max_shrink);
        let largest = values(decoded(&weight, &recipe("int2").step(Step::Mse(search))))[0];
        // The search ends by trying its best range 2% narrower and wider.
        assert!((largest - scale).abs() < 1e-5, "{largest}");
    }
}

#[test]
fn awq_loses_less_with_more_refinements() {
    let device = &device("flex");
    let (weight, batch) = (heavy_tailed([12, 64], device), inputs(0, [300, 64], device));
    let data = Calibration::new([batch.clone()], Linear::qforward).features();
    let [coarse, fine] = [0, 8].map(|refinements| {
        let recipe = recipe("int3-g32").step(Step::Awq(Awq::default().refinements(refinements)));
        let (layer, _) = linear(weight.clone()).quantize_calibrated(&recipe, &data).unwrap();
        distance(
            batch.clone().matmul(layer.weight.val()),
            batch.clone().matmul(weight.clone().transpose()),
        )
    });
    assert!(fine < coarse, "{fine} {coarse}");
}

#[apply(slow_backends)]
fn training_brings_the_output_nearer(backend: &str) {
    let device = &device(backend);
    let error = |recipe: Recipe| Net::quantized(&recipe, Linear::forward, device).error();
    let (options, start) = (Descent::default().steps(60), recipe("uint3-g16-offset"));
    let nearest = error(start.clone());
    let distilled = error(start.clone().step(Step::Distill(options.clone())));
    let learned = error(start.step(Step::LearnedRounding(options)));
    assert!(
        learned.max(distilled) < 0.8 * nearest && learned != distilled,
        "{learned} {distilled} {nearest}"
    );
}

/// Each batch reaches one group of the weight.
#[test]
fn a_step_learns_from_each_of_its_batches() {
    let device = &device("flex");
    let weight = tensor(&[1., 0.6, 1., 0.6], [1, 4], device);
    let batches = [[1., 1., 0., 0.], [0., 0., 1., 1.]].map(|row| tensor(&row, [1, 4], device));
    let data = Calibration::new(batches, Linear::qforward).features();
    let trained = |batches| {
        let step = Step::Distill(Descent::default().steps(1).batches(batches).rate(10.0));
        let layer =
            super::linear(weight.clone()).quantize_calibrated(&recipe("int2-g2").step(step), &data);
        values(layer.unwrap().0.weight.val())
    };
    // Each pair rounds to 1 and 1, which is too much, and a step takes 2 / 3 of a tenth off.
    let moved = half::bf16::from_f32(1.0 - 0.2 / 3.0).to_f32();
    assert_eq!((trained(1), trained(2)), (vec![moved, moved, 1., 1.], vec![moved; 4]));
}

#[test]
fn progress_counts_each_stage_to_its_end_and_a_training_model_stays_one() {
    let (device, seen) = (&device("flex").autodiff(), std::cell::RefCell::new(Vec::new()));
    let data = calibration(Linear::qforward, device).on_progress(|now| {
        seen.borrow_mut().push(format!("{} {}/{}", now.stage, now.done, now.total))
    });
    let recipe =
        recipe("int4").step(Step::Distill(Descent::default().steps(2))).step(Step::Importance);
    let (model, _) = Net::new(device).quantize_calibrated(&recipe, &data).unwrap();
    assert_eq!(
        seen.borrow()[5..],
        ["importance 6/7", "importance 7/7", "distill 1/2", "distill 2/2"]
    );
    assert!(model.blocks[0].norm.gamma.val().is_require_grad());
}

/// With inputs this correlated, many codes flip at once, and the last step can land anywhere.
#[test]
fn learned_rounding_never_ends_worse_than_it_began() {
    let device = &device("flex");
    let float = linear(crate::common::random(5, [8, 32], device));
    for seed in 0..4 {
        let rows = inputs(seed, [96, 32], device);
        let data = Calibration::new([rows.clone()], Linear::qforward).features();
        let error = |recipe| {
            let (layer, _) = float.clone().quantize_calibrated(&recipe, &data).unwrap();
            distance(layer.forward(rows.clone()), float.forward(rows.clone()))
        };
        let step = Step::LearnedRounding(Descent::default().steps(20));
        assert!(error(recipe("uint3-g16").step(step)) <= error(recipe("uint3-g16")));
    }
}
