//! Damaged files, and writes that fail.

use std::fs;

use burn::tensor::FloatDType;
use burn_cubequant::{Checkpoint, Error};
use serde_json::{Value, json};

use super::{
    Scratch, assert_says, checkpoint,
    handmade::{F32, Gguf, Q8_0, bytes, safetensors, string, with_header},
    quantized,
};

fn error(file: impl AsRef<[u8]>) -> Error {
    let error = Checkpoint::open(Scratch::new().write("model.safetensors", file)).unwrap_err();
    assert_says(&error, &["model.safetensors: "]);
    error
}

fn saved(scheme: &str, name: &str) -> Vec<u8> {
    let scratch = Scratch::new();
    quantized(checkpoint(&[("w", &[16, 32], &[1.; 512])]), scheme)
        .save(scratch.path(name))
        .unwrap();
    fs::read(scratch.path(name)).unwrap()
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    for file in [saved("uint4-g16", "w.safetensors"), saved("q8_0", "w.gguf")] {
        (1..file.len()).for_each(|length| assert_says(error(&file[..length]), &["cut short"]));
    }
}

#[test]
fn a_file_of_another_kind_is_named() {
    for (file, expected) in [
        (&b""[..], "an empty file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"PK\x03\x04\0\0\x08\x08\0\0\0\0", "PyTorch"),
        (b"<!DOCTYPE html><html>", "a web page"),
        (b"GGUF\0\0\0\x03", "big-endian"),
        (b"GGUF\x01\0\0\0", "version 1"),
    ] {
        assert_says(error(file), &[expected]);
    }
    let scratch = Scratch::new();
    scratch.write("pytorch_model.bin", "");
    assert_says(Checkpoint::open(scratch.path("")).unwrap_err(), &["PyTorch"]);
}

#[test]
fn a_safetensors_header_is_checked_against_the_file() {
    let tensor = |shape: &[u64], offsets: [u64; 2]| json!({ "dtype": "F32", "shape": shape, "data_offsets": offsets });
    for (second, expected) in [
        (tensor(&[2], [4, 12]), "overlap those of `a`"),
        (tensor(&[2], [16, 24]), "cut short"),
        (tensor(&[2], [u64::MAX - 8, u64::MAX]), "cut short"),
        (tensor(&[2], [16, 8]), "8 bytes for f32 of shape [2]"),
        (tensor(&[3], [8, 16]), "12 bytes for f32 of shape [3]"),
        (tensor(&[1 << 32, 1 << 32], [8, 8]), "do not overflow"),
        (tensor(&[1; 9], [8, 12]), "8 axes"),
        (json!({ "dtype": "F33", "shape": [], "data_offsets": [8, 12] }), "`F33`"),
    ] {
        let file = safetensors(json!({ "a": tensor(&[2], [0, 8]), "b": second }), &[0; 16]);
        assert_says(error(file), &["tensor `b`", expected]);
    }
    let twice = format!(r#"{{"a": {}, "a": {}}}"#, tensor(&[], [0, 4]), tensor(&[], [4, 8]));
    assert_says(error(safetensors(twice, &[0; 8])), &["tensor `a`", "its name"]);
    assert_says(error([&(1u64 << 31).to_le_bytes()[..], b"{}"].concat()), &["100000000"]);
}

#[test]
fn a_gguf_header_is_checked_against_the_file() {
    let first = || Gguf::new().tensor("a", &[16], F32, &bytes(&[1.; 16]));
    let array = |kind: u32, count: u64| [&kind.to_le_bytes()[..], &count.to_le_bytes()].concat();
    for (file, expected) in [
        (first().declare("b", &[8], F32, 32), ["tensor `b`", "overlap those of `a`"]),
        (first().declare("b", &[8], F32, u64::MAX), ["tensor `b`", "cut short"]),
        (first().declare("b", &[1 << 40, 1 << 40], F32, 64), ["tensor `b`", "do not overflow"]),
        (first().declare("b", &[1 << 40], Q8_0, 64), ["tensor `b`", "expected"]),
        (first().tensor("a", &[1], F32, &[0; 4]), ["tensor `a`", "its name"]),
        (first().key("k", 9, &array(4, 1 << 60)), ["the header", "cut short"]),
        (first().key("k", 8, &u64::MAX.to_le_bytes()), ["the header", "cut short"]),
        (first().key("k", 9, &array(9, 1).repeat(1000)), ["an array", "8 levels"]),
        (first().key("k", 13, &[]), ["type", "13"]),
        (first().key("general.alignment", 4, &[0; 4]), ["general.alignment", "got 0"]),
        (first().key("general.alignment", 8, &string("32")), ["general.alignment", "got string"]),
    ] {
        assert_says(error(file.build()), &expected);
    }
    let mut counted = first().build();
    counted[8..16].fill(0xff);
    assert_says(error(counted), &["1048576 tensors"]);
}

#[test]
fn a_manifest_is_checked_against_the_tensors() {
    let file = saved("uint4-g16", "w.safetensors");
    let edited = |edit: fn(&mut Value)| {
        error(with_header(&file, |header| {
            let text = &mut header["__metadata__"]["cubequant"];
            let mut manifest = serde_json::from_str(text.as_str().unwrap()).unwrap();
            edit(&mut manifest);
            *text = manifest.to_string().into();
        }))
    };
    let newer = edited(|manifest| *manifest = json!({ "version": 3, "tensors": "anything" }));
    assert!(
        matches!(newer, Error::File { cause, .. } if matches!(*cause, Error::NewerVersion { found: 3, .. }))
    );
    let misshapen = edited(|manifest| manifest["tensors"]["w"]["shape"] = json!([16, 64]));
    assert_says(misshapen, &["`w:codes`", "expected [16, 8], got [16, 4]"]);
    assert_says(edited(|manifest| manifest["tensors"]["w"]["scheme"] = json!("int99")), &["int99"]);
    assert_says(edited(|manifest| manifest["ties"] = json!({ "v": "u" })), &["a tensor `u`"]);
    let missing =
        with_header(&file, |header| _ = header.as_object_mut().unwrap().remove("w:scales"));
    assert_says(error(missing), &["a tensor `w:scales`"]);
}

#[test]
fn a_scale_that_is_not_finite_is_refused_when_its_tensor_is_read() {
    let block = [&[0x00, 0x7c][..], &[1; 32]].concat();
    let (scratch, file) = (Scratch::new(), Gguf::new().tensor("w", &[32], Q8_0, &block).build());
    let file = Checkpoint::open(scratch.write("w.gguf", file)).unwrap();
    assert_says(file.read("w").unwrap_err(), &["tensor `w`", "scales", "inf"]);
}

#[test]
fn a_failed_save_leaves_the_old_file_and_nothing_else() {
    let scratch = Scratch::new();
    let source = |last: f32| {
        checkpoint(&[("a.weight", &[1, 32], &[1.; 32]), ("b.weight", &[1, 32], &[last; 32])])
    };
    for (source, name, expected) in [
        (quantized(source(f32::NAN), "q8_0"), "old.gguf", "finite"),
        (quantized(source(f32::INFINITY), "int4"), "old.safetensors", "finite"),
        (quantized(source(f32::NAN), "int4"), "folder", "finite"),
        (source(1e5).dequantize(FloatDType::F16).unwrap(), "old.safetensors", "range of f16"),
    ] {
        let old = ["old.gguf", "old.safetensors"].map(|name| scratch.write(name, "old"));
        assert_says(source.save(scratch.path(name)).unwrap_err(), &["tensor `b.weight`", expected]);
        assert!(old.iter().all(|path| fs::read(path).unwrap() == b"old"));
        assert_eq!(scratch.names(), ["old.gguf", "old.safetensors"]);
    }
    assert_says(source(1.).save(scratch.path("w.onnx")).unwrap_err(), &["`.gguf`", "`.onnx`"]);
    assert_says(source(1.).save(scratch.path("no/w.gguf")).unwrap_err(), &["no/w.gguf"]);
}

#[test]
fn an_index_reaches_no_file_outside_its_folder() {
    let scratch = Scratch::new();
    let index = json!({ "weight_map": { "w": "../other.safetensors" } });
    scratch.write("model.safetensors.index.json", index.to_string());
    assert_says(Checkpoint::open(scratch.path("")).unwrap_err(), &["files in its folder"]);
}
