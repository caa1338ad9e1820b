//! A model's file that was decoded to floats loads into the model.

use std::path::{Path, PathBuf};

use burn::{
    module::{Param, ParamId},
    nn::{EmbeddingConfig, LinearConfig, conv::Conv1dConfig},
    prelude::*,
    tensor::FloatDType,
};
use burn_cubequant::{Checkpoint, prelude::*};

use crate::{
    common::{device, tensor, values},
    files::{Scratch, released},
};

pub fn decoded(scratch: &Scratch, path: impl AsRef<Path>, dtype: FloatDType) -> PathBuf {
    let output = scratch.path("floats.safetensors");
    Checkpoint::open(path).unwrap().dequantize(dtype).unwrap().save(&output).unwrap();
    output
}

#[test]
fn an_observer_keeps_its_range() {
    let (scratch, device) = (Scratch::new(), &device("flex"));
    let table = EmbeddingConfig::new(3, 2).init(device);
    let linear = |inputs| LinearConfig::new(inputs, 1).init(device);
    let model = (table.clone(), table, linear(4), linear(32), linear(2));
    let model =
        model.load_quantized(decoded(&scratch, released::FIXTURE, FloatDType::F32)).unwrap();
    assert!(model.packed_usage().is_empty());
    // The input's range is 0 to 255, so 0.6 rounds to 1 and 300 is clipped.
    assert_eq!(
        values(model.4.qforward(tensor(&[0.6, 300.], [1, 2], device))),
        [127. - 255. + 0.25]
    );
}

#[test]
fn an_adapter_is_added_to_its_weight_and_quantizers_keep_their_types() {
    let (scratch, device) = (Scratch::new(), &device("flex"));
    let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).with_bias(false).init(device);
    let conv = Conv1dConfig::new(2, 1, 2).with_bias(false).init(device);
    let model = (conv, linear(2, 2), linear(2, 1), linear(4, 1), linear(4, 1), linear(16, 1));
    let path = decoded(&scratch, released::EXTRAS, FloatDType::F16);
    // [[7, 1], [-2, 3]], and twice the outer product of [1, 2] and [3, 4].
    assert_eq!(values(model.load_quantized(&path).unwrap().1.weight.val()), [13., 9., 10., 19.]);
    let file = Checkpoint::open(path).unwrap();
    assert_eq!(file.info("2.weight.quantized.output.histogram").unwrap().encoding, "f32");
}

#[test]
fn integers_and_booleans_stay_what_they_are() {
    let (scratch, device) = (Scratch::new(), &device("flex"));
    let new = |id: i32, flag: bool| {
        let ids = Param::initialized(ParamId::new(), Tensor::<1, Int>::from_data([id], device));
        let mask = Param::initialized(ParamId::new(), Tensor::<1, Bool>::from_data([flag], device));
        (ids, mask)
    };
    let path = scratch.path("m.safetensors");
    new(8, true).save_quantized(&path).unwrap();
    let (ids, mask) =
        new(0, false).load_quantized(decoded(&scratch, path, FloatDType::F16)).unwrap();
    assert_eq!([values(ids.val().float()), values(mask.val().float())], [[8.], [1.]]);
}
