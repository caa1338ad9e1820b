//! Bare parameters and experts calibrate as `Linear` layers do, and the report says how.

use burn::{
    module::Param,
    nn::{Embedding, LayerNorm, LayerNormConfig, Linear},
    prelude::*,
};
use burn_cubequant::{DataSource, Descent, Fold, Gptq, Report, prelude::*};
use rstest_reuse::apply;

use super::{WIDTH, distance, heavy_tailed, inputs, linear};
use crate::common::{device, random, recipe, slow_backends, values};

type Matrix = Param<Tensor<2>>;
type Experts = Weight<3>;

const OUTPUTS: usize = 8;
const TOKENS: usize = 96;

#[test]
fn a_bare_matrix_gets_the_codes_of_a_linear_either_way_round() {
    type Run = fn(&(LayerNorm, Matrix), Tensor<2>) -> Tensor<2>;
    let device = &device("flex");
    let (weight, batch) =
        (heavy_tailed([OUTPUTS, WIDTH], device), inputs(0, [TOKENS, WIDTH], device));
    let norm = LayerNormConfig::new(WIDTH).init(device);
    let start = || recipe("uint3-g16").step(Step::Importance).step(Step::Gptq);
    let cases: [(_, _, Run); 4] = [
        (Role::InputsFirst, true, |(norm, w), x| w.qmatmul(norm.forward(x))),
        (Role::OutputsFirst, true, |(norm, w), x| w.qmatmul_transposed(norm.forward(x))),
        (Role::InputsFirst, false, |(norm, w), x| norm.forward(x).matmul(w.val())),
        (Role::OutputsFirst, false, |(norm, w), x| norm.forward(x).matmul(w.val().transpose())),
    ];
    for steps in [
        start().step(Step::Hadamard).step(Step::Awq),
        start().step(Step::Awq).fold(Fold::new("0", &["1"])),
    ] {
        for (role, is_explicit, run) in cases {
            let call = if is_explicit { Linear::qforward } else { Linear::forward };
            let stock = |(norm, layer): &(LayerNorm, Linear), x| call(layer, norm.forward(x));
            let model = (norm.clone(), linear(weight.clone()));
            let data = Calibration::new([batch.clone()], stock);
            let (expected, _) = model.quantize_calibrated(&steps, &data).unwrap();

            let stored =
                if role == Role::InputsFirst { weight.clone().transpose() } else { weight.clone() };
            let (model, data) = (
                (norm.clone(), Param::from_tensor(stored)),
                Calibration::new([batch.clone()], run),
            );
            let (model, report) =
                model.quantize_calibrated(&steps.clone().weight("1", role), &data).unwrap();
            let apart = distance(run(&model, batch.clone()), stock(&expected, batch.clone()));
            assert!(apart < 1e-4, "{role:?} {is_explicit}: {apart}");
            let source = if is_explicit { DataSource::Inputs } else { DataSource::Gradients };
            assert_eq!(report.weights[0].calibrated.source, source);
        }
    }
}

/// The tokens of one expert. Each expert's have their large columns in other places.
fn tokens_of(expert: usize, seed: u64, device: &Device) -> Tensor<2> {
    inputs(seed, [TOKENS, WIDTH], device).roll_dim(3 * expert as i64, 1)
}

/// Experts 0 and 2 each have tokens of their own, 3 has all of them, and 1 has none.
fn routed(device: &Device) -> (Tensor<3>, Tensor<2, Int>) {
    let rows = Tensor::cat(vec![tokens_of(0, 0, device), tokens_of(2, 1, device)], 0);
    let chosen = [[0, 3], [3, 2]].into_iter().flat_map(|pair| [pair; TOKENS]).flatten();
    (
        rows.unsqueeze_dim(1),
        Tensor::from_data(TensorData::new(chosen.collect(), [2 * TOKENS, 2]), device),
    )
}

fn floats(device: &Device) -> Tensor<3> {
    random(5, [4, OUTPUTS, WIDTH], device)
}

fn expert(weights: &Tensor<3>, index: usize) -> Tensor<2> {
    weights.clone().slice_dim(0, index..index + 1).squeeze_dim(0)
}

fn quantized(
    recipe: &Recipe,
    data: &Calibration<'_, Experts>,
    device: &Device,
) -> (Tensor<3>, Report) {
    let experts = Weight::new(Param::from_tensor(floats(device)), Role::Experts);
    let (experts, report) = experts.quantize_calibrated(recipe, data).unwrap();
    (experts.val(), report)
}

fn explicit(batch: (Tensor<3>, Tensor<2, Int>)) -> Calibration<'static, Experts> {
    let run = |experts: &Experts, (input, chosen)| experts.qmatmul_experts(input, chosen).unwrap();
    Calibration::new([batch], run).features()
}

#[apply(slow_backends)]
fn each_expert_gets_the_codes_of_a_linear_on_its_own_tokens(backend: &str) {
    let device = &device(backend);
    let steps = recipe("uint3-g16").step(Step::Importance).step(Step::Gptq);
    let (shared, chosen) = routed(device);
    let own = [tokens_of(0, 0, device), tokens_of(2, 1, device), shared.clone().squeeze_dim(1)];
    for input in [shared.clone(), shared.repeat_dim(1, 2)] {
        let (ours, report) = quantized(&steps, &explicit((input, chosen.clone())), device);
        for (index, rows) in [0, 2, 3].into_iter().zip(own.clone()) {
            let data = Calibration::new([rows], Linear::qforward);
            let (layer, _) =
                linear(expert(&floats(device), index)).quantize_calibrated(&steps, &data).unwrap();
            assert_eq!(values(expert(&ours, index)), values(layer.weight.val().transpose()));
        }
        let (nearest, _) =
            linear(expert(&floats(device), 1)).quantize(&recipe("uint3-g16")).unwrap();
        assert_eq!(values(expert(&ours, 1)), values(nearest.weight.val().transpose()));
        assert!(report.to_string().contains("no token reached them: experts 1 of"), "{report}");
    }
}

#[test]
fn experts_gain_by_each_step_however_they_are_called() {
    let device = &device("flex");
    let in_floats = |experts: &Experts, (input, chosen): (Tensor<3>, Tensor<2, Int>)| {
        let weights = experts.val().select(0, chosen.flatten(0, 1)).transpose();
        input.repeat_dim(1, 2).reshape([4 * TOKENS, 1, WIDTH]).matmul(weights)
    };
    let hidden = Calibration::new([routed(device)], in_floats).features();
    let start = || recipe("uint3-g16");
    for (data, source) in
        [(explicit(routed(device)), DataSource::Inputs), (hidden, DataSource::Gradients)]
    {
        let error = |weights: &Tensor<3>| {
            let output = |weights| tokens_of(2, 9, device).matmul(expert(weights, 2).transpose());
            distance(output(weights), output(&floats(device)))
        };
        let (nearest, _) = quantized(&start(), &data, device);
        for recipe in [
            start().step(Step::Gptq(Gptq::default().correction(0.5))),
            start().step(Step::Hadamard).step(Step::Awq).step(Step::Gptq),
        ] {
            let (ours, report) = quantized(&recipe, &data, device);
            assert!(
                error(&ours) < 0.9 * error(&nearest),
                "{recipe:?}: {} {}",
                error(&ours),
                error(&nearest)
            );
            let calibrated = &report.weights[0].calibrated;
            assert_eq!((calibrated.source, &calibrated.unreached_experts[..]), (source, &[1][..]));
            assert!(calibrated.skipped.is_empty());
        }
    }
}

#[test]
fn an_expert_that_only_padding_reaches_is_unreached() {
    let device = &device("flex");
    let mask =
        Tensor::<1, Int>::arange(0..2 * TOKENS as i64, device).greater_equal_elem(TOKENS as i64);
    let data = explicit(routed(device)).mask_pad([mask.reshape([2, TOKENS])]);
    let (_, report) = quantized(&recipe("int4-g16").step(Step::Gptq), &data, device);
    assert_eq!(report.weights[0].calibrated.unreached_experts, [1, 2]);
}

#[test]
fn a_later_layer_sees_the_packed_experts() {
    let device = &device("flex");
    let model = (
        Weight::new(Param::from_tensor(floats(device)), Role::Experts),
        linear(heavy_tailed([4, OUTPUTS], device)),
    );
    let (input, chosen) = routed(device);
    let hidden =
        |experts: &Experts| experts.qmatmul_experts(input.clone(), chosen.clone()).unwrap();
    let run = |(experts, head): &(Experts, Linear), ()| head.qforward(hidden(experts));
    let steps = recipe("int2-channel").step(Step::Gptq);
    let (packed, _) =
        model.clone().quantize_calibrated(&steps, &Calibration::new([()], run)).unwrap();
    let data = Calibration::new([hidden(&packed.0)], Linear::qforward);
    let (head, _) = model.1.quantize_calibrated(&steps, &data).unwrap();
    assert_eq!(values(packed.1.weight.val()), values(head.weight.val()));
}

#[test]
fn the_report_says_how_each_layer_was_calibrated() {
    let device = &device("flex");
    let matrix = |seed| random(seed, [WIDTH, WIDTH], device);
    let model =
        (Embedding { weight: Param::from_tensor(matrix(0)) }, linear(matrix(1)), linear(matrix(2)));
    let run = |(table, first, second): &(Embedding, Linear, Linear), ids| {
        second.forward(first.qforward(table.forward(ids)))
    };
    let data = Calibration::new([Tensor::<2, Int>::from_data([[1, 2, 3]], device)], run);
    let (_, report) = model
        .quantize_calibrated(&recipe("int4-g16").step(Step::Gptq).step(Step::Mse), &data)
        .unwrap();
    let text = report.to_string();
    let ends =
        ["calibration", "mse (no data)", "mse, gptq (real inputs)", "mse, gptq (from gradients)"];
    assert!(text.lines().zip(ends).all(|(line, end)| line.ends_with(end)), "{text}");
    assert!(text.contains("The step `gptq` does not apply to `0.weight`."), "{text}");
    assert_eq!(
        serde_json::from_str::<Report>(&serde_json::to_string(&report).unwrap())
            .unwrap()
            .to_string(),
        text
    );
}

#[test]
fn an_expert_trains_as_a_linear_does_on_its_own_tokens() {
    let device = &device("flex");
    for step in [Step::LearnedRounding, Step::Distill] {
        let steps = recipe("uint3-g16").step(step(Descent::default().steps(20)));
        let (ours, report) = quantized(&steps, &explicit(routed(device)), device);
        let data = Calibration::new([tokens_of(2, 1, device)], Linear::qforward).features();
        let (layer, _) =
            linear(expert(&floats(device), 2)).quantize_calibrated(&steps, &data).unwrap();
        // Learned rounding is undone for the whole model or not at all, so experts depend on each other.
        if step(Descent::default()) == Step::Distill(Descent::default()) {
            assert!(distance(expert(&ours, 2), layer.weight.val().transpose()) < 1e-3);
        }
        let (nearest, _) = quantized(&recipe("uint3-g16"), &explicit(routed(device)), device);
        assert_eq!(values(expert(&ours, 1)), values(expert(&nearest, 1)));
        let calibrated = &report.weights[0].calibrated;
        assert_eq!(calibrated.source, DataSource::Gradients);
        assert_eq!(calibrated.unreached_experts, [1]);
    }
}

#[test]
fn a_matrix_that_is_called_against_its_role_is_not_calibrated() {
    type Run = fn(&Vec<Matrix>, Tensor<2>) -> Tensor<2>;
    let device = &device("flex");
    let cases: [(_, Run, _); 2] = [
        (Role::InputsFirst, |w, x| w[0].qmatmul_transposed(x), "got only `qmatmul_transposed`"),
        (Role::OutputsFirst, |w, x| w[0].qmatmul(x), "got only `qmatmul`"),
    ];
    for (role, run, words) in cases {
        let model = vec![Param::from_tensor(heavy_tailed([WIDTH, WIDTH], device))];
        let data = Calibration::new([inputs(0, [TOKENS, WIDTH], device)], run);
        let recipe = recipe("uint4-g16").step(Step::Gptq).weight("0", role);
        let message = model.quantize_calibrated(&recipe, &data).unwrap_err().to_string();
        assert!(message.contains(words) && message.contains(&format!("{role:?}")), "{message}");
    }
}
