//! Steps that cannot work are refused, and the caller keeps the model.

use burn::nn::Linear;
use burn_cubequant::{Awq, ClipSearch, Descent, Fold, Gptq, Hadamard, Hqq, prelude::*};

use super::{Call, Net, WIDTH, calibration, inputs};
use crate::common::{device, recipe, values};

#[track_caller]
pub(super) fn assert_refused(recipe: Recipe, data: Option<&Calibration<'_, Net>>, expected: &str) {
    let model = Net::new(&device("flex"));
    let before = values(model.output(Linear::forward));
    let rejected = match data {
        Some(data) => model.quantize_calibrated(&recipe, data).unwrap_err(),
        None => model.quantize(&recipe).unwrap_err(),
    };
    assert!(rejected.to_string().contains(expected), "{rejected}");
    assert_eq!(values(rejected.model.output(Linear::forward)), before);
}

#[test]
fn data_that_is_missing_not_finite_or_misses_a_layer() {
    let device = &device("flex");
    let batch = inputs(0, [8, WIDTH], device);
    for step in [
        Step::Awq(Awq::default()),
        Step::Gptq(Gptq::default()),
        Step::Distill(Descent::default().steps(2)),
    ] {
        let recipe = || recipe("int4").step(step.clone());
        assert_refused(recipe(), None, "expected calibration batches, got none");
        for call in [Linear::forward as Call, Linear::qforward] {
            let run = |model: &Net, batch| model.run(batch, call);
            assert_refused(recipe(), Some(&Calibration::new([], run)), "batches, got none");
            let endless = Calibration::new(std::iter::repeat(batch.clone()), run);
            assert_refused(recipe(), Some(&endless), "2048 batches, got more");
            let broken = Calibration::new([batch.clone(), batch.clone() / 0.0], run);
            assert_refused(recipe(), Some(&broken), "expected finite activations");
            let partial = Calibration::new(vec![batch.clone(); 3], |model: &Net, input| {
                call(&model.head, input)
            });
            let unreached =
                "weight `blocks.0.gate.weight`: calibration: expected a batch that reaches it";
            assert_refused(recipe(), Some(&partial), unreached);
        }
    }
}

#[test]
fn a_fold_is_not_checked_against_an_output_that_is_not_finite() {
    let batch = inputs(0, [8, WIDTH], &device("flex")) / 0.0;
    let data = Calibration::new([batch], |model: &Net, input| model.run(input, Linear::forward));
    let step = Step::Hadamard(Hadamard::default().folds(vec![Fold::new("up", &["down"])]));
    assert_refused(recipe("int4").step(step), Some(&data), "expected finite activations");
}

#[test]
fn options_and_folds_that_are_wrong() {
    let data = calibration(Linear::qforward, &device("flex"));
    let smooth = |into, layers| {
        recipe("int4").step(Step::SmoothQuant(Default::default())).fold(Fold::new(into, layers))
    };
    let rotate = |options| recipe("int4").step(Step::Hadamard(options));
    for (recipe, expected) in [
        (smooth("norm", &["gate"]), "expected an output that stays the same"),
        (smooth("gate", &["up"]), "expected an output that stays the same"),
        (smooth("nrom", &["gate"]), "`nrom` matches no weight"),
        (smooth("norm", &["head"]), "expected one nearest neighbour"),
        (smooth("head", &["gate"]), "got 32 for the 8 of"),
        (rotate(Hadamard::default().folds(vec![Fold::new("norm", &["gate", "up"])])), "a `Linear`"),
        (rotate(Hadamard::default().block_size(48)), "a power of two"),
        (recipe("int4").step(Step::Gptq(Gptq::default().damping(f32::NAN))), "damping"),
        (recipe("int4").step(Step::Awq(Awq::default().refinements(9))), "refinements"),
        (recipe("int4").step(Step::Mse(ClipSearch::default().max_shrink(1.5))), "max_shrink"),
        (recipe("uint4").step(Step::Hqq(Hqq::default().norm(f32::NAN))), "norm"),
        (recipe("int4").fold(Fold::new("up", &["down"])), "`awq` or `smooth_quant`"),
        (recipe("int4").step(Step::Hqq), "offsets or zero points"),
        (recipe("int4").step(Step::Mse).step(Step::Mse), "each once"),
    ] {
        assert_refused(recipe, Some(&data), expected);
    }
    let prepared = Net::new(&device("flex")).prepare_qat(&recipe("int4").step(Step::Mse));
    assert!(prepared.unwrap_err().to_string().contains("expected no steps, got `mse`"));
}

#[test]
#[should_panic(expected = "the closure's own")]
fn a_panic_in_the_closure_reaches_the_caller() {
    let device = &device("flex");
    let data = Calibration::new(0..3, |model: &Net, index| {
        let hidden = model.blocks[0].gate.qforward(inputs(0, [8, WIDTH], device));
        assert!(index != 1, "the closure's own");
        model.head.qforward(hidden)
    });
    _ = Net::new(device)
        .quantize_calibrated(&recipe("int4").skip("blocks").step(Step::Importance), &data);
}
