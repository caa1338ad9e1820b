//! GGUF as other programs write it, and as we do.

use std::fs;

use burn::nn::LinearConfig;
use burn_cubequant::{Checkpoint, NameMap, cubequant::testing, prelude::*};
use rstest_reuse::apply;

use super::{
    Scratch, assert_says, checkpoint, floats,
    handmade::{F32, Gguf, Q8_0, bytes, string},
    owners, quantized,
};
use crate::common::{assert_close, backends, device, random, tensor, values};

/// One block of Q8_0 with a scale of 0.5.
fn block(code: i8) -> Vec<u8> {
    [&[0x00, 0x38][..], &[code as u8; 32]].concat()
}

#[test]
fn what_other_writers_produce_opens() {
    let scratch = Scratch::new();
    let array = |kind: u32, count: u64| [&kind.to_le_bytes()[..], &count.to_le_bytes()].concat();
    let nested = [array(9, 2), array(0, 1), vec![5], array(8, 0)].concat();
    for start in [
        Gguf::new().version(2),
        Gguf::aligned(8),
        Gguf::aligned(24),
        Gguf::aligned(4096),
        Gguf::new().key("twice", 0, &[1]).key("twice", 0, &[2]),
        Gguf::new().key("token", 8, &string([0xe2, 0x96])),
        Gguf::new().key("nested", 9, &nested),
        Gguf::new().declare("empty", &[0, 3], F32, 0),
        Gguf::new().tensor(&"long".repeat(40), &[], F32, &bytes(&[3.])),
    ] {
        let file = start.tensor("a", &[2, 1], F32, &bytes(&[1., 2.]));
        let path = scratch.write("model.bin", file.tensor("b", &[32], Q8_0, &block(-6)).build());
        let file = Checkpoint::open(path).unwrap();
        assert_eq!(file.info("a").unwrap().shape, [1, 2]);
        assert_eq!((floats(&file, "a"), floats(&file, "b")), (vec![1., 2.], vec![-3.; 32]));
    }
}

#[test]
fn the_parts_of_a_split_file_are_one_checkpoint() {
    let scratch = Scratch::new();
    let part = || Gguf::new().key("split.count", 2, &2u16.to_le_bytes());
    let first = part().key("name", 8, &string("m")).tensor("a", &[1], F32, &bytes(&[1.]));
    let first = scratch.write("m-00001-of-00002.gguf", first.build());
    assert_says(Checkpoint::open(&first).unwrap_err(), &["m-00002-of-00002.gguf"]);
    let second = part().tensor("b", &[1], F32, &bytes(&[2.]));
    let second = scratch.write("m-00002-of-00002.gguf", second.build());
    for path in [first, second, scratch.path("")] {
        let file = Checkpoint::open(path).unwrap();
        assert_eq!([floats(&file, "a"), floats(&file, "b")], [[1.], [2.]]);
        assert_eq!(file.all_metadata().map(|pair| pair.0).collect::<Vec<_>>(), ["name"]);
    }
}

/// The sample was written by llama.cpp's Python package, and has every type of metadata.
#[test]
fn a_file_is_written_back_byte_for_byte_and_keeps_all_through_our_own() {
    let (scratch, path) = (Scratch::new(), "tests/conformance/sample.gguf");
    let sample = Checkpoint::open(path).unwrap();
    sample.save(scratch.path("copy.gguf")).unwrap();
    assert!(fs::read(scratch.path("copy.gguf")).unwrap() == fs::read(path).unwrap());

    let back = scratch.reopened(&scratch.reopened(&sample, "own.safetensors"), "back.gguf");
    assert_eq!(back.all_metadata().len(), sample.all_metadata().len());
    assert!(sample.all_metadata().all(|(key, value)| back.metadata(key) == Some(value)));
    assert!(sample.tensors().all(|tensor| back.info(&tensor.name) == Ok(tensor.clone())
        && floats(&back, &tensor.name) == floats(&sample, &tensor.name)));
}

#[test]
fn rows_that_blocks_do_not_divide_get_another_type_and_a_note() {
    let (scratch, input) = (Scratch::new(), testing::random(0, 576));
    let source = checkpoint(&[
        ("whole", &[2, 256], &input[..512]),
        ("narrow", &[1, 576], &input),
        ("odd", &[2, 9], &input[..18]),
    ]);
    let notes = quantized(source, "q4_k").save(scratch.path("w.gguf")).unwrap().notes;
    assert_eq!(notes.len(), 2);
    assert_says(&notes[0], &["`narrow`", "blocks of 256", "576 values of axis 1", "q5_0"]);
    let file = Checkpoint::open(scratch.path("w.gguf")).unwrap();
    assert_eq!(
        file.tensors().map(|tensor| tensor.encoding).collect::<Vec<_>>(),
        ["q4_k", "q5_0", "f32"]
    );
    assert_eq!(file.metadata("general.file_type"), Some(&14u32.into()));
}

#[test]
fn sixteen_bit_schemes_are_its_plain_types_and_other_grids_are_refused() {
    let (scratch, source) = (Scratch::new(), checkpoint(&[("w", &[1, 2], &[257., 0.5])]));
    for (name, first) in [("f16", 257.), ("bf16", 256.)] {
        let file = scratch.reopened(&quantized(source.clone(), name), "w.gguf");
        assert_eq!((file.info("w").unwrap().scheme, floats(&file, "w")), (None, vec![first, 0.5]));
    }
    let error = quantized(source, "int4-g32").save(scratch.path("w.gguf")).unwrap_err();
    assert_says(error, &["tensor `w`", "q4_0", "`int4-g32`", ".safetensors"]);
}

#[apply(backends)]
fn blocks_go_packed_into_a_model_through_a_name_map(backend: &str) {
    let (scratch, device) = (Scratch::new(), &device(backend));
    let file = Gguf::new()
        .tensor("blk.0.ffn_up.weight", &[32, 2], Q8_0, &[block(2), block(-4)].concat())
        .tensor("blk.0.ffn_up.bias", &[2], F32, &bytes(&[1., 2.]))
        .tensor("rope_freqs.weight", &[1], F32, &bytes(&[1.]));
    let file = Checkpoint::open(scratch.write("m.gguf", file.build())).unwrap();
    let names = NameMap::new().rename("*", "blk.*.ffn_up");
    let rejected = file.load(vec![LinearConfig::new(32, 2).init(device)], &names).unwrap_err();
    assert_says(&rejected, &["m.gguf", "`rope_freqs.weight`", "allow_unused"]);

    let model = file.load(*rejected.model, &names.allow_unused()).unwrap();
    assert_eq!(values(model[0].qforward(tensor(&[1.; 32], [1, 32], device))), [33., -62.]);
    assert_eq!(model.packed_usage()["0.weight"].packed, 1);
}

#[apply(backends)]
fn ggmls_other_types_run_packed(backend: &str) {
    let device = &device(backend);
    let file = owners::open("gguf-repacked");
    let expected = owners::open("gguf-repacked/expected.safetensors");
    // Each scheme compiles a kernel, so the software devices take one.
    let layers = if backend == "flex" {
        &["iq2_xs", "iq1_s", "iq3_s", "q1_0", "scaled"][..]
    } else {
        &["iq2_xs"]
    };
    for layer in layers {
        let name = format!("{layer}.weight");
        let [outputs, inputs] = file.info(&name).unwrap().shape[..] else { panic!("{name}") };
        let model = LinearConfig::new(inputs, outputs).with_bias(false).init(device);
        let model = file.load(model, &NameMap::new().rename("", layer).allow_unused()).unwrap();
        let weight = tensor(&floats(&expected, &name), [outputs, inputs], device);
        let input = random(0, [3, inputs], device);
        assert_close(model.qforward(input.clone()), input.matmul(weight.transpose()));
        assert_eq!(model.packed_usage()["weight"].decoded, 0);
    }
}

#[test]
fn ggmls_other_types_and_their_scales_are_copied_as_they_are() {
    let (scratch, file) = (Scratch::new(), owners::open("gguf-repacked"));
    let info = file.info("iq2_xxs.weight").unwrap();
    assert_eq!((&info.encoding[..], info.bytes), ("iq2_xxs", 2 * 66));
    assert!(file.info("scaled.scale").is_err());

    let copy = scratch.reopened(&file, "copy.gguf");
    assert!(copy.tensors().eq(file.tensors()));
    assert!(
        file.tensors().all(|tensor| floats(&copy, &tensor.name) == floats(&file, &tensor.name))
    );
}

#[test]
fn what_ggmls_other_types_cannot_mean_is_refused() {
    let open = |file: Gguf| Checkpoint::open(Scratch::new().write("m.gguf", file.build()));
    let ragged = Gguf::new().tensor("w", &[128, 2], 16, &[0; 66]);
    assert_says(open(ragged).unwrap_err(), &["tensor `w`", "iq2_xxs blocks of 256", "[2, 128]"]);
    let infinite = open(Gguf::new().tensor("w", &[256, 1], 16, &[0, 0x7c].repeat(33))).unwrap();
    assert_says(infinite.read("w").unwrap_err(), &["tensor `w`", "inf"]);

    let nvfp4 = || Gguf::new().tensor("up.weight", &[64, 1], 40, &[0; 36]);
    let two_scales = nvfp4().tensor("up.scale", &[2], F32, &bytes(&[1., 2.]));
    assert_says(open(two_scales).unwrap_err(), &["tensor `up.scale`", "[2]"]);
    let rotated = nvfp4().key("prism.hadamard.version", 4, &1u32.to_le_bytes());
    assert_says(open(rotated).unwrap_err(), &["`prism.hadamard.version`"]);
}
