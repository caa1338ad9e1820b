//! Activation rules, observers and calibration inside Burn's modules.

use burn::{
    module::Param,
    nn::{
        LstmConfig,
        attention::{MhaInput, MultiHeadAttentionConfig},
        conv::{Conv1dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig},
    },
    prelude::*,
};
use burn_cubequant::prelude::*;
use rstest_reuse::apply;

use super::{Call, FORWARD, HIDDEN, QFORWARD, Stock, WIDTH, all_modules, flat, gradients, modules};
use crate::{
    common::{assert_close, device, random, recipe, scheme, tuning_backends, values},
    training::seeded,
};

fn dynamic(name: &str) -> ActivationQuant {
    ActivationQuant::dynamic(scheme(name))
}

fn relative_error(actual: Tensor<1>, expected: Tensor<1>) -> f32 {
    ((actual - expected.clone()).square().sum() / expected.square().sum()).sqrt().into_scalar()
}

#[test]
fn w8a8_reaches_every_layer_with_dynamic_or_observed_scales() {
    let device = &device("flex");
    let data = Calibration::new([()], |module: &Stock, ()| flat(module.run(QFORWARD, device)));
    for module in all_modules(device) {
        let (plain, _) = module.clone().quantize(&recipe("int8-channel")).unwrap();
        let expected = flat(plain.run(FORWARD, device));
        let observed = ActivationQuant::observed(scheme("uint8"), Observer::MinMax);
        for inputs in [dynamic("int8-channel"), observed] {
            let recipe = recipe("int8-channel").inputs("*", inputs);
            let (packed, _) = module.clone().quantize_calibrated(&recipe, &data).unwrap();
            let error = relative_error(flat(packed.run(QFORWARD, device)), expected.clone());
            assert!(error > 1e-6 && error < 0.05, "{error}");
            let usage = packed.packed_usage();
            let in_integers = usage.values().all(|usage| usage.integer > 0 && usage.decoded == 0);
            assert!(in_integers || packed.is_convolution(), "{usage:?}");
        }
    }
}

#[test]
fn attention_gives_what_forward_gives_on_rounded_inputs() {
    let device = &device("flex");
    let rules = ["query", "key", "value"].into_iter();
    let recipe = rules.fold(recipe("int4"), |all, name| all.inputs(name, dynamic("int3-channel")));
    let attention = seeded(MultiHeadAttentionConfig::new(WIDTH, 2).init(device));
    let Stock::Attention(packed) = Stock::Attention(attention).quantize(&recipe).unwrap().0 else {
        unreachable!()
    };
    let rows = random(0, [6, WIDTH], device);
    let input = |rows: Tensor<2>| MhaInput::self_attn(rows.reshape([2, 3, WIDTH]));
    let output = packed.qforward(input(rows.clone())).context;
    let rounded = rows.fake_quantize(&scheme("int3-channel")).unwrap();
    assert_close(output, packed.materialize().forward(input(rounded)).context);
}

/// No time step may see a later one through a scale that they share.
#[rstest::rstest]
#[case("int4-channel", 1)]
#[case("int4-g8", 1)]
#[case("f16", 1)]
#[case("int4", 4)]
#[case("nvfp4", 4)]
fn a_sequence_gives_what_its_steps_give_one_by_one(#[case] name: &str, #[case] matmuls: u64) {
    let device = &device("flex");
    let lstm = Stock::Lstm(seeded(LstmConfig::new(WIDTH, HIDDEN, true).init(device)));
    let rules =
        [recipe("int8").inputs("*", dynamic(name)), recipe("int8").outputs("*", dynamic(name))];
    for recipe in rules {
        let Stock::Lstm(lstm) = lstm.clone().quantize(&recipe).unwrap().0 else { unreachable!() };
        let input = random(0, [2, 4, WIDTH], device);
        let (whole, _) = lstm.qforward(input.clone(), None);
        assert_eq!(lstm.packed_usage()["cell_gate.input_transform.weight"].packed, matmuls);
        let mut state = None;
        for (input, expected) in input.iter_dim(1).zip(whole.iter_dim(1)) {
            let (output, next) = lstm.qforward(input, state);
            assert_close(output, expected);
            state = Some(next);
        }
    }
}

/// Without an initial state, the first input of a recurrent layer's `hidden_transform` is all zeros.
#[test]
fn learned_scales_start_well_and_get_gradients() {
    let device = &device("flex").autodiff();
    let call = Call { is_full: false, ..QFORWARD };
    for module in modules(false, device) {
        println!("{}", module.name());
        let weights = recipe("int8-channel");
        let plain = module.clone().prepare_qat(&weights).unwrap();
        let learned = weights.inputs("*", dynamic("int8").learn(Learned::Scale));
        let prepared = module.clone().prepare_qat(&learned).unwrap();
        let all = gradients(&prepared, call, device);
        let scales = Vec::from_iter(all.into_iter().map(values).filter(|grad| grad.len() == 1));
        assert_eq!(scales.len(), module.valid().quantize(&recipe("int8")).unwrap().1.weights.len());
        assert!(scales.iter().all(|grad| grad[0].is_finite() && grad[0] != 0.0), "{scales:?}");
        let error = relative_error(flat(prepared.run(call, device)), flat(plain.run(call, device)));
        assert!(error > 1e-6 && error < 0.1, "{error}");
    }
}

/// GPTQ lowers the error of the output on its own data, which it can only if it sees the inputs.
#[test]
fn gptq_sees_the_inputs_of_inner_layers() {
    let device = &device("flex");
    let run = |module: &Stock, ()| flat(module.run(QFORWARD, device));
    let data = Calibration::new([()], run).features();
    for module in modules(false, device) {
        if matches!(module, Stock::Cross(_) | Stock::Lstm(_)) {
            let [rounded, corrected] =
                [recipe("int3-channel"), recipe("int3-channel").step(Step::Gptq)].map(|recipe| {
                    let (packed, _) = module.clone().quantize_calibrated(&recipe, &data).unwrap();
                    relative_error(run(&packed, ()), run(&module, ()))
                });
            assert!(corrected < rounded, "{}: {corrected} against {rounded}", module.name());
        }
    }
}

#[apply(tuning_backends)]
fn a_transposed_convolution_gives_what_forward_gives_on_a_rounded_input(backend: &str) {
    let device = &device(backend);
    let plain = || ConvTranspose2dConfig::new([4, 6], [3, 2]);
    let configs = [
        (plain().with_dilation([1, 2]).with_padding([1, 0]).with_padding_out([0, 1]), 1),
        (plain().with_padding([0, 2]), 0),
        (plain().with_stride([2, 1]), 0),
        (plain().with_groups(2), 0),
    ];
    let recipe = recipe("uint8-channel").inputs("*", dynamic("uint8-channel"));
    for (config, integer) in configs.into_iter().take(if backend == "flex" { 4 } else { 1 }) {
        let module = Stock::Transposed2d(seeded(config.init(device)));
        let Stock::Transposed2d(layer) = module.quantize(&recipe).unwrap().0 else {
            unreachable!()
        };
        let input = random(0, [2, 4, 3, 5], device);
        let rounded = input.clone().fake_quantize(&scheme("uint8-channel")).unwrap();
        let output = layer.qforward(input);
        assert_eq!(layer.packed_usage()["weight"].integer, integer);
        assert_close(output, layer.forward(rounded));
    }
}

/// In an autoencoder, one parameter has the outputs of the two layers on different axes.
#[test]
fn convolutions_that_share_a_weight_both_quantize_their_inputs() {
    let device = &device("flex");
    let mut down = Conv1dConfig::new(4, 6, 3).init(device);
    let mut up = ConvTranspose1dConfig::new([6, 4], 3).init(device);
    down.weight = Param::from_tensor(random(0, [6, 4, 3], device));
    up.weight = down.weight.clone();
    let recipe = recipe("int8-channel").inputs("*", dynamic("int2"));
    let ((_, up), report) = (down, up).quantize(&recipe).unwrap();
    assert_eq!(report.weights.len(), 1);
    let input = random(1, [2, 6, 5], device);
    let rounded = input.clone().fake_quantize(&scheme("int2")).unwrap();
    assert_close(up.qforward(input), up.forward(rounded));
}
