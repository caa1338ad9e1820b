//! Stock layers run from packed weights, and a weight that is needed in floats is still there.

use burn::{
    nn::{
        EmbeddingConfig, LinearConfig,
        transformer::{TransformerEncoderConfig, TransformerEncoderInput},
    },
    prelude::*,
    tensor::module::linear,
};
use burn_cubequant::{Usage, prelude::*};
use rstest_reuse::apply;

use crate::common::{
    assert_close, cube_backends, device, dtypes, random, recipe, tuning_cube_backends, values,
};

const BATCHES: [[usize; 2]; 3] = [[1, 1], [3, 5], [2, 32]];

/// The packed model and its float twin, which is decoded once for each weight.
fn twins<M: Module>(model: M) -> (M, M) {
    let (packed, _) = model.quantize(&recipe("uint4-g32")).unwrap();
    (packed.clone(), packed.materialize())
}

/// Leaves out the decoding that made the twin.
fn usage(model: &impl Module) -> (u64, u64) {
    let by_weight = model.packed_usage();
    let Usage { packed, decoded, .. } = by_weight.values().copied().sum();
    (packed, decoded - by_weight.len() as u64)
}

#[apply(tuning_cube_backends)]
fn the_stock_transformer_never_decodes_a_weight(backend: &str) {
    let device = &device(backend);
    for norm_first in [false, true] {
        let (packed, float) = twins(
            TransformerEncoderConfig::new(64, 96, 4, 2).with_norm_first(norm_first).init(device),
        );
        // Twice, because the second time Burn reuses the plans of the first.
        for [batch, length] in BATCHES.repeat(2) {
            let input =
                || TransformerEncoderInput::new(random(0, [batch, length, 64], device) * 2.0);
            assert_close(packed.forward(input()), float.forward(input()));
        }
        assert_eq!(usage(&packed), (2 * 6 * 6, 0));
    }
}

#[apply(tuning_cube_backends)]
fn a_stock_embedding_and_its_tied_head_never_decode(backend: &str) {
    let device = &device(backend);
    let (packed, float) = twins(EmbeddingConfig::new(70, 64).init(device));
    for [batch, length] in BATCHES {
        let ids = Tensor::arange(3..3 + (batch * length) as i64, device).reshape([batch, length]);
        assert_eq!(values(packed.forward(ids.clone())), values(float.forward(ids)));
        let hidden = || random(1, [batch, length, 64], device).tanh();
        let expected = linear(hidden(), float.weight.val().transpose(), None);
        assert_close(linear(hidden(), packed.weight.val().transpose(), None), expected.clone());
        assert_close(hidden().matmul(packed.weight.val().unsqueeze().transpose()), expected);
    }
    assert_eq!(usage(&packed), (3 * 3, 0));
}

#[apply(cube_backends)]
fn one_plan_serves_weights_of_different_schemes(backend: &str) {
    let device = &device(backend);
    let model: Vec<_> = (0..3).map(|_| LinearConfig::new(32, 32).init(device)).collect();
    let recipe = recipe("int2-g16").with("1", "uint8".parse().unwrap()).with("2", Scheme::f16());
    let (packed, _) = model.quantize(&recipe).unwrap();
    for (packed, float) in packed.iter().zip(packed.clone().materialize()) {
        assert_close(
            packed.forward(random(2, [32], device)),
            float.forward(random(2, [32], device)),
        );
    }
    assert_eq!(usage(&packed), (3, 0));
}

#[apply(cube_backends)]
fn a_model_of_any_float_type_runs_packed(backend: &str) {
    let device = &device(backend);
    for dtype in dtypes(device) {
        let mut layer = LinearConfig::new(64, 8).with_bias(false).init(device);
        layer.weight = layer.weight.map(|weight| weight.cast(dtype));
        let (packed, _float) = twins(layer);
        let input = random(3, [2, 64], device).cast(dtype);
        let output = packed.forward(input.clone());
        assert_eq!(output.dtype(), input.dtype());
        assert_eq!(values(output), values(packed.qforward(input)));
        assert_eq!(usage(&packed), (2, 0));
    }
}

#[apply(tuning_cube_backends)]
fn a_weight_that_is_kept_or_changed_is_decoded(backend: &str) {
    let device = &device(backend);
    let (packed, float) = twins(LinearConfig::new(32, 32).init(device));
    let input = random(4, [32, 32], device);
    let uses: [fn(Tensor<2>, Tensor<2>) -> Tensor<2>; 6] = [
        |x, w| x.matmul(w.clone()) + w,
        |x, w| x.matmul(w * 2.0),
        |x, w| x.matmul(w.transpose()),
        |x, w| w.matmul(x),
        |x, w| x.reshape([64, 16]).matmul(w.reshape([16, 64])),
        |x, w| w.select(0, Tensor::from_data([5, 1], &x.device())),
    ];
    for apply in uses {
        assert_close(
            apply(input.clone(), packed.weight.val()),
            apply(input.clone(), float.weight.val()),
        );
    }
    let kept = packed.weight.val();
    assert_close(input.clone().matmul(kept.clone()), input.matmul(float.weight.val()));
    assert_eq!(values(kept), values(float.weight.val()));
    assert_eq!(usage(&packed), (0, 7));
}

#[apply(cube_backends)]
fn threads_share_one_packed_model(backend: &str) {
    let device = &device(backend);
    let (packed, float) = twins(LinearConfig::new(64, 16).init(device));
    std::thread::scope(|scope| {
        for seed in 0..3 {
            let (packed, float) = (&packed, &float);
            scope.spawn(move || {
                assert_close(
                    packed.forward(random(seed, [2, 64], device)),
                    float.forward(random(seed, [2, 64], device)),
                );
            });
        }
    });
    assert_eq!(usage(&packed), (3, 0));
}

#[cfg(feature = "autodiff")]
#[apply(cube_backends)]
fn inference_on_an_autodiff_device_runs_packed(backend: &str) {
    let device = &device(backend).autodiff();
    let (packed, float) = twins(LinearConfig::new(64, 16).init(device));
    let input = random(5, [2, 3, 64], device);
    assert_close(packed.forward(input.clone()), float.forward(input));
    assert_eq!(usage(&packed), (1, 0));
}
