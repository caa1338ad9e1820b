//! Checkpoints that the owners of the formats wrote, and the values that they decode them to.

use std::fs;

use burn::{nn::LinearConfig, tensor::FloatDType};
use burn_cubequant::{Checkpoint, NameMap, Stored, cubequant::testing, prelude::*};
use rstest_reuse::apply;
use serde_json::{Value, json};

use super::{Scratch, assert_says, checkpoint, floats, packed, quantized};
use crate::common::{assert_close, device, random, tensor, tuning_backends, values};

pub const FOLDER: &str = "tests/owners/checkpoints/";

pub fn names() -> Vec<String> {
    let names = fs::read_dir(FOLDER).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    assert!(names.len() > 30);
    names
}

/// A folder with a GGUF file would open as its `expected.safetensors`.
pub fn open(name: &str) -> Checkpoint {
    let file = if name == "gguf-repacked" { "/model.gguf" } else { "" };
    Checkpoint::open(format!("{FOLDER}{name}{file}")).unwrap()
}

#[test]
fn each_decodes_to_its_owners_values_and_keeps_them_in_our_file() {
    let scratch = Scratch::new();
    for name in names() {
        let (theirs, expected) = (open(&name), open(&format!("{name}/expected.safetensors")));
        for file in [&theirs, &scratch.reopened(&theirs, "own.safetensors")] {
            let is_packed = file.tensors().filter(|tensor| tensor.scheme.is_some());
            assert_eq!(is_packed.count(), expected.tensors().len(), "{name}");
            for tensor in expected.tensors() {
                let dtype = match &tensor.encoding[..] {
                    "f16" => FloatDType::F16,
                    "bf16" => FloatDType::BF16,
                    _ => FloatDType::F32,
                };
                let actual = file.clone().dequantize(dtype).unwrap();
                assert_eq!(actual.info(&tensor.name).unwrap().shape, tensor.shape, "{name}");
                assert!(
                    floats(&actual, &tensor.name) == floats(&expected, &tensor.name),
                    "{name} {tensor:?}"
                );
            }
        }
    }
}

#[apply(tuning_backends)]
fn a_layer_in_activation_order_runs_packed_and_is_saved_so(backend: &str) {
    let (scratch, device) = (Scratch::new(), &device(backend));
    let file = open("gptq-v1-desc-act");
    let weight = file.tensors().find(|tensor| tensor.scheme.is_some()).unwrap();
    assert!(matches!(file.read(&weight.name), Ok(Stored::Reordered { .. })));
    let [outputs, inputs] = weight.shape[..] else { panic!("{weight:?}") };
    let fresh = || LinearConfig::new(inputs, outputs).with_bias(false).init(device);
    let names = NameMap::new().rename("weight", &weight.name).allow_unused();
    let layer = file.load(fresh(), &names).unwrap();
    layer.save_quantized(scratch.path("m.safetensors")).unwrap();

    let expected = tensor(&floats(&file, &weight.name), [outputs, inputs], device).transpose();
    let input = random(0, [3, inputs], device);
    for layer in [layer, fresh().load_quantized(scratch.path("m.safetensors")).unwrap()] {
        assert_close(layer.qforward(input.clone()), input.clone().matmul(expected.clone()));
        assert_eq!(layer.packed_usage()["weight"].decoded, 0);
        assert_close(layer.forward(input.clone()), input.clone().matmul(expected.clone()));
        assert_eq!(values(layer.weight.val()), values(expected.clone()));
    }
}

/// The owner's tensors are the oracle for the writer.
#[test]
fn compressed_tensors_are_written_as_their_owner_wrote_them() {
    for name in
        ["ct-int3", "ct-int4", "ct-uint4", "ct-int8-channel", "ct-fp8-block", "ct-fp8-channel"]
    {
        let scratch = Scratch::new();
        assert!(open(name).save(scratch.path("out")).unwrap().notes.is_empty());
        let theirs = fs::read(format!("{FOLDER}{name}/model.safetensors")).unwrap();
        let ours = fs::read(scratch.path("out/model.safetensors")).unwrap();
        let [ours, theirs] =
            [&ours, &theirs].map(|file| safetensors::SafeTensors::deserialize(file).unwrap());
        assert_eq!(ours.len(), theirs.len(), "{name}");
        for (key, tensor) in theirs.iter() {
            assert!(ours.tensor(key).unwrap() == tensor, "{name} {key}");
        }
    }
}

#[test]
fn an_export_of_several_strips_reads_back_and_leaves_the_embedding_in_floats() {
    let (scratch, input) = (Scratch::new(), testing::random(0, 300 * 1024));
    let source = checkpoint(&[
        ("embed_tokens.weight", &[2, 32], &input[..64]),
        ("up.weight", &[300, 1024], &input),
    ]);
    for name in ["uint3-g32", "uint4", "uint8-channel", "int4-g128", "e4m3-128x128"] {
        let source = quantized(source.clone(), name);
        assert_says(
            source.save_over(scratch.path("out"), |_| {}).unwrap().notes.concat(),
            &["`embed_tokens.weight`"],
        );
        let file = Checkpoint::open(scratch.path("out")).unwrap();
        assert_eq!(floats(&file, "embed_tokens.weight"), input[..64]);
        assert!(
            packed(&file, "up.weight").words() == packed(&source, "up.weight").words(),
            "{name}"
        );
    }
    let error = quantized(source, "nf4-g64").save(scratch.path("new")).unwrap_err();
    assert_says(error, &["tensor `up.weight`", "`nf4-g64`"]);
    assert_eq!(scratch.names(), ["out"]);
}

#[test]
fn settings_that_are_not_read_or_do_not_suit_the_tensors_are_named() {
    for (name, key, value, expected) in [
        ("gptq-v1-int4", "checkpoint_format", json!("marlin"), "`marlin`"),
        ("gptq-v1-int4", "quant_method", json!("exl2"), "`exl2`"),
        ("awq-gemm", "quant_method", json!("mlx"), "`version`"),
        ("awq-gemm", "version", json!("gemv"), "`gemv`"),
        ("awq-gemm", "group_size", json!(7), "scales`: its shape"),
        ("ct-int4", "format", json!("marlin-24"), "`marlin-24`"),
    ] {
        let scratch = Scratch::of_owner(name);
        let config = fs::read(scratch.path("config.json")).unwrap();
        let mut config: Value = serde_json::from_slice(&config).unwrap();
        config["quantization_config"][key] = value;
        scratch.write("config.json", config.to_string());
        assert_says(Checkpoint::open(scratch.path("")).unwrap_err(), &[expected]);
    }
    let scratch = Scratch::of_owner("ct-sharded");
    fs::remove_file(scratch.path("config.json")).unwrap();
    assert_says(Checkpoint::open(scratch.path("")).unwrap_err(), &["config.json"]);
    fs::remove_file(scratch.path("model-00002-of-00003.safetensors")).unwrap();
    assert_says(Checkpoint::open(scratch.path("")).unwrap_err(), &["model-00002-of-00003"]);
}
