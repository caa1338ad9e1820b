//! Which scheme a recipe gives a file's tensors.

use burn_cubequant::prelude::*;

use super::{Scratch, assert_says, checkpoint, floats, quantized};
use crate::common::{device, recipe, scheme};

#[test]
fn a_default_spares_fragile_tensors_and_says_so() {
    let values = [1.; 4096];
    let tensors = [
        ("wte.weight", &[8, 512][..], &values[..]),
        ("lm_head.weight", &[8, 512], &values),
        ("mlp.weight", &[64, 64], &values),
        ("depthwise.weight", &[256, 1, 4, 4], &values),
        ("wide.weight", &[16, 64, 2, 2], &values),
    ];
    let file =
        checkpoint(&tensors).quantize(&Recipe::new(scheme("int4")), &device("flex")).unwrap();
    let schemes = Vec::from_iter(file.tensors().map(|tensor| tensor.encoding));
    assert_eq!(schemes, ["int8-g32", "int8-g32", "int4-g32", "int8-channel", "int4-g32"]);
    let notes = file.save(Scratch::new().path("m.safetensors")).unwrap().notes.join("\n");
    assert_says(notes, &["an embedding", "`wte.weight`, `lm_head.weight`", "`depthwise.weight`"]);
}

#[test]
fn a_layer_of_every_block_is_no_head_for_having_a_table_s_shape() {
    let names = ["wpe.weight", "h.0.c_proj.weight", "h.1.c_proj.weight", "head.weight"];
    let file = checkpoint(&names.map(|name| (name, &[32, 32][..], &[1.; 1024][..])));
    let file = file.quantize(&Recipe::new(scheme("int4")), &device("flex")).unwrap();
    let schemes = Vec::from_iter(file.tensors().map(|tensor| tensor.encoding));
    assert_eq!(schemes, ["int8-g32", "int4-g32", "int4-g32", "int8-g32"]);
}

#[test]
fn a_folder_says_what_it_holds_and_not_what_was_chosen() {
    let file = checkpoint(&[("wte.weight", &[2, 32], &[1.; 64])]);
    let file = file.quantize(&Recipe::new(scheme("int4")), &device("flex")).unwrap();
    let notes = file.save(Scratch::new().path("out")).unwrap().notes.join("\n");
    assert!(!notes.contains("int8-g32"), "{notes}");
    assert_says(notes, &["none of these layers packed", "`wte.weight` is written as floats"]);
}

/// Each row is its own largest value, so with a scale of its own it comes back whole.
#[test]
fn each_row_of_each_expert_is_a_channel() {
    let values =
        Vec::from_iter([127., 127. / 1024., 254., 127. / 256.].map(|size| [size; 32]).concat());
    let file = quantized(checkpoint(&[("experts", &[2, 2, 32], &values)]), "int8-channel");
    assert_eq!(floats(&file, "experts"), values);
}

#[test]
fn quantizing_what_is_all_quantized_is_refused() {
    let scratch = Scratch::new();
    let file = quantized(checkpoint(&[("w", &[1, 32], &[1.; 32])]), "q8_0");
    let error = scratch.reopened(&file, "m.gguf").quantize(&recipe("q4_0"), &device("flex"));
    assert_says(error.unwrap_err(), &["quantized already", "dequantize"]);
}
