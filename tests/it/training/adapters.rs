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
        let merged = ours.merge_adapters().unwrap();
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

fn with_seeded_factors(layer: Linear) -> Linear {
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
