//! LoRA over packed weights.

use burn::{
    module::{Lora, ModuleMapper, Param, ParamGroup},
    nn::{Linear, LinearConfig},
    optim::{GradientsParams, SgdConfig},
    prelude::*,
};
use burn_cubequant::prelude::*;
use rstest_reuse::apply;

use super::seeded;
use crate::common::{assert_close, device, random, recipe, scheme, slow_backends, values};

fn packed(device: &Device) -> Linear {
    seeded(LinearConfig::new(64, 8).init(device)).quantize(&recipe("nf4-g32")).unwrap().0
}

/// Also returns the input's gradient.
fn step(layer: Linear, forward: fn(&Linear, Tensor<2>) -> Tensor<2>) -> (Linear, Tensor<2>) {
    let input = random(0, [5, 64], &layer.devices()[0]).require_grad();
    let grads = forward(&layer, input.clone()).square().mean().backward();
    let passed = input.grad(&grads).unwrap();
    let grads = GradientsParams::from_grads(grads, &layer);
    assert_eq!(grads.len(), 2, "only the two factors train");
    (SgdConfig::new().init().step(0.01, layer, grads), passed)
}

/// Burn's own LoRA over the decoded weight is the oracle.
#[apply(slow_backends)]
fn adapters_train_as_burns_do_and_merge(backend: &str) {
    for device in &[device(backend).autodiff(), device(backend).autodiff().gradient_checkpointing()]
    {
        let lora = Lora::new(4, 8.0);
        let factors = |layer: Linear| layer.into_record_group(ParamGroup::from_predicate("lora"));
        let mut theirs = packed(device).materialize().apply_lora(lora.clone());
        let mut ours = packed(device).add_adapters(&lora).unwrap();
        [theirs, ours] = [theirs, ours].map(with_seeded_factors);
        for forward in [Linear::forward, Linear::qforward] {
            let (expected, actual);
            ((theirs, expected), (ours, actual)) =
                (step(theirs, Linear::forward), step(ours, forward));
            assert_close(actual, expected);
            assert_close(ours.weight.val(), theirs.weight.val());
        }
        let loaded = packed(device)
            .add_adapters(&lora)
            .unwrap()
            .load_record(factors(ours.clone()).allow_partial(true));
        assert_eq!(values(loaded.weight.val()), values(ours.weight.val()));

        let expected =
            ours.weight.val().transpose().fake_quantize(&scheme("nf4-g32")).unwrap().transpose();
        let (merged, _) = ours.merge_adapters_lossy().unwrap();
        assert_eq!(values(merged.weight.val()), values(expected));
        assert_eq!(merged.num_params(), 64 * 8 + 8);
    }
}

#[test]
fn adapters_need_a_packed_layer_that_has_none() {
    let (device, lora) = (&device("flex"), &Lora::new(4, 8.0));
    let error = |layer: Linear, lora| layer.add_adapters(lora).unwrap_err().to_string();
    assert!(
        error(LinearConfig::new(2, 2).init(device), lora).ends_with("quantize the model first")
    );
    assert!(
        error(packed(device).add_adapters(lora).unwrap(), lora)
            .starts_with("weight `weight`: LoRA")
    );
    assert!(error(packed(device), &Lora::new(0, 8.0)).contains("a rank of 1 or more"));
}

pub fn with_seeded_factors<M: Module>(layer: M) -> M {
    struct Seeder;

    impl ModuleMapper for Seeder {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|old| match old.is_require_grad() {
                true => (random(3, old.dims(), &old.device()) * 0.2).detach().require_grad(),
                false => old,
            })
        }
    }

    layer.map(&mut Seeder)
}

/// The adapter is a change of rank 2, of this share of the weight's norm.
#[rstest::rstest]
#[case(0.0001, None)]
#[case(0.01, Some("f16"))]
#[case(0.03, Some("int8-g32"))]
#[case(0.1, Some("int8-g32"))]
#[case(1.0, Some("nf4-g64"))]
fn merging_keeps_what_was_learned(#[case] share: f32, #[case] expected: Option<&str>) {
    struct Factors([Tensor<2>; 2]);

    impl ModuleMapper for Factors {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let factor = self.0.iter().find(|factor| factor.dims()[..] == param.dims());
            factor.map_or(param.clone(), |factor| {
                Param::from_tensor(factor.clone().reshape(param.dims()))
            })
        }
    }

    let device = &device("flex");
    let squares = |values: Tensor<2>| values.square().sum().into_scalar::<f32>();
    let float = seeded(LinearConfig::new(256, 256).with_bias(false).init(device));
    let (base, _) = float.quantize(&recipe("nf4-g64")).unwrap();
    let (down, up) = (random(1, [256, 2], device), random(2, [2, 256], device));
    let size = (squares(base.weight.val()) / squares(down.clone().matmul(up.clone()))).sqrt();
    let up = up * (share * size);
    let change = down.clone().matmul(up.clone());
    let target = base.weight.val() + change.clone();
    let lost =
        |merged: &Linear| squares(merged.weight.val() - target.clone()) / squares(change.clone());
    let adapted = base.add_adapters(&Lora::new(2, 2.0)).unwrap().map(&mut Factors([down, up]));

    let merged = adapted.clone().merge_adapters().unwrap();
    assert!(lost(&merged) < 0.1, "{}", lost(&merged));
    let file = burn_cubequant::Checkpoint::from_model(&merged, &Default::default()).unwrap();
    assert_eq!(file.info("weight").unwrap().scheme, expected.map(scheme));

    let (lossy, losses) = adapted.merge_adapters_lossy().unwrap();
    assert!((losses["weight"] / f64::from(lost(&lossy)) - 1.).abs() < 0.01, "{losses:?}");
}
