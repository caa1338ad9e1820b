//! Known faults of training and calibration, each with a small input worked by hand.

use burn::{
    module::Param,
    nn::Linear,
    optim::{GradientsParams, SgdConfig},
    prelude::*,
};
use burn_cubequant::{Scales, prelude::*};
use rstest_reuse::apply;

use super::{reloaded, scales, show, state};
use crate::common::{
    backends, decoded, device, dtypes, from_codes, given, recipe, scheme, tensor, values,
};

#[apply(backends)]
fn an_integer_sum_saturates_nowhere(backend: &str) {
    let device = &device(backend);
    let input = from_codes("uint8", [1, 2], &[255, 255], &[1.], device);
    for (zero, sum) in [(0, 64_770.), (-10, 69_870.)] {
        let weight = tensor(&[127. - zero as f32; 2], [1, 2], device);
        let weight =
            weight.clone().quantize_with(&given("int8-affine", 1., zero, &weight)).unwrap();
        assert_eq!(weight.to_host().unwrap().codes(), [127, 127]);
        assert_eq!(values(input.matmul_integer(&weight, None).unwrap()), [sum]);
    }
}

#[apply(backends)]
fn a_bias_far_above_the_scales_is_kept(backend: &str) {
    let device = &device(backend);
    let input = from_codes("int8", [1, 2], &[0, 0], &[2f32.powi(-7)], device);
    let weight = from_codes("int8", [1, 2], &[127, 127], &[2f32.powi(-30)], device);
    let output = input.matmul_integer(&weight, Some(Tensor::ones([1], device))).unwrap();
    assert_eq!(values(output.clone()), [1.]);
    assert_eq!(
        decoded(&output.clone().quantize_with(&given("uint8", 0.25, 3, &output)).unwrap()),
        [1.]
    );
}

#[apply(backends)]
fn a_histogram_survives_constant_and_growing_ranges(backend: &str) {
    let device = &device(backend);
    let observe = |observer, batches: &[&[f32]]| {
        let layer = ActivationQuant::observed(scheme("uint8"), observer).init(device).unwrap();
        show(&layer, batches.iter().map(|batch| tensor(batch, [batch.len()], device)));
        (
            layer.observed_range().unwrap().map(|end| values(end)[0]),
            values(layer.histogram().unwrap()),
            scales(&layer)[0],
        )
    };
    for observer in [Observer::Percentile(99.9), Observer::Mse, Observer::Kl] {
        let (range, _, scale) = observe(observer, &[&[2.]]);
        assert_eq!((range, scale), ([2., 2.], 2. / 255.), "{observer:?}");
    }
    let (_, counts, _) = observe(Observer::Mse, &[&[0., 8.], &[1.; 98]]);
    assert_eq!((counts.iter().sum::<f32>(), counts[2048 / 8]), (100., 98.));
    let (range, counts, _) = observe(Observer::Mse, &[&[0., 1e-30], &[0., 1000.]]);
    assert_eq!((range, counts.len(), counts[0], counts[2047]), ([0., 1000.], 2048, 3., 1.));
}

#[apply(backends)]
fn learned_gradients_are_those_of_lsq(backend: &str) {
    for device in [device(backend).autodiff(), device(backend).autodiff().gradient_checkpointing()]
    {
        for dtype in dtypes(&device) {
            let input =
                tensor(&[0.375, 10., -10.], [3], &device).cast(dtype).detach().require_grad();
            let [scale, zero] =
                [0.5, 0.].map(|value| tensor(&[value], [1], &device).require_grad());
            let learned = Scales::from_tensors(
                &scheme("int4-affine"),
                [3],
                scale.clone(),
                Some(zero.clone()),
            )
            .unwrap();
            let output = (input.clone() * 1.0)
                .fake_quantize_with(&learned.with_gradient_factor(1.))
                .unwrap();
            // Its gradient makes Burn ask for the output again.
            let upstream = tensor(&[2., 3., 5.], [3], &device).cast(dtype).detach().require_grad();
            let grads = (output.clone() * upstream.clone()).sum().backward();
            assert_eq!(values(output), [0.5, 3.5, -4.]);
            let all = [input, scale, zero, upstream].map(|leaf| values(leaf.grad(&grads).unwrap()));
            assert_eq!(
                all,
                [vec![2., 0., 0.], vec![-18.5], vec![-4.], vec![0.5, 3.5, -4.]],
                "{dtype:?}"
            );
        }
    }
}

#[apply(backends)]
fn converting_gives_what_training_saw(backend: &str) {
    let weight = Param::from_tensor(tensor(&[-1., 0.3, 3.5], [3, 1], &device(backend)));
    let prepared = Linear { weight, bias: None }.prepare_qat(&recipe("int4")).unwrap();
    assert_eq!(values(prepared.weight.val()), [-1., 0.5, 3.5]);
    assert_eq!(values(prepared.convert().unwrap().0.weight.val()), [-1., 0.5, 3.5]);
}

#[apply(backends)]
fn evaluation_changes_no_state(backend: &str) {
    let (plain, device) = (&device(backend), &device(backend).autodiff());
    let layer = ActivationQuant::observed(scheme("int8"), Observer::MinMax).init(device).unwrap();
    layer.forward(tensor(&[-1., 127.], [2], device));
    let before = state(&layer);
    for (layer, device) in
        [(layer.valid(), plain), (layer.clone(), plain), (layer.clone().freeze(), device)]
    {
        assert_eq!(values(layer.forward(tensor(&[1000.], [1], device))), [127.]);
        assert_eq!((scales(&layer), state(&layer)), (vec![1.], before.clone()));
    }
}

#[apply(backends)]
fn an_observer_is_saved_and_loaded(backend: &str) {
    let device = &device(backend).autodiff();
    let fresh = || {
        ActivationQuant::observed(scheme("int4-channel"), Observer::MinMax)
            .init_for([2, 2], device)
            .unwrap()
    };
    let layer = fresh();
    layer.forward(tensor(&[7., 1., 14., -2.], [2, 2], device));
    for layer in [layer.clone(), reloaded(layer, fresh())] {
        let layer = layer.set_observers_frozen(true);
        assert_eq!(
            values(layer.forward(tensor(&[2.2, 9., 2.2, 9.], [2, 2], device))),
            [2., 7., 2., 8.]
        );
        assert_eq!(scales(&layer), [1., 2.]);
    }
}

#[apply(backends)]
fn a_tied_scale_stays_one_parameter(backend: &str) {
    let device = &device(backend).autodiff();
    let fresh = || {
        let first =
            ActivationQuant::dynamic(scheme("int2")).learn(Learned::Scale).init(device).unwrap();
        (first.tied(), first)
    };
    let layers = fresh();
    layers.1.forward(tensor(&[0.5], [1], device));
    let mut layers = reloaded(layers, fresh());
    let mut optimizer = SgdConfig::new().init();
    for expected in [0.3125, 0.125] {
        // A clipped value gives the top level, 1, as the scale's slope.
        let [first, second] =
            [&layers.0, &layers.1].map(|layer| layer.forward(tensor(&[9.], [1], device)));
        let grads = GradientsParams::from_grads((first + second * 2.).backward(), &layers);
        let (copy, before) = (layers.clone(), scales(&layers.0));
        layers = optimizer.step(0.0625, layers, grads);
        assert_eq!([scales(&layers.0), scales(&layers.1)], [[expected]; 2]);
        assert_eq!(scales(&copy.set_fake_quant(true).1), before, "a copy of the model followed it");
    }
}

#[test]
fn learning_waits_for_activations_that_are_not_zeros() {
    let device = &device("flex").autodiff();
    let observed = ActivationQuant::observed(scheme("int8"), Observer::MinMax);
    for settings in [ActivationQuant::dynamic(scheme("int8")), observed] {
        let layer = settings.learn(Learned::Scale).init(device).unwrap();
        for batch in [[0., 0.], [127., -3.]] {
            assert_eq!(values(layer.forward(tensor(&batch, [2], device))), batch);
        }
        assert_eq!(super::scales(&layer), [1.]);
    }
}
