//! What only Flex does: int8 inputs, and decoding for a stock `forward`.

use burn::{
    module::Param,
    nn::{Linear, LinearConfig},
    prelude::*,
};
use burn_cubequant::{FusedLinear, cubequant::testing, prelude::*};

fn values<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.try_into_vec_as().unwrap()
}

/// Every weight is 127, which `int8` holds exactly.
fn summing(size: usize, recipe: &Recipe) -> Linear {
    let weight = Param::from_tensor(Tensor::full([size, size], 127.0, &Device::flex()));
    Linear { weight, bias: None }.quantize(recipe).unwrap().0
}

/// Its first 32 values get a scale of 1, so its 0.25 rounds to 0.
fn input(size: usize, device: &Device) -> Tensor<2> {
    let mut input = vec![0.0; size];
    input[..2].copy_from_slice(&[127.0, 0.25]);
    Tensor::from_data(TensorData::new(input, [1, size]), device)
}

const ROUNDED: f32 = 127.0 * 127.0;
const EXACT: f32 = 127.25 * 127.0;

#[test]
fn a_large_layer_rounds_its_input_unless_it_is_set_to_be_exact() {
    let (device, recipe) = (&Device::flex(), &Recipe::uniform("int8".parse().unwrap()));
    let first = |layer: &Linear| values(layer.qforward(input(256, device)))[0];
    let fused = |layer: &Linear| {
        values(FusedLinear::new(&[layer, layer]).unwrap().forward(input(256, device)))[300]
    };
    let layer = summing(256, recipe);
    assert_eq!([first(&layer), fused(&layer)], [ROUNDED; 2]);
    assert_eq!(values(layer.forward(input(256, device)))[0], EXACT);

    let layer = layer.set_exact_matmul(true);
    assert_eq!([first(&layer), fused(&layer), first(&layer.valid())], [EXACT; 3]);
    assert_eq!(first(&layer.set_exact_matmul(false)), ROUNDED);
    assert_eq!(values(summing(255, recipe).qforward(input(255, device)))[0], EXACT);
}

#[cfg(feature = "autodiff")]
#[test]
fn training_multiplies_exactly() {
    let layer = summing(256, &Recipe::uniform("int8".parse().unwrap())).train();
    let input = input(256, &Device::flex().autodiff()).require_grad();
    assert_eq!(values(layer.qforward(input))[0], EXACT);
}

/// Decoded weights of one size take turns in one buffer.
#[test]
fn a_decoded_weight_is_never_overwritten_or_stale() {
    let (device, scheme) = (&Device::flex(), "uint4-g32".parse::<Scheme>().unwrap());
    let (layers, expected): (Vec<_>, Vec<_>) = (0..40)
        .map(|seed| {
            let weight = Tensor::<2>::from_data(
                TensorData::new(testing::random(seed, 70 * 96), [70, 96]),
                device,
            );
            let expected = values(weight.clone().fake_quantize(&scheme).unwrap().transpose());
            let mut layer = LinearConfig::new(96, 70).init(device);
            layer.weight = Param::from_tensor(weight.transpose());
            (layer.quantize(&Recipe::uniform(scheme.clone())).unwrap().0, expected)
        })
        .unzip();
    let held = layers[0].weight.val();
    // In a long cycle, and then in a short one, as a recurrent layer has.
    for index in (0..80).map(|turn| turn % 40).chain((0..20).map(|turn| turn % 4)) {
        assert_eq!(values(layers[index].weight.val()), expected[index]);
        // Flex adds in place where it can.
        drop(layers[index].weight.val() + 1.0);
        assert_eq!(values(layers[index].weight.val()), expected[index]);
    }
    assert_eq!(values(held), expected[0]);
}
