//! Choosing schemes for a budget.

use burn::{nn::Linear, prelude::*};
use burn_cubequant::{Budget, Error, Gptq, Hadamard, prelude::*};
use rstest_reuse::apply;

use super::{Net, calibration, distance, heavy_tailed, linear};
use crate::common::{device, random, recipe, scheme, slow_backends, tensor};

#[test]
fn one_tensor_gets_the_best_that_fits_or_the_smallest_that_is_good_enough() {
    let device = &device("flex");
    let among = |budget: Budget| budget.among(["int8", "int4", "int2"].map(scheme));
    let ternary = tensor(&[1., 0., -1., 1.].repeat(64), [256], device);
    let smooth = random(0, [16, 16], device);
    // Even values leave an error of 1 over the number of steps: 1/2, 1/14 and 1/254.
    for (budget, expected) in [
        (Budget::bits(8.0), "int4"),
        (Budget::bits(8.125), "int8"),
        (Budget::bytes(131), "int2"),
        (Budget::bytes(132), "int4"),
        (Budget::error(0.1), "int4"),
        (Budget::error(0.05), "int8"),
    ] {
        assert_eq!(among(budget).scheme(smooth.clone()), Ok(scheme(expected)));
    }
    assert_eq!(among(Budget::error(0.0)).scheme(ternary), Ok(scheme("int2")));
    for budget in [Budget::bits(2.0), Budget::bytes(67), Budget::error(0.001)] {
        assert!(matches!(among(budget).scheme(smooth.clone()), Err(Error::Budget { .. })));
    }
}

#[apply(slow_backends)]
fn the_layer_that_moves_the_output_gets_the_bits(backend: &str) {
    let device = &device(backend);
    let model =
        (linear(heavy_tailed([32, 32], device)), linear(heavy_tailed([32, 32], device) * 4.0));
    let run = |model: &(Linear, Linear), x: Tensor<2>| {
        model.0.forward(x.clone()) + model.1.forward(x) * 0.01
    };
    let data = Calibration::new([random(0, [32, 32], device)], run).features();
    let budget = Budget::bits(6.1).among(["int4-tensor", "int8"].map(scheme));
    let chosen = |data| budget.recipe(&model, &recipe("int4"), data).unwrap();
    assert_eq!(chosen(Some(&data)), recipe("int4").with("0.weight", scheme("int8")));
    assert_eq!(chosen(None), recipe("int4").with("1.weight", scheme("int8")));
}

/// The first layer's inputs are twice as large, but all equal, so its errors can cancel.
#[test]
fn a_layer_whose_errors_gptq_cancels_gives_up_its_bits() {
    let device = &device("flex");
    let model = [(); 2].map(|()| linear(random(1, [32, 32], device)));
    let run = |model: &[Linear; 2], x: Tensor<2>| {
        let equal = x.clone().slice(s![.., ..1]).repeat_dim(1, 32) * 2.0;
        model[0].qforward(equal) + model[1].qforward(x)
    };
    let data = Calibration::new([random(0, [256, 32], device)], run).features();
    let budget = Budget::bits(6.1).among(["int4-tensor", "int8"].map(scheme));
    let gptq = recipe("int4").step(Step::Gptq(Gptq::default()));
    for (base, wider) in [(recipe("int4"), "0.weight"), (gptq, "1.weight")] {
        let chosen = budget.recipe(&model, &base, Some(&data)).unwrap();
        assert_eq!(chosen, base.with(wider, scheme("int8")));
    }
}

/// A layer on which groups of `side` beat a scale for each row.
fn unlike_halves(side: usize, device: &Device) -> Linear {
    linear(Tensor::cat(vec![random(0, [8, side], device), random(1, [8, side], device) * 9.0], 1))
}

/// A rotation in blocks of 32 does not mix the two halves.
#[test]
fn after_a_rotation_and_gptq_the_default_schemes_have_no_groups() {
    let device = &device("flex");
    let layer = unlike_halves(32, device);
    let data = Calibration::new([random(2, [128, 64], device)], Linear::qforward).features();
    let rotated = recipe("int4")
        .step(Step::Hadamard(Hadamard::default().block_size(32)))
        .step(Step::Importance);
    let gptq = rotated.clone().step(Step::Gptq(Gptq::default()));
    for (base, expected) in [(rotated, "uint4-g32"), (gptq, "uint4-channel")] {
        let chosen = Budget::bits(4.7).recipe(&layer, &base, Some(&data)).unwrap();
        assert_eq!(chosen, base.with("weight", scheme(expected)));
    }
}

#[test]
fn with_hqq_the_default_schemes_have_offsets_for_it_to_move() {
    let layer = unlike_halves(128, &device("flex"));
    let base = recipe("uint4-g32").step(Step::Hqq);
    let chosen = Budget::bits(4.25).recipe(&layer, &base, None).unwrap();
    assert_eq!(chosen, base.with("weight", scheme("uint4-g128-offset")));
}

#[test]
fn a_model_stays_within_its_budget_and_keeps_its_skips_and_steps() {
    let device = &device("flex");
    let (model, data) = (Net::new(device), calibration(Linear::qforward, device));
    let base = recipe("int8").skip("blocks.0.up").step(Step::Awq);
    let run = |budget: Budget| {
        let chosen = budget.recipe(&model, &base, Some(&data)).unwrap();
        let chosen = serde_json::from_str(&serde_json::to_string(&chosen).unwrap()).unwrap();
        model.clone().quantize_calibrated(&chosen, &data).unwrap()
    };
    let (packed, report) = run(Budget::bits(5.0));
    assert!((4.8..=5.0).contains(&report.bits_per_weight()), "{report}");
    assert_eq!(distance(packed.blocks[0].up.weight.val(), model.blocks[0].up.weight.val()), 0.0);
    assert!((9800..=10_000).contains(&run(Budget::bytes(10_000)).1.bytes()));

    let error = Budget::bits(1.0).recipe(&model, &base, None).unwrap_err().to_string();
    assert!(error.starts_with("a budget of 1 bits a weight cannot be met"), "{error}");
}
