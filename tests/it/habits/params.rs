//! The methods of a quantized layer's `Param` itself.

use burn::{
    module::Param,
    nn::{Embedding, Linear},
    prelude::*,
};
use burn_cubequant::prelude::*;
use rstest::rstest;
use rstest_reuse::apply;

use super::{FLOATS, Kind, OUTPUT, ROUNDED, assert_gives, floats, layer, run};
use crate::common::{backends, device, recipe, tensor, values};

type Weight = Param<Tensor<2>>;

/// Each goes past the layer's state, to the parameter's own tensor.
const BYPASSES: [fn(Weight) -> Tensor<2>; 7] = [
    |weight| weight.base(),
    |weight| Tensor::clone(&weight),
    |weight| weight.into_value(),
    |weight| weight.consume().1,
    |weight| weight.map(|values| values * 1.).val(),
    |weight| weight.init_mapper(|values| values + 0.).val(),
    |weight| weight.set_require_grad(false).val(),
];

#[apply(backends)]
fn a_packed_parameter_gives_its_decoded_weight_or_the_cause(backend: &str) {
    for (kind, bypass) in [Kind::Packed, Kind::Adapted]
        .into_iter()
        .flat_map(|kind| BYPASSES.map(|bypass| (kind, bypass)))
    {
        match bypass(layer(kind, &device(backend)).weight).try_into_vec_as::<f32>() {
            Ok(weight) => assert_eq!((backend, &weight[..]), ("flex", &ROUNDED[..])),
            Err(cause) => assert!(format!("{cause:?}").contains("`weight` is packed"), "{cause:?}"),
        }
    }
}

#[test]
fn a_prepared_parameter_gives_its_floats() {
    for bypass in BYPASSES {
        assert_eq!(values(bypass(layer(Kind::Prepared, &device("flex")).weight)), FLOATS);
    }
}

#[rstest]
fn the_other_methods_see_the_layers_weight(
    #[values(Kind::Packed, Kind::Prepared, Kind::Adapted)] kind: Kind,
) {
    let device = device("flex");
    let weight = layer(kind, &device).weight;
    assert!(weight.is_initialized() && weight.adapter().is_none());
    assert_eq!((weight.lazy_shape().dims(), weight.lazy_device()), ([4, 2], device.clone()));
    assert_eq!(values(weight.transform_for_save().val()), ROUNDED);
    let mapped = weight.clone().save_mapper(|values| values).load_mapper(|values| values);
    assert_eq!(values(mapped.val()), ROUNDED);
    let (id, other) = (weight.id, tensor(&[0.5; 8], [4, 2], &device));
    assert_eq!(values(weight.transform_for_load(other, id).val()), [0.5; 8]);
}

#[apply(backends)]
fn a_head_that_is_tied_after_quantizing_is_right_or_names_the_cause(backend: &str) {
    let device = &device(backend);
    let table = Embedding { weight: Param::from_tensor(tensor(&FLOATS, [2, 4], device)) };
    let (table, _) = table.quantize(&recipe("int4")).unwrap();
    let head = Linear { weight: table.weight.clone().map(Tensor::transpose), bias: None };
    match run(&head).try_into_vec_as::<f32>() {
        Ok(logits) => assert_eq!((backend, &logits[..]), ("flex", &[9., 2.][..])),
        Err(cause) => assert!(format!("{cause:?}").contains("`weight` is packed"), "{cause:?}"),
    }
}

#[apply(backends)]
fn a_parameter_that_lost_its_codes_never_replaces_a_good_file(backend: &str) {
    let (device, folder) = (&device(backend), tempfile::tempdir().unwrap());
    let (mut packed, path) = (layer(Kind::Packed, device), folder.path().join("m.safetensors"));
    packed.save_quantized(&path).unwrap();
    packed.weight = packed.weight.set_require_grad(false);
    let message = packed.save_quantized(&path).unwrap_err().to_string();
    assert!(message.contains("`weight`") && message.contains("materialize"), "{message}");
    assert_gives(&floats([0.; 8], device).load_quantized(&path).unwrap(), OUTPUT);
}

#[test]
fn a_weight_that_lost_its_quantizer_is_not_left_in_floats() {
    let device = &device("flex").autodiff();
    let pair = (floats(FLOATS, device), floats(FLOATS, device)).prepare_qat(&recipe("int4"));
    let (kept, mut lost) = pair.unwrap();
    lost.weight = lost.weight.set_require_grad(false);
    let rejected = (kept, lost).convert().unwrap_err();
    let message = rejected.to_string();
    assert!(message.starts_with("weight `1.weight`") && message.contains("no_grad"), "{message}");

    let (kept, lost) = *rejected.model;
    let mended = lost.prepare_qat(&recipe("int4")).unwrap().no_grad();
    assert_eq!((kept, mended).convert().unwrap().0.packed_usage().len(), 2);
}
