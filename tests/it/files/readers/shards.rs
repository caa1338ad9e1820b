//! A folder holds one whole model.

use safetensors::Dtype;

use super::file;
use crate::files::{
    Scratch, assert_says, floats,
    handmade::{F32, Gguf, bytes},
};

/// Each file has one tensor, whose name and value are the file's place in `names`.
fn folder(names: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    for (at, name) in names.iter().enumerate() {
        let (tensor, value) = (&at.to_string(), &bytes(&[at as f32]));
        match name.ends_with(".gguf") {
            true => scratch.write(name, Gguf::new().tensor(tensor, &[1], F32, value).build()),
            false => scratch.write(name, file(&[(tensor, Dtype::F32, &[1], value)])),
        };
    }
    scratch
}

#[test]
fn shards_without_an_index_must_all_be_there() {
    let [a, b, c] = &[1, 2, 3].map(|number| format!("model-0000{number}-of-00003.safetensors"));
    assert_says(folder(&[a, c]).open().unwrap_err(), &[b]);
    assert_says(folder(&[a]).open().unwrap_err(), &[b]);
    let whole = folder(&[a, b, c]).open().unwrap();
    assert_eq!(["0", "1", "2"].map(|name| floats(&whole, name)), [[0.], [1.], [2.]]);
}

#[test]
fn two_models_in_a_folder_are_named() {
    for names in [
        &["a-00001-of-00002.gguf", "a-00002-of-00002.gguf", "b.gguf"][..],
        &["a-00001-of-00001.gguf", "b-00001-of-00001.gguf"],
        &["a-00001-of-00002.safetensors", "b-00002-of-00002.safetensors"],
        &["a.safetensors", "b.safetensors"],
    ] {
        let error = folder(names).open().unwrap_err();
        assert_says(error, &[names[0], names[names.len() - 1], "name the file"]);
    }
}

#[test]
fn the_parts_of_a_split_gguf_must_belong_together() {
    for (key, value) in [("split.count", 3u16), ("split.no", 0), ("split.tensors.count", 3)] {
        let scratch = Scratch::new();
        for number in 1..=2 {
            let part = Gguf::new().key("split.count", 2, &[2, 0]).key(key, 2, &value.to_le_bytes());
            let part = part.tensor(&number.to_string(), &[1], F32, &[0; 4]);
            scratch.write(&format!("m-0000{number}-of-00002.gguf"), part.build());
        }
        assert_says(scratch.open().unwrap_err(), &[key, &format!("got {value}")]);
    }
}
