//! Fused layers give what the layers give one by one.

use burn::{
    nn::{Linear, LinearConfig, RmsNorm, RmsNormConfig},
    prelude::*,
    tensor::activation::{gelu, silu},
};
use burn_cubequant::{Activation, ActivationQuant, Error, FusedLinear, cubequant, prelude::*};
use rstest_reuse::apply;

use super::{Seeded, linear};
use crate::common::{assert_close, backends, device, random, recipe, scheme, values};

/// The second has no bias.
fn layers(outputs: usize, recipe: Option<&Recipe>, device: &Device) -> (RmsNorm, [Linear; 3]) {
    let unbiased = LinearConfig::new(64, outputs).with_bias(false).init(device);
    let layers = [linear(64, outputs, device), unbiased, linear(64, 8, device)];
    let (norm, layers) = (RmsNormConfig::new(64).init(device), layers).map(&mut Seeded(0));
    (norm, recipe.iter().fold(layers, |layers, recipe| layers.quantize(recipe).unwrap().0))
}

/// Holds it to the same layers on Flex, and returns how many matrices the three became.
fn check(outputs: usize, recipe: Option<&Recipe>, device: &Device) -> usize {
    let flex = &crate::common::device("flex");
    let (norm, apart) = layers(outputs, recipe, flex);
    let normed = norm.forward(random(1, [2, 3, 64], flex));
    let [a, b, c] = apart.map(|layer| layer.qforward(normed.clone()));
    let residual = |device| random(2, [2, 3, outputs], device);

    let (norm, [first, second, third]) = layers(outputs, recipe, device);
    let joined =
        FusedLinear::new(&[&first, &second, &third]).unwrap().with_rms_norm(&norm).unwrap();
    let joined = joined.with_activation(Activation::Gelu);
    let gated = FusedLinear::gated(&first, &second, Activation::Silu)
        .unwrap()
        .with_rms_norm(&norm)
        .unwrap();
    let input = random(1, [2, 3, 64], device);
    assert_close(
        joined.forward(input.clone()),
        gelu(Tensor::cat(vec![a.clone(), b.clone(), c], 2)),
    );
    assert_close(
        gated.forward_add(input.clone(), residual(device)),
        silu(a.clone()) * b.clone() + residual(flex),
    );
    let twice = gated.with_activation(Activation::Gelu);
    assert_close(twice.forward_add(input, residual(device)), gelu(silu(a) * b) + residual(flex));
    joined.packed_usage().len()
}

#[apply(backends)]
fn layers_of_one_scheme_become_one_matrix(backend: &str) {
    assert_eq!(check(16, Some(&recipe("uint4-g32")), &device(backend)), 1);
}

/// Only a GPU's matmul can round its own input.
#[apply(backends)]
fn layers_that_round_their_inputs_alike_become_one_matrix_on_a_gpu(backend: &str) {
    let matrices = if ["flex", "cpu"].contains(&backend) { 3 } else { 1 };
    for inputs in ["e4m3-channel", "int8-channel"] {
        let recipe = recipe("uint4-g32").inputs("*", ActivationQuant::dynamic(scheme(inputs)));
        assert_eq!(check(16, Some(&recipe), &device(backend)), matrices, "{inputs}");
    }
}

#[test]
fn every_part_of_a_scheme_s_parameters_is_joined() {
    for name in ["q4_0", "q4_k", "int8-channel", "uint3-g16-offset", "f16"] {
        assert_eq!(check(32, Some(&recipe(name)), &device("flex")), 1, "{name}");
    }
    assert_eq!(check(32, None, &device("flex")), 0);
}

#[test]
fn layers_that_cannot_be_one_matrix_stay_apart() {
    let device = &device("flex");
    assert_eq!(check(16, Some(&recipe("q4_0").with("0", scheme("q8_0"))), device), 2);
    assert_eq!(check(16, Some(&recipe("q4_0").skip("1")), device), 2);
    let quantized_inputs =
        recipe("int8-channel").inputs("*", ActivationQuant::dynamic(scheme("int4-channel")));
    for recipe in [recipe("int8"), recipe("nvfp4"), quantized_inputs] {
        assert_eq!(check(16, Some(&recipe), device), 3);
    }
    // The zero points of 5 rows do not fill whole words.
    assert_eq!(check(5, Some(&recipe("uint4-g32")), device), 3);
}

#[apply(backends)]
fn a_gradient_reaches_the_input(backend: &str) {
    let device = &device(backend).autodiff();
    let (_, [first, second, _]) = layers(16, Some(&recipe("q8_0")), device);
    let fused = FusedLinear::new(&[&first, &second]).unwrap();
    let input = random(1, [1, 64], device).require_grad();
    let gradient = input.grad(&fused.forward(input.clone()).sum().backward()).unwrap();
    let [first, second] = [first, second].map(|layer| values(layer.weight.val()));
    let expected = first.chunks(16).zip(second.chunks(16)).map(|(a, b)| a.iter().chain(b).sum());
    assert_close(gradient, crate::common::tensor(&expected.collect::<Vec<f32>>(), [1, 64], device));
}

#[test]
fn layers_that_do_not_fit_together_are_named() {
    let device = &device("flex");
    let [square, narrow, short] =
        [(8, 8), (4, 8), (8, 4)].map(|(inputs, outputs)| linear(inputs, outputs, device));
    for result in [
        FusedLinear::new(&[]),
        FusedLinear::new(&[&square, &narrow]),
        FusedLinear::gated(&square, &short, Activation::Silu),
        FusedLinear::new(&[&narrow]).unwrap().with_rms_norm(&RmsNormConfig::new(8).init(device)),
    ] {
        assert!(matches!(result, Err(Error::Kernel(cubequant::Error::Length { .. }))));
    }
}
