//! Trading files with Burn's own store.

use std::path::PathBuf;

use burn::{
    module::Param,
    nn::{
        Embedding, EmbeddingConfig, LayerNormConfig, Linear, LinearConfig, LinearLayout,
        attention::{MhaInput, MultiHeadAttention, MultiHeadAttentionConfig},
        conv::ConvTranspose1dConfig,
    },
    prelude::*,
    store::{BurnToPyTorchAdapter, ModuleSnapshot, SafetensorsStore},
    tensor::FloatDType,
};
use burn_cubequant::{Checkpoint, NameMap, prelude::*};

use super::decoded::decoded;
use crate::{
    common::{assert_close, device, random, recipe, tensor, values},
    files::{Scratch, assert_says, floats, quantized},
};

fn stored(scratch: &Scratch, model: &impl Module, is_adapted: bool) -> PathBuf {
    let path = scratch.path("burn.safetensors");
    let store = SafetensorsStore::from_file(&path).overwrite(true);
    let mut store = if is_adapted { store.with_to_adapter(BurnToPyTorchAdapter) } else { store };
    model.save_into(&mut store).unwrap();
    path
}

fn linear(inputs: usize, outputs: usize) -> Linear {
    LinearConfig::new(inputs, outputs).init(&device("flex"))
}

fn attention() -> MultiHeadAttention {
    MultiHeadAttentionConfig::new(16, 2).init(&device("flex"))
}

fn attend(layer: &MultiHeadAttention) -> Tensor<3> {
    layer.forward(MhaInput::self_attn(random(0, [1, 3, 16], &device("flex")))).context
}

#[derive(Module, Debug)]
struct Net {
    embedding: Embedding,
    square: Linear,
    wide: Linear,
    col: Linear,
    head: Linear,
}

impl Net {
    fn new() -> Self {
        let device = &device("flex");
        Self {
            embedding: EmbeddingConfig::new(40, 32).init(device),
            square: linear(32, 32),
            wide: linear(32, 72),
            col: LinearConfig::new(72, 32).with_layout(LinearLayout::Col).init(device),
            head: LinearConfig::new(32, 40).with_bias(false).init(device),
        }
    }

    fn weights(&self) -> Vec<Vec<f32>> {
        let linears = [&self.square, &self.wide, &self.col, &self.head].map(|layer| &layer.weight);
        linears
            .into_iter()
            .chain([&self.embedding.weight])
            .map(|weight| values(weight.val()))
            .collect()
    }
}

#[test]
fn its_file_is_quantized_as_the_model_would_be() {
    let (scratch, model) =
        (Scratch::new(), (Net::new(), LayerNormConfig::new(4).init(&device("flex"))));
    let fresh = || (Net::new(), model.1.clone());
    for is_adapted in [false, true] {
        let file = Checkpoint::open(stored(&scratch, &model, is_adapted)).unwrap();
        let (expected, _) = model.clone().quantize(&recipe("uint4-g8")).unwrap();
        let file = scratch.reopened(&quantized(file, "uint4-g8"), "q.safetensors");
        let loaded = file.load(fresh(), &NameMap::new()).unwrap().0;
        _ = loaded.wide.qforward(loaded.square.qforward(random(0, [1, 32], &device("flex"))));
        assert!(loaded.packed_usage().values().all(|usage| usage.decoded == 0));
        assert!(loaded.weights() == expected.0.weights(), "{is_adapted}");
    }
}

#[test]
fn a_matrix_that_only_the_model_can_place_keeps_its_values() {
    let (scratch, device) = (Scratch::new(), &device("flex"));
    // Every row and column has a 7, so either way round the scales are 1.
    let weight = || Param::from_tensor(tensor(&[7., 1., -2., 7.], [2, 2], device));
    let model =
        (Embedding { weight: weight() }, Linear { weight: weight(), bias: None }, linear(2, 3));
    for is_adapted in [false, true] {
        let file = Checkpoint::open(stored(&scratch, &model, is_adapted)).unwrap();
        let flipped = file.clone().transposed("*").unwrap();
        for file in [quantized(file.clone(), "int4-channel"), flipped, file] {
            let square = LinearConfig::new(2, 2).with_bias(false).init(device);
            let fresh = (EmbeddingConfig::new(2, 2).init(device), square, linear(2, 3));
            let loaded =
                scratch.reopened(&file, "q.safetensors").load(fresh, &NameMap::new()).unwrap();
            assert_eq!(values(loaded.0.qforward(Tensor::from_data([[1]], device))), [-2., 7.]);
            assert_eq!(values(loaded.1.qforward(tensor(&[0., 1.], [1, 2], device))), [-2., 7.]);
        }
    }
}

#[test]
fn square_weights_follow_a_norm_or_another_layer() {
    let (scratch, model) = (Scratch::new(), attention());
    let norm = || LayerNormConfig::new(4).init(&device("flex"));
    let oblong = || LinearConfig::new(2, 3).with_bias(false).init(&device("flex"));
    for is_adapted in [false, true] {
        let path = stored(&scratch, &(model.clone(), norm()), is_adapted);
        assert_close(
            attend(&(attention(), norm()).load_quantized(path).unwrap().0),
            attend(&model),
        );
        let path = stored(&scratch, &(model.clone(), oblong()), is_adapted);
        assert_close(
            attend(&(attention(), oblong()).load_quantized(path).unwrap().0),
            attend(&model),
        );
    }
}

#[test]
fn square_weights_alone_are_refused_until_the_metadata_says_which_way_they_are() {
    let (scratch, model) = (Scratch::new(), attention());
    for (is_adapted, format) in [(false, "burn"), (true, "pt")] {
        let path = stored(&scratch, &model, is_adapted);
        let error = attention().load_quantized(&path).unwrap_err();
        assert_says(error, &["tensor `query.weight`", "`format`", "`pt`", "`burn`"]);
        let mut file = Checkpoint::open(path).unwrap();
        file.set_metadata("format", format);
        assert_close(attend(&file.load(attention(), &NameMap::new()).unwrap()), attend(&model));
    }
}

#[test]
fn its_linears_are_listed_and_exported_with_their_outputs_first() {
    let (scratch, device) = (Scratch::new(), &device("flex"));
    let weight = Param::from_tensor(tensor(&[7., 1., -2., 3.], [2, 2], device));
    let file = Checkpoint::open(stored(&scratch, &Linear { weight, bias: None }, false)).unwrap();
    assert_eq!(floats(&file, "weight"), [7., -2., 1., 3.]);
    let fresh = LinearConfig::new(2, 2).with_bias(false).init(device);
    let loaded = scratch.reopened(&file, "folder").load(fresh, &NameMap::new()).unwrap();
    assert_eq!(values(loaded.weight.val()), [7., 1., -2., 3.]);
}

#[test]
fn it_loads_what_was_decoded_from_a_model_or_from_its_own_file() {
    let (scratch, device) = (Scratch::new(), &device("flex"));
    let fresh = || (Net::new(), attention(), ConvTranspose1dConfig::new([8, 8], 2).init(device));
    let (floats, [ours, theirs]) =
        (fresh(), ["a", "b"].map(|name| scratch.path(&format!("{name}.safetensors"))));
    let file = Checkpoint::open(stored(&scratch, &floats, false)).unwrap();
    quantized(file, "uint4-g8").save(&theirs).unwrap();
    let (model, _) = floats.quantize(&recipe("uint4-g8")).unwrap();
    model.save_quantized(&ours).unwrap();
    for (path, is_from_model) in [(ours, true), (theirs, false)] {
        let (path, mut by_burn) = (decoded(&scratch, path, FloatDType::F32), fresh());
        by_burn.load_from(&mut SafetensorsStore::from_file(&path)).unwrap();
        for loaded in [by_burn, fresh().load_quantized(&path).unwrap()] {
            assert!(loaded.0.weights() == model.0.weights());
            assert_close(attend(&loaded.1), attend(&model.1));
            // A file does not show that a convolution is transposed, so there its groups differ.
            assert!(
                !is_from_model || values(loaded.2.weight.val()) == values(model.2.weight.val())
            );
        }
    }
}
