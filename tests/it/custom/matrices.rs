//! A declared matrix or table gets all that a `Linear` or an `Embedding` gets.

use burn::{
    module::Lora,
    nn::Linear,
    optim::{GradientsParams, SgdConfig},
    prelude::*,
};
use burn_cubequant::{Budget, Error, prelude::*};
use rstest::rstest;
use rstest_reuse::apply;

use super::{Bare, INNER, WIDTH, param, relative_error, rounded};
use crate::common::{
    assert_close, backends, device, from_codes, random, recipe, scheme, tensor, values,
};

#[apply(backends)]
fn declared_weights_are_grouped_along_their_inputs_and_run_packed(backend: &str) {
    let expected = Bare::new(0, &Device::flex()).rounded("uint4-g16");
    let (floats, recipe) = (Bare::new(0, &device(backend)), recipe("uint4-g16"));
    let (by_recipe, _) = floats.clone().quantize(&Bare::declare(recipe.clone())).unwrap();
    let by_layer = floats.declared().quantize(&recipe).unwrap().0.bare();
    for model in [by_recipe, by_layer] {
        assert_close(model.run(), expected.run());
        assert!(model.never_decoded(), "{:?}", model.packed_usage());
        assert_eq!(model.values(), expected.values());
    }
}

#[test]
fn on_floats_the_calls_are_burn_s_own() {
    let device = &Device::flex();
    let (model, input) = (Bare::new(0, device), random(9, [3, WIDTH], device));
    let expected = input.clone().matmul(model.up.val()).matmul(model.down.val().transpose());
    assert_close(model.feed_forward(input), expected);
    let rows = model.table.qlookup(Tensor::from_data([[7]], device));
    assert_eq!(values(rows), values(model.table.val())[7 * WIDTH..][..WIDTH]);
}

#[test]
fn a_call_that_does_not_suit_the_role_is_still_right() {
    let device = &Device::flex();
    let (floats, input) = (param(0, [WIDTH, WIDTH], device), random(1, [3, WIDTH], device));
    let weight = Weight::new(floats.clone(), Role::OutputsFirst);
    let (weight, _) = weight.quantize(&recipe("int4-g16")).unwrap();
    assert_close(weight.qmatmul(input.clone()), input.matmul(rounded(floats.val(), "int4-g16")));
}

#[cfg(feature = "cube")]
#[apply(crate::common::cube_backends)]
fn burn_s_matmul_and_select_run_packed_on_a_declared_weight(backend: &str) {
    let run = |model: &Bare| {
        let rows = Tensor::from_data([3, 9, 0], &model.table.device());
        let hidden = model.table.val().select(0, rows);
        let inner = hidden.matmul(model.up.val());
        inner.matmul(model.down.val().transpose())
    };
    let recipe = Bare::declare(recipe("uint4-g16")).skip("stack");
    let (model, _) = Bare::new(0, &device(backend)).quantize(&recipe).unwrap();
    assert_close(run(&model), run(&Bare::new(0, &Device::flex()).rounded("uint4-g16")));
    let usage = Vec::from_iter(model.packed_usage().into_values());
    assert_eq!(
        Vec::from_iter(usage.iter().map(|usage| (usage.packed, usage.decoded))),
        [(1, 0); 3]
    );
}

#[test]
fn a_table_of_three_axes_has_a_row_for_each_position() {
    let floats = param(0, [1, 7, WIDTH], &Device::flex());
    let table = Weight::new(floats.clone(), Role::Table);
    let (table, _) = table.quantize(&recipe("int4-channel")).unwrap();
    assert_eq!(values(table.val()), values(rounded(floats.val(), "int4-channel")));
}

#[apply(backends)]
fn given_codes_become_a_linear_that_multiplies_in_integers(backend: &str) {
    let device = &device(backend);
    let codes = Vec::from_iter((0..8).map(|code| code - 3));
    let packed = from_codes("int8", [2, 4], &codes, &[0.5], device);
    let weight = Weight::from_packed(packed, Role::InputsFirst).unwrap();
    let weight = weight.with_inputs(scheme("uint8")).unwrap().into_param();
    let layer = Linear { weight, bias: None };
    // The input's scale is 1.
    let output = layer.qforward(tensor(&[255.0, 0.0, 2.0, 1.0], [1, 4], device));
    assert_eq!(values(output), [0.5 * (-765.0 - 2.0), 0.5 * (255.0 + 6.0 + 4.0)]);
    assert_eq!(layer.packed_usage()["weight"].integer, 1);

    let floats = Weight::new(param(0, [2, 4], device), Role::InputsFirst);
    assert!(matches!(floats.with_inputs(scheme("uint8")), Err(Error::Setting { .. })));
}

#[test]
fn activation_rules_reach_declared_weights() {
    let device = &Device::flex();
    let settings = ActivationQuant::dynamic(scheme("int4-channel"));
    let recipe = Bare::declare(recipe("uint4-g16")).inputs("down", settings.clone());
    let (model, _) = Bare::new(0, device).quantize(&recipe.outputs("stack", settings)).unwrap();
    let (floats, input) =
        (Bare::new(0, device).rounded("uint4-g16"), random(9, [3, INNER], device));
    let expected = rounded(input.clone(), "int4-channel").matmul(floats.down.val().transpose());
    assert_close(model.down.qmatmul_transposed(input), expected);

    let (input, chosen) = (random(9, [1, 1, WIDTH], device), Tensor::from_data([[4, 1]], device));
    let expected = floats.stack.qmatmul_experts(input.clone(), chosen.clone()).unwrap();
    let output = model.stack.qmatmul_experts(input, chosen).unwrap();
    assert_close(output, rounded(expected, "int4-channel"));
}

#[test]
fn qat_trains_each_weight_and_packs_what_it_saw() {
    let floats = Bare::new(0, &Device::flex().autodiff());
    let recipe = Bare::declare(recipe("uint4-g16")).learn(Learned::Clipping);
    let model = floats.clone().prepare_qat(&recipe).unwrap();
    let before = model.values();
    assert_eq!(before, floats.rounded("uint4-g16").values());
    let gradients = GradientsParams::from_grads(model.run().square().mean().backward(), &model);
    let model = SgdConfig::new().init().step(1e-4, model, gradients);
    let trained = model.values();
    assert!(trained.iter().zip(&before).all(|(after, before)| after != before));
    let (packed, report) = model.valid().convert().unwrap();
    assert_eq!((packed.values(), report.weights.len()), (trained, 4));
}

/// Inputs of a low rank, where GPTQ has much to gain.
#[rstest]
fn calibration_gains_on_declared_weights(#[values(false, true)] rotates: bool) {
    let device = &Device::flex();
    let batch = |seed| random(seed, [64, 4], device).matmul(random(99, [4, WIDTH], device));
    let (floats, plain) = (Bare::new(0, device), Bare::declare(recipe("int3-g32")).skip("stack"));
    let calibration = Calibration::new((0..4).map(batch), Bare::feed_forward).features();
    let steps = if rotates { plain.clone().step(Step::Hadamard) } else { plain.clone() };
    let calibrated = floats.clone().quantize_calibrated(&steps.step(Step::Gptq), &calibration);
    let [nearest, calibrated] = [floats.clone().quantize(&plain), calibrated].map(|model| {
        relative_error(model.unwrap().0.feed_forward(batch(7)), floats.feed_forward(batch(7)))
    });
    assert!(calibrated < 0.5 * nearest, "{calibrated} and {nearest}");
}

#[test]
fn a_budget_chooses_for_declared_weights() {
    let (model, base) = (Bare::new(0, &Device::flex()), Bare::declare(recipe("uint8-g32")));
    let recipe = Budget::bits(4.0).recipe(&model, &base, None).unwrap();
    let (_, report) = model.quantize(&recipe).unwrap();
    assert!(report.weights.iter().all(|row| row.scheme.is_some()) && report.weights.len() == 4);
    assert!((3.5..=4.0).contains(&report.bits_per_weight()), "{report}");
}

#[test]
fn adapters_train_save_and_merge_on_matrices_of_either_order() {
    let device = &Device::flex().autodiff();
    let (model, _) = Bare::new(0, device).quantize(&Bare::declare(recipe("int4-g16"))).unwrap();
    let (before, input) = (model.values(), random(9, [3, WIDTH], device));
    let model = model.add_adapters(&Lora::new(2, 2.0)).unwrap();
    let loss = model.feed_forward(input.clone()).square().mean();
    let gradients = GradientsParams::from_grads(loss.backward(), &model);
    let model = SgdConfig::new().init().step(1e-3, model, gradients).valid();
    let changed = [0, 1, 2, 3].map(|at| model.values()[at] != before[at]);
    assert_eq!(changed, [false, true, true, false]);

    let input = input.without_autodiff();
    let expected = input.clone().matmul(model.up.val()).matmul(model.down.val().transpose());
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    model.save_quantized(&path).unwrap();
    let loaded = Bare::new(50, &Device::flex()).load_quantized(&path).unwrap();
    assert_close(loaded.feed_forward(input.clone()), expected.clone());
    assert_close(model.feed_forward(input.clone()), expected.clone());
    let merged = model.merge_adapters().unwrap();
    assert!(relative_error(merged.feed_forward(input), expected) < 0.02);
}
