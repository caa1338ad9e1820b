//! Fitting a checkpoint to a model's layers.

use burn::nn::LinearConfig;
use burn_cubequant::NameMap;

use super::{Scratch, assert_says, checkpoint, floats, quantized};
use crate::common::{device, tensor, values};

#[test]
fn layers_that_are_stored_as_one_with_their_inputs_first_load_apart() {
    let scratch = Scratch::new();
    let file = checkpoint(&[
        ("both.weight", &[2, 4], &[1., 2., 3., 4., 5., 6., 7., 8.]),
        ("both.bias", &[4], &[10., 20., 30., 40.]),
        ("mask", &[1], &[0.]),
    ]);
    let file = scratch.reopened(&file, "fused.safetensors").without("mask").unwrap();
    let file = file.transposed("both").unwrap().split("both", &["0", "1"]).unwrap();
    let device = &device("flex");
    for file in [scratch.reopened(&file, "apart.safetensors"), file] {
        let fresh = [(); 2].map(|()| LinearConfig::new(2, 2).init(device));
        let layers = file.load(fresh, &NameMap::new()).unwrap();
        let outputs =
            layers.map(|layer| values(layer.forward(tensor(&[1., 100.], [1, 2], device))));
        assert_eq!(outputs, [[511., 622.], [733., 844.]]);
    }
}

#[test]
fn a_packed_tensor_is_split_with_its_scales() {
    let file = quantized(checkpoint(&[("w", &[2, 2], &[7., 1., -14., 4.])]), "int4-channel");
    let parts = file.clone().split("w", &["a", "b"]).unwrap();
    assert_eq!([floats(&parts, "a"), floats(&parts, "b")], [[7., 1.], [-14., 4.]]);
    assert_eq!(parts.info("b").unwrap().encoding, "int4-channel");
    assert_says(file.transposed("w").unwrap_err(), &["tensor `w`", "`dequantize` it first"]);
}

#[test]
fn a_slip_is_named() {
    let file = || checkpoint(&[("fused.weight", &[3, 2], &[0.; 6]), ("a.weight", &[1], &[0.])]);
    assert_says(file().without("fusde").unwrap_err(), &["`fusde`", "`fused.weight`"]);
    for parts in [&["x", "y"][..], &[]] {
        assert_says(file().split("fused", parts).unwrap_err(), &["`fused.weight`", "[3, 2]"]);
    }
    assert_says(file().split("fused", &["a", "b", "c"]).unwrap_err(), &["`a.weight`", "its name"]);
    let layer = LinearConfig::new(3, 2).with_bias(false).init(&device("flex"));
    let error = file().load(layer, &NameMap::new().rename("", "fused")).unwrap_err();
    assert_says(error, &["got [3, 2]; see `Checkpoint::transposed`"]);
}
