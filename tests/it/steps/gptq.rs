//! GPTQ, against the paper's own form of it.

use burn::{
    nn::{
        Linear,
        conv::{Conv1d, Conv1dConfig},
        transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput},
    },
    prelude::*,
};
use burn_cubequant::{Gptq, prelude::*};
use rstest_reuse::apply;

use super::{Net, distance, inputs, linear};
use crate::{
    common::{device, random, recipe, slow_backends, tensor, tuning_backends, values},
    training::seeded,
};

/// Optimal Brain ActivationQuant in one order for all rows, with the inverse Hessian, at `int4-channel`.
fn by_the_paper(weight: Tensor<2>, input: Tensor<2>, act_order: bool) -> Vec<f32> {
    let (size, input) = (weight.dims()[1], values(input));
    let product = |a, b| input.chunks(size).map(|x| f64::from(x[a]) * f64::from(x[b])).sum::<f64>();
    let mut matrix =
        Vec::from_iter((0..size).map(|a| Vec::from_iter((0..size).map(|b| product(a, b)))));
    let mut order = Vec::from_iter(0..size);
    if act_order {
        order.sort_by(|&a, &b| matrix[b][b].total_cmp(&matrix[a][a]));
    }
    let damping = 0.01 * (0..size).map(|at| matrix[at][at]).sum::<f64>() / size as f64;
    (0..size).for_each(|at| matrix[at][at] += damping);
    // Gauss-Jordan, in place.
    for at in 0..size {
        let pivot = std::mem::replace(&mut matrix[at][at], 1.0);
        let pivot_row = Vec::from_iter(matrix[at].iter().map(|value| value / pivot));
        for row in &mut matrix {
            let factor = std::mem::take(&mut row[at]);
            row.iter_mut().zip(&pivot_row).for_each(|(value, entry)| *value -= factor * entry);
        }
        matrix[at] = pivot_row;
    }
    let weight = values(weight);
    let scales = weight.chunks(size).map(|row| row.iter().fold(0f32, |a, b| a.max(b.abs())) / 7.0);
    let mut rows = Vec::from_iter(
        weight
            .chunks(size)
            .map(|row| Vec::from_iter(row.iter().map(|&value| f64::from(value))))
            .zip(scales),
    );
    for at in order {
        let pivot_row = matrix[at].clone();
        for (row, scale) in &mut rows {
            let rounded =
                (row[at] / f64::from(*scale)).round().clamp(-7.0, 7.0) * f64::from(*scale);
            let factor = (row[at] - rounded) / pivot_row[at];
            row.iter_mut().zip(&pivot_row).for_each(|(value, entry)| *value -= factor * entry);
        }
        for row in &mut matrix {
            let factor = row[at] / pivot_row[at];
            row.iter_mut().zip(&pivot_row).for_each(|(value, entry)| *value -= factor * entry);
        }
    }
    rows.into_iter().flat_map(|row| row.0).map(|value| value as f32).collect()
}

/// A near tie may fall the other way, and the rest of its row then differs too.
#[track_caller]
fn assert_most_rows_equal(layer: &Linear, expected: &[f32]) {
    let ([size, rows], actual) = (layer.weight.dims(), values(layer.weight.val().transpose()));
    let is_equal = |(a, b): &(&[f32], &[f32])| a.iter().zip(*b).all(|(a, b)| (a - b).abs() < 1e-4);
    let equal = actual.chunks(size).zip(expected.chunks(size)).filter(is_equal).count();
    assert!(4 * equal >= 3 * rows, "{equal} of {rows}");
}

fn output_error(rounded: &[f32], weight: &Tensor<2>, input: &Tensor<2>) -> f32 {
    let (size, input) = (weight.dims()[1], values(input.clone()));
    let errors = Vec::from_iter(values(weight.clone()).iter().zip(rounded).map(|(a, b)| a - b));
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    errors.chunks(size).flat_map(|row| input.chunks(size).map(move |x| dot(row, x).powi(2))).sum()
}

/// The first layer spans two panels. The second must see what the first gives once it is rounded.
#[apply(slow_backends)]
fn layers_in_sequence_get_the_papers_weights(backend: &str) {
    let device = &device(backend);
    let weights = [random(0, [24, 150], device), random(1, [16, 24], device)];
    let batches = [0, 1, 2].map(|seed| inputs(seed, [100, 150], device));
    let all = Tensor::cat(batches.to_vec(), 0);
    let run = |model: &(Linear, Linear), batch| model.1.qforward(model.0.qforward(batch));
    for act_order in [false, true] {
        let recipe = recipe("int4-channel").step(Step::Gptq(Gptq::default().act_order(act_order)));
        let model = (linear(weights[0].clone()), linear(weights[1].clone()));
        let (model, _) =
            model.quantize_calibrated(&recipe, &Calibration::new(batches.clone(), run)).unwrap();
        let seen = [all.clone(), model.0.qforward(all.clone())];
        for ((layer, weight), input) in [&model.0, &model.1].into_iter().zip(&weights).zip(seen) {
            let expected = by_the_paper(weight.clone(), input.clone(), act_order);
            let error = |rounded: Vec<f32>| output_error(&rounded, weight, &input);
            let ours = error(values(layer.weight.val().transpose()));
            assert!(ours < 1.1 * error(expected.clone()), "{ours}");
            // There Burn may multiply in TF32, whose 11 bits send most rows another way.
            if backend != "cuda" {
                assert_most_rows_equal(layer, &expected);
            }
        }
    }
}

/// The third layer's inputs have the same squares, and other correlations.
#[test]
fn only_layers_with_equal_inputs_share_their_statistics() {
    let device = &device("flex");
    let weight = random(0, [16, 24], device);
    let batches = Vec::from_iter((0..5).map(|seed| inputs(seed, [20, 24], device)));
    let run = |model: &[Linear; 3], x: Tensor<2>| {
        model[0].qforward(x.clone()) + model[1].qforward(x.clone()) + model[2].qforward(x.abs())
    };
    let recipe = recipe("int4-channel").step(Step::Gptq(Gptq::default()));
    let model = [(); 3].map(|()| linear(weight.clone()));
    let (model, _) =
        model.quantize_calibrated(&recipe, &Calibration::new(batches.clone(), run)).unwrap();
    let all = Tensor::cat(batches, 0);
    for (layer, input) in model.iter().zip([all.clone(), all.clone(), all.abs()]) {
        assert_most_rows_equal(layer, &by_the_paper(weight.clone(), input, true));
    }
}

#[apply(tuning_backends)]
fn a_singular_hessian_with_a_dead_input_is_damped(backend: &str) {
    let device = &device(backend);
    for (input, damping) in
        [([1., 1., 0., 2., 2., 0.], 0.01), ([1., 1., 0., 2., 2., 0.], 0.0), ([0.; 6], 0.01)]
    {
        let recipe = recipe("int4").step(Step::Gptq(Gptq::default().damping(damping)));
        let data = Calibration::new([tensor(&input, [2, 3], device)], Linear::qforward);
        let (layer, _) = linear(tensor(&[7., 1., -3.], [1, 3], device))
            .quantize_calibrated(&recipe, &data)
            .unwrap();
        assert_eq!(values(layer.weight.val()), [7., 1., -3.]);
        assert_eq!(
            values(layer.qforward(tensor(&[1., 1., 0., 2., 2., 0.], [2, 3], device))),
            [8., 16.]
        );
    }
}

#[test]
fn correcting_for_the_layers_before_lowers_the_error_again() {
    let error = |steps: &[Step]| {
        let recipe = steps.iter().cloned().fold(recipe("uint3-g16"), Recipe::step);
        Net::quantized(&recipe, Linear::qforward, &device("flex")).error()
    };
    let [plain, corrected] =
        [0.0, 1.0].map(|share| error(&[Step::Gptq(Gptq::default().correction(share))]));
    assert!(
        corrected < 0.95 * plain && plain < 0.7 * error(&[]),
        "{corrected} {plain} {}",
        error(&[])
    );
}

#[apply(slow_backends)]
fn stock_calls_are_calibrated_through_their_gradients(backend: &str) {
    fn check<M: Module>(model: M, run: fn(&M, Tensor<3>) -> Tensor<3>, device: &Device) {
        let batch = |seed| inputs(seed, [64, 32], device).reshape([2, 32, 32]) * 0.2;
        let data = Calibration::new((0..4).map(batch), run).features();
        let error = |recipe: Recipe| {
            let (packed, _) = model.clone().quantize_calibrated(&recipe, &data).unwrap();
            distance(run(&packed, batch(9)), run(&model, batch(9)))
        };
        let [nearest, ours] =
            [recipe("uint3-g16"), recipe("uint3-g16").step(Step::Gptq(Gptq::default()))].map(error);
        assert!(ours < 0.8 * nearest, "{ours} {nearest}");
    }
    let device = &device(backend);
    let encode =
        |model: &TransformerEncoder, batch| model.forward(TransformerEncoderInput::new(batch));
    check(seeded(TransformerEncoderConfig::new(32, 32, 2, 1).init(device)), encode, device);
    let convolve = |model: &Conv1d, batch: Tensor<3>| model.forward(batch.swap_dims(1, 2));
    check(seeded(Conv1dConfig::new(32, 32, 2).init(device)), convolve, device);
}
