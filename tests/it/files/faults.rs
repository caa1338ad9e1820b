//! Faults that other libraries have had with packing, saving, ties and GGUF.

use burn::{
    module::Param,
    nn::{Embedding, EmbeddingConfig},
    prelude::*,
};
use burn_cubequant::{Checkpoint, cubequant::testing, prelude::*};
use rstest_reuse::apply;

use super::{
    Scratch, assert_says, checkpoint, floats,
    handmade::{F32, Gguf, bytes},
    packed,
};
use crate::common::{backends, decoded, device, recipe, scheme, tensor, values};

#[apply(backends)]
fn a_zero_point_of_zero_survives_a_file(backend: &str) {
    let device = &device(backend);
    let source = checkpoint(&[("w", &[1, 4], &[0., 1., 2., 7.5])]);
    let source = source.quantize(&recipe("uint4"), device).unwrap();
    let packed = packed(&Scratch::new().reopened(&source, "w.safetensors"), "w");
    assert_eq!((packed.params().scales, packed.params().zero_points), (vec![0.5], vec![0]));
    assert_eq!(packed.codes(), [0, 2, 4, 15]);
    assert_eq!(decoded(&PackedTensor::<2>::from_host(packed, device).unwrap()), [0., 1., 2., 7.5]);
}

#[test]
fn zeros_come_back_from_each_gguf_type() {
    let scratch = Scratch::new();
    let is_ggml = |scheme: &Scheme| {
        burn_cubequant::Layout::new(scheme, &[1, 256]).unwrap().ggml_bytes().is_ok()
    };
    let types: Vec<_> = testing::schemes().into_iter().filter(is_ggml).collect();
    assert!(types.len() >= 16);
    for scheme in types {
        let zeros = checkpoint(&[("w", &[1, 256], &[0.0; 256])]);
        let zeros = zeros.quantize(&Recipe::uniform(scheme.literally()), &device("flex")).unwrap();
        let file = scratch.reopened(&zeros, "w.gguf");
        assert_eq!(floats(&file, "w"), [0.0; 256], "{scheme}");
        assert!(packed(&file, "w").params().scales.iter().all(|scale| scale.is_finite()));
    }
}

#[apply(backends)]
fn a_file_has_the_padded_rows_and_no_more(backend: &str) {
    let (scratch, device) = (Scratch::new(), &device(backend));
    for (name, shape, sizes) in [("int4", [3, 5], [12, 4]), ("int8", [4, 8], [32, 4])] {
        let input = testing::random(0, shape[0] * shape[1]);
        let source = checkpoint(&[("w", &shape, &input)]).quantize(&recipe(name), device).unwrap();
        let file = scratch.reopened(&source, "w.safetensors");
        let expected = tensor(&input, shape, device).quantize_to(&scheme(name)).unwrap();
        assert_eq!(packed(&file, "w"), expected.to_host().unwrap());

        let stored = std::fs::read(scratch.path("w.safetensors")).unwrap();
        let stored = safetensors::SafeTensors::deserialize(&stored).unwrap();
        assert_eq!(stored.len(), 2);
        assert_eq!(
            ["w:codes", "w:scales"].map(|part| stored.tensor(part).unwrap().data().len()),
            sizes
        );
    }
}

#[derive(Module, Debug)]
struct Tied {
    embedding: Embedding,
    head: Embedding,
}

#[apply(backends)]
fn a_tied_weight_is_stored_and_loaded_once(backend: &str) {
    let (scratch, device) = (Scratch::new(), &device(backend));
    let weight = Param::from_tensor(tensor(&[7., 1., -2., 14., 3.5, 0.5], [3, 2], device));
    let tied = Tied { embedding: Embedding { weight: weight.clone() }, head: Embedding { weight } };
    let path = scratch.path("tied.safetensors");
    tied.quantize(&recipe("int4-channel")).unwrap().0.save_quantized(&path).unwrap();

    let file = Checkpoint::open(&path).unwrap();
    assert_eq!(file.tensors().map(|tensor| tensor.bytes).collect::<Vec<_>>(), [12 + 12, 0]);
    assert_eq!(packed(&file, "head.weight").params().scales, [1., 2., 0.5]);
    let conflicting = recipe("int8").with("head", scheme("int4"));
    let decoded = file.dequantize(burn::tensor::FloatDType::F32).unwrap();
    assert_says(
        decoded.quantize(&conflicting, device).unwrap_err(),
        &["`head.weight`", "is tied to"],
    );

    let [embedding, head] = [(); 2].map(|()| EmbeddingConfig::new(3, 2).init(device));
    let loaded = Tied { embedding, head }.load_quantized(&path).unwrap();
    assert_eq!(values(loaded.embedding.qforward(Tensor::from_data([[1]], device))), [-2., 14.]);
    assert_eq!(values(loaded.head.qlogits(tensor(&[1., 1.], [1, 2], device))), [8., 12., 4.]);
    let again = Checkpoint::from_model(&loaded, &Default::default()).unwrap();
    assert_eq!(again.info("head.weight").unwrap().tied_to.as_deref(), Some("embedding.weight"));
}

#[test]
fn an_unknown_gguf_type_spoils_only_its_tensor() {
    let scratch = Scratch::new();
    for (id, name) in [(9, "q8_1"), (999, "unknown_999")] {
        let file = Gguf::new().tensor("b", &[256], id, &[7; 66]);
        let path = scratch.write("m.gguf", file.tensor("a", &[2], F32, &bytes(&[1., 2.])).build());
        let file = Checkpoint::open(&path).unwrap();
        for file in [&file, &scratch.reopened(&file, "copy.gguf")] {
            assert_eq!(
                file.tensors().map(|tensor| tensor.encoding).collect::<Vec<_>>(),
                [name, "f32"]
            );
            assert_eq!(floats(file, "a"), [1., 2.]);
            assert_says(file.read("b").unwrap_err(), &["tensor `b`", &format!("type {id}")]);
        }
    }
}
