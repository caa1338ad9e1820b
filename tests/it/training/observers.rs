//! The range that each observer settles on.

use burn::prelude::*;
use burn_cubequant::prelude::*;
use rstest::rstest;
use rstest_reuse::apply;

use super::{scales, show};
use crate::common::{device, random, scheme, slow_backends, tensor, values};

fn observed(
    name: &str,
    observer: Observer,
    batches: impl IntoIterator<Item = Tensor<1>>,
    device: &Device,
) -> FakeQuant {
    let layer = ActivationQuant::observed(scheme(name), observer).init(device).unwrap();
    show(&layer, batches);
    layer
}

/// Laplace values of unit scale.
fn laplace(device: &Device) -> Tensor<1> {
    let uniform = random(1, [200_000], device);
    uniform.clone().abs().log() * uniform.sign()
}

#[apply(slow_backends)]
fn a_percentile_clips_its_share_over_growing_batches(backend: &str) {
    let device = &device(backend);
    let batches =
        (0..4).map(|part| Tensor::<1, Int>::arange(part * 2500..(part + 1) * 2500, device).float());
    let top = 255. * scales(&observed("uint8", Observer::Percentile(90.), batches, device))[0];
    assert!((top - 9000.).abs() < 2. * 10_000. / 2048., "{top}");
}

/// The best clipping of a Laplace distribution is 2.83 at 2 bits and 5.03 at 4 (Banner et al.,
/// 2019), for levels in the middles of cells that fill the range.
#[apply(slow_backends)]
fn the_least_squared_error_is_found(backend: &str) {
    let device = &device(backend);
    for (name, levels, best) in [("uint2-offset", 4., 2.83), ("uint4-offset", 16., 5.03)] {
        let reach =
            scales(&observed(name, Observer::Mse, [laplace(device)], device))[0] * levels / 2.;
        assert!((reach / best - 1.).abs() < 0.06, "{name}: {reach}");
    }
}

#[apply(slow_backends)]
fn the_least_divergence_drops_an_outlier_and_keeps_the_body(backend: &str) {
    let device = &device(backend);
    let batch = Tensor::cat(vec![laplace(device).clamp_min(0.), tensor(&[60.], [1], device)], 0);
    let top = 255. * scales(&observed("uint8", Observer::Kl, [batch], device))[0];
    assert!((6.0..20.0).contains(&top), "{top}");
}

#[apply(slow_backends)]
fn a_batch_that_overflowed_spoils_nothing(backend: &str) {
    let device = &device(backend);
    for observer in [Observer::MinMax, Observer::MovingAverage(0.5), Observer::Percentile(100.)] {
        let batches = [[f32::INFINITY, 0.], [0., 255.], [f32::NAN; 2], [f32::NEG_INFINITY, 9e9]];
        let layer =
            observed("uint8", observer, batches.map(|batch| tensor(&batch, [2], device)), device);
        assert_eq!(scales(&layer), [1.], "{observer:?}");
    }
}

#[apply(slow_backends)]
fn fake_quant_starts_late_freezes_and_can_be_switched_off(backend: &str) {
    let device = &device(backend).autodiff();
    let settings =
        ActivationQuant::observed(scheme("int2"), Observer::MinMax).start_after(1).freeze_after(2);
    let layer = settings.init(device).unwrap();
    let pass = |layer: &FakeQuant, peak| values(layer.forward(tensor(&[0.75, peak], [2], device)));
    assert_eq!([1., 2., 8.].map(|peak| pass(&layer, peak)), [[0.75, 1.], [0., 2.], [0., 2.]]);
    let layer = layer.set_fake_quant(false);
    assert_eq!(pass(&layer, 8.), [0.75, 8.]);
    assert_eq!(pass(&layer.set_fake_quant(true), 8.), [0., 2.]);
}

#[rstest]
#[case("uint8", Observer::MovingAverage(0.), "observer: expected a rate above 0 and up to 1")]
#[case("uint8", Observer::Percentile(f32::NAN), "observer: expected a percentile above 50")]
#[case(
    "uint8-channel",
    Observer::Mse,
    "observer: expected a scheme with one scale, got Mse for `uint8-channel`"
)]
#[case(
    "uint8-g2",
    Observer::MinMax,
    "observer: expected a scheme with one scale, or one for each index"
)]
#[case("binary", Observer::MinMax, "scheme `binary`: its scales need a block's values")]
fn an_observer_that_cannot_work_is_refused(
    #[case] name: &str,
    #[case] observer: Observer,
    #[case] message: &str,
) {
    let error = ActivationQuant::observed(scheme(name), observer)
        .init_for([2, 2], &device("flex"))
        .unwrap_err();
    assert!(error.to_string().starts_with(message), "{error}");
}

#[test]
fn an_input_with_other_channels_is_refused() {
    let device = &device("flex").autodiff();
    let layer = ActivationQuant::observed(scheme("int8-axis1"), Observer::MinMax)
        .init_for([1, 3], device)
        .unwrap();
    let error = layer.try_forward(Tensor::<2>::ones([2, 4], device)).unwrap_err();
    assert_eq!(
        error.to_string(),
        "input: expected shape [1, 3], or another with [1, 3] blocks, got [2, 4]"
    );
}

#[test]
fn learning_waits_for_a_finite_batch() {
    let device = &device("flex").autodiff();
    let settings =
        ActivationQuant::observed(scheme("uint8"), Observer::MinMax).learn(Learned::Scale);
    let layer = settings.init(device).unwrap();
    [f32::INFINITY, 510., 9e9]
        .into_iter()
        .for_each(|peak| _ = layer.forward(tensor(&[0., peak], [2], device)));
    assert_eq!(scales(&layer), [2.]);
}
