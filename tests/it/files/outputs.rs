//! What saving replaces, takes along and refuses.

use std::{
    error::Error as _,
    fs,
    io::{self, ErrorKind},
};

use burn::{prelude::*, tensor::FloatDType};
use burn_cubequant::{
    Checkpoint, Error, Layout, Saved, Stored,
    cubequant::{Packed, Params},
};
use serde_json::json;

use super::{Scratch, assert_says, checkpoint, floats, handmade, quantized};
use crate::common::scheme;

pub const WEIGHT: &str = "model.layers.0.mlp.up_proj.weight";
pub const CONFIG: &str = r#"{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}"#;
pub const INDEX: &str = "model.safetensors.index.json";

/// A safetensors file with one matrix, all of this value.
pub fn weights(name: &str, value: f32) -> Vec<u8> {
    let header = json!({ name: { "dtype": "F32", "shape": [4, 32], "data_offsets": [0, 512] } });
    handmade::safetensors(header, &handmade::bytes(&[value; 128]))
}

/// The files of a model in two shards, whose `WEIGHT` is all of this value.
pub fn sharded(value: f32) -> Vec<(&'static str, Vec<u8>)> {
    let shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    let other = "model.layers.1.mlp.up_proj.weight";
    let index = json!({ "weight_map": { WEIGHT: shards[0], other: shards[1] } });
    vec![
        ("config.json", CONFIG.into()),
        (INDEX, index.to_string().into()),
        (shards[0], weights(WEIGHT, value)),
        (shards[1], weights(other, 0.)),
    ]
}

/// With a model of ones in the folder `m`.
pub fn with_model() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("m/model.safetensors", weights(WEIGHT, 1.));
    scratch.write("m/config.json", CONFIG);
    scratch.write("m/tokenizer.json", "ours");
    scratch
}

fn open(scratch: &Scratch, name: &str) -> Checkpoint {
    Checkpoint::open(scratch.path(name)).unwrap()
}

#[test]
fn nothing_in_a_folder_is_replaced_unasked() {
    let shard = "model-00001-of-00002.safetensors";
    for name in ["config.json", "tokenizer.json", "model.safetensors", shard, INDEX] {
        let scratch = with_model();
        scratch.write(&format!("project/{name}"), "theirs");
        let before = scratch.files(".");
        let error = open(&scratch, "m").save(scratch.path("project")).unwrap_err();
        assert_says(&error, &[name, "save_over"]);
        let Error::File { cause, .. } = error else { panic!("{error}") };
        assert!(matches!(*cause, Error::Io { kind: ErrorKind::AlreadyExists, .. }));
        assert_eq!(scratch.files("."), before);
    }
}

#[test]
fn a_folders_other_files_are_not_in_the_way() {
    let scratch = with_model();
    scratch.write("project/notes.txt", "theirs");
    open(&scratch, "m").save(scratch.path("project")).unwrap();
    assert_eq!(scratch.files("project")["notes.txt"], b"theirs");
}

#[test]
fn saving_over_a_folder_leaves_no_stale_shard_index_or_settings() {
    let scratch = with_model();
    sharded(2.).iter().for_each(|(name, bytes)| _ = scratch.write(&format!("old/{name}"), bytes));
    scratch.write(&format!("old/{INDEX}"), r#"{"weight_map": {"w": "part.safetensors"}}"#);
    for name in ["part.safetensors", "quantize_config.json", "notes.txt", "mine.safetensors"] {
        scratch.write(&format!("old/{name}"), "{}");
    }
    open(&scratch, "m").save_over(scratch.path("old"), |_| {}).unwrap();
    assert_eq!(
        Vec::from_iter(scratch.files("old").into_keys()),
        ["config.json", "mine.safetensors", "model.safetensors", "notes.txt", "tokenizer.json"]
    );
    assert_eq!(floats(&open(&scratch, "old"), WEIGHT), [1.; 128]);
}

#[test]
fn a_folder_is_not_saved_over_itself() {
    let scratch = with_model();
    let before = scratch.files(".");
    let error = open(&scratch, "m").save_over(scratch.path("m/../m"), |_| {}).unwrap_err();
    assert_says(error, &["a file of the input"]);
    assert_eq!(scratch.files("."), before);
}

#[track_caller]
fn assert_replaces_input(result: Result<Saved, Error>, hints_at_save_over: bool) {
    let error = result.unwrap_err();
    assert_eq!(error.to_string().contains("save_over"), hints_at_save_over, "{error}");
    let Error::File { cause, .. } = error else { panic!("{error}") };
    assert!(matches!(*cause, Error::ReplacesInput { .. }), "{cause}");
}

#[test]
fn the_file_that_was_opened_is_replaced_only_by_save_over() {
    for extension in ["safetensors", "gguf"] {
        let scratch = Scratch::new();
        let [file, hard, soft] = ["m", "hard", "soft"].map(|stem| format!("{stem}.{extension}"));
        checkpoint(&[("w", &[1, 32], &[1.; 32])]).save(scratch.path(&file)).unwrap();
        fs::hard_link(scratch.path(&file), scratch.path(&hard)).unwrap();
        let mut names = vec![format!("./{file}"), hard];
        #[cfg(unix)]
        {
            std::os::unix::fs::symlink(&file, scratch.path(&soft)).unwrap();
            names.push(soft);
        }
        let before = scratch.files(".");
        for input in &names {
            let packed = quantized(open(&scratch, input), "q8_0");
            names
                .iter()
                .for_each(|name| assert_replaces_input(packed.save(scratch.path(name)), true));
        }
        assert_eq!(scratch.files("."), before);
        let packed = scratch.reopened(&quantized(open(&scratch, &file), "q8_0"), &file);
        assert_eq!(packed.info("w").unwrap().encoding, "q8_0");
    }
}

#[test]
fn no_part_of_a_larger_input_is_ever_replaced() {
    let scratch = with_model();
    sharded(1.).iter().for_each(|(name, bytes)| _ = scratch.write(&format!("s/{name}"), bytes));
    for number in [1u16, 2] {
        let part = handmade::Gguf::new().key("split.count", 2, &[2, 0]);
        let part = part.key("split.no", 2, &(number - 1).to_le_bytes());
        scratch.write(&format!("g-0000{number}-of-00002.gguf"), part.build());
    }
    let before = scratch.files(".");
    for (input, output) in [
        ("m", "m/model.safetensors"),
        ("m/model.safetensors", "m"),
        ("s", "s/model-00002-of-00002.safetensors"),
        ("s/model.safetensors.index.json", "s/model-00001-of-00002.safetensors"),
        ("s/model-00001-of-00002.safetensors", "s"),
        ("g-00001-of-00002.gguf", "g-00002-of-00002.gguf"),
    ] {
        let (model, output) = (open(&scratch, input), scratch.path(output));
        assert_replaces_input(model.save(&output), false);
        assert_replaces_input(model.save_over(&output, |_| {}), false);
    }
    assert_eq!(scratch.files("."), before);
    // An earlier output in the model's folder is not an input.
    (0..2).for_each(|_| _ = open(&scratch, "m").save(scratch.path("m/copy.safetensors")).unwrap());
}

#[test]
fn the_systems_error_is_the_source() {
    let error = Checkpoint::new().save(Scratch::new().path("none/w.gguf")).unwrap_err();
    let Error::File { cause, .. } = &error else { panic!("{error}") };
    for error in [&error, cause] {
        let source = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
        assert_eq!(source.kind(), ErrorKind::NotFound);
        assert_says(error, &[&source.to_string()]);
    }
}

#[test]
fn a_failed_save_leaves_a_folder_as_it_was() {
    let scratch = with_model();
    scratch.write("m/model.safetensors", weights(WEIGHT, 1e5));
    scratch.write("m/1_Pooling/deep/config.json", "{}");
    sharded(2.).iter().for_each(|(name, bytes)| _ = scratch.write(&format!("old/{name}"), bytes));
    let (before, model) = (scratch.files("."), open(&scratch, "m").dequantize(FloatDType::F16));
    for folder in ["old", "new"] {
        let error = model.as_ref().unwrap().save_over(scratch.path(folder), |_| {}).unwrap_err();
        assert_says(error, &["range of f16"]);
    }
    assert_eq!(scratch.files("."), before);
    assert!(!scratch.path("new").exists() && !scratch.path("old/1_Pooling").exists());
}

#[test]
fn all_that_is_not_weights_comes_along() {
    let scratch = with_model();
    let kept = "LICENSE README.md modeling_own.py source.spm spiece.model voices/a.pt \
        1_Pooling/config.json 2_Dense/config.json 2_Dense/model.safetensors \
        adapter_config.json adapter_model.safetensors";
    let left = "pytorch_model.bin pytorch_model.bin.index.json tf_model.h5 onnx/model.onnx \
        original/consolidated.00.pth .git/HEAD";
    for name in kept.split(' ').chain(left.split(' ')) {
        scratch.write(&format!("m/{name}"), name);
    }
    #[cfg(unix)]
    for (link, target) in [("m/voices/all", ".."), ("m/latest-run", "gone")] {
        std::os::unix::fs::symlink(target, scratch.path(link)).unwrap();
    }
    // The second time, the output is among the source's files.
    for _ in 0..2 {
        let saved = open(&scratch, "m").save_over(scratch.path("m/out"), |_| {}).unwrap();
        assert_says(saved.notes.concat(), &["onnx/model.onnx"]);
        let mut files = scratch.files("m/out");
        kept.split(' ').for_each(|name| assert_eq!(files.remove(name).unwrap(), name.as_bytes()));
        let rest = Vec::from_iter(files.into_keys());
        assert_eq!(rest, ["config.json", "model.safetensors", "tokenizer.json"]);
    }
}

#[track_caller]
fn assert_refused(source: &Checkpoint, parts: &[&str]) {
    let scratch = Scratch::new();
    let error = source.save(scratch.path("w.safetensors")).unwrap_err();
    assert_says(&error, &["tensor `w`"]);
    assert_says(&error, parts);
    assert_eq!(fs::read_dir(scratch.path("")).unwrap().count(), 0);
}

#[test]
fn a_double_past_the_range_of_floats_is_refused() {
    let mut source = Checkpoint::new();
    source.insert("w", Stored::Plain(TensorData::from([[1f64, 1e300]]))).unwrap();
    source.insert("mask", Stored::Plain(TensorData::from([f64::NEG_INFINITY, 3e38]))).unwrap();
    for dtype in [FloatDType::F32, FloatDType::BF16, FloatDType::F16] {
        assert_refused(&source.clone().dequantize(dtype).unwrap(), &["1e300"]);
    }
    assert_refused(&quantized(source.clone(), "int8"), &["1e300"]);
    assert_says(source.decoder("w").unwrap().read(0..2).unwrap_err(), &["tensor `w`", "1e300"]);
    assert_eq!(floats(&source, "mask"), [f32::NEG_INFINITY, 3e38]);
}

#[test]
fn a_code_times_its_scale_past_the_range_of_floats_is_refused() {
    // 127 * 1e37 and 6 * 2^127 are past 3.4e38.
    for (name, code, scale) in [("int8", 127, 1e37), ("mxfp4", 7, 2f32.powi(127))] {
        for shape in [&[32][..], &[1, 32]] {
            let layout = Layout::new(&scheme(name), shape).unwrap();
            let packed = Packed::from_codes(layout, &[code; 32], &Params::new([scale])).unwrap();
            let mut source = Checkpoint::new();
            source.insert("w", Stored::Packed(packed)).unwrap();
            assert_refused(&source.dequantize(FloatDType::F32).unwrap(), &["range of f32"]);
        }
    }
}

#[test]
fn a_tensor_that_its_scheme_rounds_to_zeros_is_refused() {
    // Several chunks of rows. The smallest `f16` is 6e-8.
    let mut values = vec![1e-9; 1024 * 512];
    for name in ["f16", "q8_0"] {
        assert_refused(
            &quantized(checkpoint(&[("w", &[1024, 512], &values)]), name),
            &[name, "rounds to zero"],
        );
    }
    values[700 * 512] = 1.0;
    let file = Scratch::new()
        .reopened(&quantized(checkpoint(&[("w", &[1024, 512], &values)]), "f16"), "w.safetensors");
    assert_eq!(floats(&file, "w")[700 * 512], 1.0);
}

#[test]
fn a_value_that_a_scheme_cannot_reach_is_refused() {
    // Each reaches its largest code times its largest scale: 65,504 for f16, and 448 for E4M3.
    for (name, held, past) in [
        ("f16", 65_504., 1e5),
        ("bf16", 3e38, f32::MAX),
        ("int4-g32-f16", 7. * 6e4, 7. * 1e5),
        ("e2m1-g16-plain_e4m3", 6. * 448., 6. * 1e3),
        ("q8_0", 127. * 6e4, 127. * 1e5),
        ("q4_0", 8. * 6e4, 8. * 1e5),
        ("q4_1", -6e4, -1e5),
        ("q4_k", 1e6, 15. * 63. * 1e5),
        ("q6_k", 1e6, 32. * 128. * 1e5),
    ] {
        let source = |value: f32| quantized(checkpoint(&[("w", &[1, 256], &[value; 256])]), name);
        assert_refused(&source(past), &[name, "can hold"]);
        let file = Scratch::new().reopened(&source(held), "w.safetensors");
        assert!((floats(&file, "w")[0] / held - 1.).abs() < 0.05, "{name}");
    }
}
