//! Recipes in files, as editors save them.

use burn_cubequant::prelude::*;

use super::{Scratch, assert_says, checkpoint};
use crate::common::{device, recipe, scheme};

pub const TOML: &str = r#"# The head is sensitive.
default = "uint4-g32"

[[rules]]
kind = "embedding"
scheme = "int8-channel"

[[rules]]
pattern = "lm_head"
scheme = "none"
"#;
const JSON: &str = r#"{
  "default": "uint4-g32",
  "rules": [{ "kind": "embedding", "scheme": "int8-channel" }, { "pattern": "lm_head", "scheme": "none" }]
}"#;

fn read(extension: &str, text: impl AsRef<[u8]>) -> burn_cubequant::Result<Recipe> {
    Recipe::from_file(Scratch::new().write(&format!("recipe.{extension}"), text))
}

#[test]
fn a_mark_windows_line_ends_and_capitals_change_nothing() {
    let source = checkpoint(&[
        ("embed_tokens.weight", &[1, 2], &[1., 2.]),
        ("up.weight", &[2, 1], &[1., 2.]),
        ("lm_head.weight", &[1, 2], &[1., 2.]),
    ]);
    for (extension, text) in [("toml", TOML), ("JSON", JSON)] {
        let clean =
            Recipe::new(scheme("uint4-g32")).with(LayerKind::Embedding, scheme("int8-channel"));
        assert_eq!(read(extension, text), Ok(clean.skip("lm_head")));
        let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        for saved in [
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            marked.into_bytes(),
            text.to_uppercase().into(),
        ] {
            let file =
                source.clone().quantize(&read(extension, saved).unwrap(), &device("flex")).unwrap();
            let encodings: Vec<_> = file.tensors().map(|tensor| tensor.encoding).collect();
            assert_eq!(encodings, ["int8-channel", "uint4-g32", "f32"]);
        }
    }
}

#[test]
fn the_extension_alone_chooses_the_syntax() {
    assert_says(read("toml", JSON).unwrap_err(), &["invalid TOML", "line 1"]);
    assert_says(read("json", TOML).unwrap_err(), &["invalid JSON", "line 1"]);
    assert_says(read("txt", TOML).unwrap_err(), &["recipe.txt", "`.toml` or `.json`"]);
    assert_says(read("toml", b"# caf\xe9").unwrap_err(), &["UTF-8"]);
}

#[test]
fn the_manuals_recipes_read() {
    for (page, language) in
        [("activations", "toml"), ("calibration", "toml"), ("recipes", "toml"), ("recipes", "json")]
    {
        let text = std::fs::read_to_string(format!("docs/{page}.md")).unwrap();
        let blocks =
            Vec::from_iter(text.split("```").filter_map(|block| block.strip_prefix(language)));
        assert!(!blocks.is_empty(), "{page}");
        assert_eq!(
            blocks.into_iter().find_map(|block| read(language, block).err()),
            None,
            "{page}"
        );
    }
}

#[test]
fn a_slip_is_named() {
    for (extension, text) in [("toml", TOML), ("json", JSON)] {
        for (right, wrong) in [("pattern", "patern"), ("default", "defualt"), ("int8", "itn8")] {
            assert_says(
                read(extension, text.replace(right, wrong)).unwrap_err(),
                &["recipe", wrong],
            );
        }
    }
    assert_says(read("toml", TOML.replace("\"none\"", "none")).unwrap_err(), &["line 10"]);
    let source = checkpoint(&[("lm_head.weight", &[1, 1], &[1.])]);
    let error = source.quantize(&recipe("int4").skip("lm_haed"), &device("flex")).unwrap_err();
    assert_says(error, &["lm_haed", "`lm_head.weight`"]);
}
