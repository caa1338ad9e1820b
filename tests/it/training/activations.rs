//! Quantized activations at inference.

use burn::{
    nn::{
        LinearConfig, PaddingConfig1d, PaddingConfig2d, PaddingConfig3d,
        conv::{Conv1dConfig, Conv2dConfig, Conv3dConfig},
    },
    prelude::*,
};
use burn_cubequant::{Usage, prelude::*};
use rstest_reuse::apply;

use super::{Net, images, seeded};
use crate::common::{
    assert_close, backends, device, random, recipe, scheme, tensor, tuning_backends, values,
};

fn static_recipe() -> Recipe {
    recipe("int8-channel").inputs("*", ActivationQuant::observed(scheme("uint8"), Observer::MinMax))
}

fn run(model: &Net, batch: Tensor<4>) -> Tensor<2> {
    model.forward(batch)
}

fn usage(model: &impl Module) -> Usage {
    model.packed_usage().into_values().sum()
}

#[apply(tuning_backends)]
fn a_calibrated_model_runs_in_integers_and_gives_what_fake_quant_gave(backend: &str) {
    let device = &device(backend);
    let prepared = Net::new(device).prepare_qat(&static_recipe()).unwrap();
    let data = Calibration::new((0..3).map(|seed| images(seed, device)), run);
    assert_eq!(prepared.calibrate(&data), Ok(()));

    let next = images(3, device);
    let (model, _) = Net::new(device).quantize_calibrated(&static_recipe(), &data).unwrap();
    assert_close(model.forward(next.clone()), prepared.forward(next));
    assert_eq!((usage(&model).integer, usage(&model).decoded), (2, 0));
}

/// Burn's own layers on the fake-quantized operands are the oracle.
#[apply(backends)]
fn integer_convolutions_equal_burns(backend: &str) {
    fn check<M: PackedConv<D> + Module, const D: usize>(
        layer: M,
        forward: fn(&M, Tensor<D>) -> Tensor<D>,
        input: Tensor<D>,
    ) {
        let recipe =
            recipe("uint8-channel").inputs("*", ActivationQuant::dynamic(scheme("uint8-channel")));
        let (layer, _) = seeded(layer).quantize(&recipe).unwrap();
        let faked = input.clone().fake_quantize(&scheme("uint8-channel")).unwrap();
        assert_close(layer.qforward(input), forward(&layer, faked));
        assert_eq!(usage(&layer).integer, 1);
    }
    let device = &device(backend);
    let layer = Conv1dConfig::new(4, 6, 4)
        .with_groups(2)
        .with_stride(2)
        .with_padding(PaddingConfig1d::Same);
    check(layer.init(device), |layer, input| layer.forward(input), random(0, [2, 4, 11], device));
    let layer = Conv2dConfig::new([3, 5], [3, 2]).with_dilation([2, 1]).with_stride([1, 2]);
    let layer = layer.with_padding(PaddingConfig2d::Explicit(1, 0, 2, 3));
    check(layer.init(device), |layer, input| layer.forward(input), random(0, [2, 3, 7, 9], device));
    let layer =
        Conv3dConfig::new([2, 3], [2, 3, 1]).with_padding(PaddingConfig3d::Explicit(1, 2, 0));
    check(
        layer.init(device),
        |layer, input| layer.forward(input),
        random(0, [1, 2, 3, 4, 5], device),
    );
}

#[apply(backends)]
fn each_token_gets_its_own_scale_and_the_output_is_requantized(backend: &str) {
    let device = &device(backend);
    let mut layer = LinearConfig::new(2, 1).with_bias(false).init(device);
    layer.weight = layer.weight.map(|_| tensor(&[127., 127.], [2, 1], device));
    let input = tensor(&[127., 0.6, 254., 0.6], [1, 2, 2], device);
    let per_token = recipe("int8").inputs("*", ActivationQuant::dynamic(scheme("int8-channel")));
    let output =
        |recipe: Recipe| values(layer.clone().quantize(&recipe).unwrap().0.qforward(input.clone()));
    assert_eq!(output(per_token.clone()), [127. * 128., 127. * 254.]);
    assert_eq!(
        output(per_token.outputs("*", ActivationQuant::dynamic(scheme("int2")))),
        [127. * 254.; 2]
    );
    assert_eq!(
        output(recipe("int8").inputs("*", ActivationQuant::dynamic(scheme("int8")))),
        [127. * 128., 127. * 254.]
    );
}

#[test]
fn calibration_that_cannot_work_leaves_the_float_model() {
    let device = &device("flex");
    let expected = values(Net::new(device).forward(images(0, device)));
    let calibrate = |batches: Vec<Tensor<4>>, run: fn(&Net, Tensor<4>) -> Tensor<2>| {
        Net::new(device)
            .quantize_calibrated(&static_recipe(), &Calibration::new(batches, run))
            .unwrap_err()
    };
    let grouped = recipe("int8")
        .inputs("head", ActivationQuant::observed(scheme("int8-channel"), Observer::MinMax));
    for (rejected, message) in [
        (calibrate(vec![], run), "calibration: expected from 1 to 2048 batches, got none"),
        (
            calibrate(vec![images(0, device) / 0.0], run),
            "quantizer `conv.weight.quantized.input`: expected finite values",
        ),
        (
            calibrate(vec![images(0, device)], |model, batch| {
                model.conv.qforward(batch).flatten(1, 3)
            }),
            "quantizer `head.weight.quantized.input`: expected a range, but it has seen no values",
        ),
        (
            Net::new(device).quantize(&static_recipe()).unwrap_err(),
            "quantizer `conv.weight.quantized.input`: expected a range",
        ),
        (
            Net::new(device).quantize(&grouped).unwrap_err(),
            "weight `head.weight`: observed or learned activations: expected a scheme with one scale",
        ),
        (
            Net::new(device).quantize(&recipe("int8").inputs("haed", None)).unwrap_err(),
            "the rule for `haed` matches no weight",
        ),
    ] {
        assert!(rejected.to_string().starts_with(message), "{rejected}");
        assert_eq!(values(rejected.model.forward(images(0, device))), expected);
    }
}

#[test]
fn an_empty_sequence_passes() {
    let (device, dynamic) = (&device("flex"), ActivationQuant::dynamic(scheme("int8")));
    let recipe = recipe("int8").inputs("*", dynamic.clone()).outputs("*", dynamic);
    let (layer, _) =
        LinearConfig::new(4, 3).with_bias(false).init(device).quantize(&recipe).unwrap();
    assert_eq!(layer.qforward(Tensor::<3>::zeros([2, 0, 4], device)).dims(), [2, 0, 3]);
}

/// The weight is the identity, and the finite inputs lie on the grid of a scale of 1.
#[apply(backends)]
fn a_value_that_is_not_finite_spoils_its_own_row_alone(backend: &str) {
    let device = &device(backend);
    let weight = burn::module::Param::from_tensor(tensor(&[1., 0., 0., 1.], [2, 2], device));
    let layer = burn::nn::Linear { weight, bias: None };
    let finite = || tensor(&[127., -3., 5., -127.], [2, 2], device);
    let inputs = [
        ActivationQuant::dynamic(scheme("int8")),
        ActivationQuant::dynamic(scheme("int8-channel")),
        ActivationQuant::observed(scheme("int8"), Observer::MinMax),
    ];
    // The first multiplies in integers, and the second in floats.
    for weights in ["int8-channel", "int4-channel"] {
        for inputs in inputs.iter().take(if weights == "int8-channel" { 3 } else { 2 }) {
            let recipe = recipe(weights).inputs("*", inputs.clone());
            let data = Calibration::new([finite()], burn::nn::Linear::qforward);
            let (layer, _) = layer.clone().quantize_calibrated(&recipe, &data).unwrap();
            for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                let input = Tensor::cat(vec![finite(), tensor(&[bad, 1.], [1, 2], device)], 0);
                let output = layer.qforward(input);
                assert_close(output.clone().slice(s![..2]), finite());
                assert!(!values(output)[4].is_finite(), "{weights}, {inputs:?}, {bad}");
            }
        }
    }
    let fake = ActivationQuant::dynamic(scheme("int8")).init(device).unwrap();
    let input = [127., 2.25, f32::INFINITY];
    assert_eq!(values(fake.forward(tensor(&input, [3], device))), [127., 2., f32::INFINITY]);
}

#[rstest::rstest]
#[case(ActivationQuant::dynamic(scheme("int8")))]
#[case(ActivationQuant::observed(scheme("uint8"), Observer::MinMax))]
#[should_panic(
    expected = "weight `layers.0.mha.query.weight`: the recipe quantizes its layer's activations"
)]
fn a_stock_forward_under_an_activation_rule_stops_within_a_few_steps(
    #[case] inputs: ActivationQuant,
) {
    use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};

    let device = &device("flex").autodiff();
    let model = TransformerEncoderConfig::new(8, 8, 2, 1).init(device);
    let model = model.prepare_qat(&recipe("int8-channel").inputs("*", inputs)).unwrap();
    for step in 0..4 {
        model.forward(TransformerEncoderInput::new(random(step, [1, 2, 8], device)));
    }
}
