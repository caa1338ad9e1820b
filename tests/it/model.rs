//! Quantized models give what float models of the decoded weights give, and remain Burn modules.

use burn::{
    module::{Module, Param},
    nn::{
        EmbeddingConfig, Linear, LinearConfig, LinearLayout,
        conv::{Conv1dConfig, Conv2dConfig, ConvTranspose2dConfig},
    },
    prelude::*,
};
use burn_cubequant::{Layout, Usage, cubequant::reference, prelude::*};
use rstest_reuse::apply;

use crate::common::{
    assert_close, backends, device, random, recipe, scheme, tensor, tuning_backends, values,
};

/// The scalar reference's fake-quant of a weight whose first axis is the outputs.
fn rounded<const D: usize>(weight: Tensor<D>, name: &str) -> Tensor<D> {
    let (dims, device) = (weight.dims(), weight.device());
    let layout = Layout::new(&scheme(name), &[dims[0], dims[1..].iter().product()]).unwrap();
    tensor(&reference::fake_quantize(&values(weight), &layout, None).unwrap(), dims, &device)
}

/// A layer, quantized, and a float one with the values that it should then have.
fn linears(config: LinearConfig, name: &str, device: &Device) -> (Linear, Linear) {
    let layer = config.init(device);
    let weight =
        Param::from_tensor(rounded(layer.weight.val().transpose(), name).transpose().detach());
    let expected = Linear { weight, bias: layer.bias.clone() };
    (layer.quantize(&recipe(name)).unwrap().0, expected)
}

#[apply(tuning_backends)]
fn a_linear_is_grouped_along_its_inputs(backend: &str) {
    let device = &device(backend);
    for name in ["uint4-g16", "int8-channel", "f16", "bf16"] {
        let (packed, expected) = linears(LinearConfig::new(40, 24), name, device);
        assert_eq!(values(packed.weight.val()), values(expected.weight.val()));
        let input = random(0, [2, 3, 40], device);
        assert_close(packed.forward(input.clone()), expected.forward(input.clone()));
        assert_close(packed.qforward(input.clone()), expected.forward(input.clone()));
        assert_eq!(values(expected.qforward(input.clone())), values(expected.forward(input)));
    }
}

#[apply(backends)]
fn the_explicit_calls_never_decode(backend: &str) {
    let device = &device(backend);
    let float = EmbeddingConfig::new(50, 32).init(device);
    let table = rounded(float.weight.val(), "int4-g16");
    let model = (float, LinearConfig::new(32, 32).init(device));
    let (model, _) = model.quantize(&recipe("int4-g16")).unwrap();
    let ids = Tensor::<2, Int>::from_data([[3, 49], [0, 3]], device);
    let hidden = model.0.qforward(ids.clone());
    assert_eq!(values(hidden.clone()), values(table.clone().select(0, ids.flatten(0, 1))));
    let hidden = model.1.qforward(hidden);
    assert_close(model.0.qlogits(hidden.clone()), hidden.matmul(table.transpose().unsqueeze()));
    let usage: Usage = model.packed_usage().into_values().sum();
    assert_eq!((usage.packed, usage.decoded), (3, 0));
}

#[apply(tuning_backends)]
fn convolutions_have_a_row_for_each_output_channel(backend: &str) {
    let (device, name) = (&device(backend), "int4-channel");
    let model = (
        Conv1dConfig::new(4, 6, 3).init(device),
        Conv2dConfig::new([4, 6], [3, 2]).with_groups(2).init(device),
        ConvTranspose2dConfig::new([4, 6], [2, 2]).init(device),
    );
    let mut expected = model.clone();
    expected.0.weight = expected.0.weight.map(|weight| rounded(weight, name));
    expected.1.weight = expected.1.weight.map(|weight| rounded(weight, name));
    expected.2.weight =
        expected.2.weight.map(|weight| rounded(weight.swap_dims(0, 1), name).swap_dims(0, 1));
    let (packed, report) = model.quantize(&recipe(name)).unwrap();
    assert!(
        report.weights.iter().all(|weight| weight.kind == LayerKind::Conv)
            && report.weights.len() == 3
    );
    let (line, image) = (random(1, [2, 4, 9], device), random(2, [2, 4, 5, 5], device));
    assert_close(packed.0.forward(line.clone()), expected.0.forward(line));
    assert_close(packed.1.forward(image.clone()), expected.1.forward(image.clone()));
    assert_close(packed.2.forward(image.clone()), expected.2.forward(image));
}

#[apply(backends)]
fn a_tie_is_followed_by_value_into_any_module(backend: &str) {
    let device = &device(backend);
    let layer = LinearConfig::new(8, 8).with_bias(false).init(device);
    let doubled = Linear { weight: layer.weight.clone().map(|weight| weight * 2.0), bias: None };
    let expected = rounded(layer.weight.val().transpose(), "int4-g4").transpose();
    let (model, report) =
        (layer.weight.clone(), layer, doubled).quantize(&recipe("int4-g4")).unwrap();
    assert_eq!(report.weights.iter().map(|weight| weight.tied.len()).collect::<Vec<_>>(), [1, 0]);
    assert_eq!(values(model.0.val()), values(expected.clone()));
    assert_eq!(values(model.2.weight.val()), values(expected * 2.0));
}

#[cfg(feature = "flex")]
#[apply(backends)]
fn a_model_moves_between_backends(backend: &str) {
    let (there, flex) = (&device(backend), &device("flex"));
    let (packed, expected) = linears(LinearConfig::new(32, 8), "uint4-g16", flex);
    for moved in
        [packed.clone().move_to(there), packed.clone().to_device(there), packed.fork(there)]
    {
        assert_eq!((moved.devices(), moved.num_params()), (vec![there.clone()], 32 * 8 + 8));
        assert_close(
            moved.forward(random(3, [2, 32], there)),
            expected.forward(random(3, [2, 32], flex)),
        );
    }
}

#[apply(backends)]
fn burns_save_stores_the_decoded_weights(backend: &str) {
    let device = &device(backend);
    for layout in [LinearLayout::Row, LinearLayout::Col] {
        // Square, because Burn checks a record's shape before it transposes.
        let config = || LinearConfig::new(16, 16).with_layout(layout);
        let (packed, expected) = linears(config(), "int4-g8", device);
        let loaded = config().init(device).load_record(packed.clone().into_record());
        assert_eq!(values(loaded.weight.val()), values(expected.weight.val()));

        let mut changed = packed.clone().materialize();
        changed.weight = changed.weight.map(|weight| weight * 2.0);
        let loaded = packed.materialize().load_record(changed.into_record());
        assert_eq!(values(loaded.weight.val()), values(expected.weight.val() * 2.0));
    }
}

#[cfg(feature = "autodiff")]
#[apply(tuning_backends)]
fn gradients_reach_the_input_and_the_bias(backend: &str) {
    let device = &device(backend).autodiff();
    let (packed, expected) = linears(LinearConfig::new(32, 8), "uint4-g16", device);
    let packed = packed.valid().train();
    let gradients = |layer: &Linear, call: fn(&Linear, Tensor<2>) -> Tensor<2>| {
        let input = random(4, [3, 32], device).require_grad();
        let grads = call(layer, input.clone()).square().sum().backward();
        (input.grad(&grads).unwrap(), layer.bias.as_ref().unwrap().grad(&grads).unwrap())
    };
    for call in [Linear::forward, Linear::qforward] {
        let (actual, expected) = (gradients(&packed, call), gradients(&expected, Linear::forward));
        assert_close(actual.0, expected.0);
        assert_close(actual.1, expected.1);
    }
}

/// The weight is twice the identity, so each thread's output shows whose input it came from.
#[apply(backends)]
fn threads_share_one_quantized_model(backend: &str) {
    let device = &device(backend);
    let doubling = Vec::from_iter((0..32 * 32).map(|at| if at % 33 == 0 { 2. } else { 0. }));
    let weight = Param::from_tensor(tensor(&doubling, [32, 32], device));
    let (layer, _) = Linear { weight, bias: None }.quantize(&recipe("e2m1-g32-e8m0")).unwrap();
    std::thread::scope(|scope| {
        for thread in 0..4 {
            let layer = layer.clone();
            scope.spawn(move || {
                for round in 0..25 {
                    let input = random(100 * thread + round, [1, 32], device);
                    let expected = Vec::from_iter(values(input.clone()).iter().map(|x| 2. * x));
                    let expected = tensor(&expected, [1, 32], device);
                    assert_close(layer.qforward(input.clone()), expected.clone());
                    assert_close(layer.forward(input), expected);
                }
            });
        }
    });
    let Usage { packed, decoded, .. } = layer.packed_usage()["weight"];
    assert_eq!((packed, decoded), if backend == "flex" { (100, 100) } else { (200, 0) });
}
