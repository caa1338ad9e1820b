//! The `cubequant` command.

use std::{
    env, fs,
    process::{Command, Output},
};

use burn_cubequant::Checkpoint;
use serde_json::{Value, json};

use super::{Scratch, assert_says, checkpoint, floats, recipes::TOML};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_cubequant");
const MARKUP: &str = "<script>alert(1)</script>\u{1b}[2J";

fn with_input() -> Scratch {
    let scratch = Scratch::new();
    let source = checkpoint(&[
        ("embed_tokens.weight", &[1, 4], &[7., 1., -2., 0.25]),
        ("lm_head.weight", &[64, 64], &[7.; 4096]),
        (MARKUP, &[2], &[0.1, 0.2]),
    ]);
    source.save(scratch.path("in.safetensors")).unwrap();
    scratch
}

/// It runs in the scratch folder, with a hub's cache of its own, and offline.
pub fn isolated(program: &str, scratch: &Scratch) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if ["HF_", "HUGGING", "TRANSFORMERS_", "_PROXY"].iter().any(|part| upper.contains(part)) {
            command.env_remove(name);
        }
    }
    command.env("HF_HOME", scratch.path("home")).env("HF_HUB_OFFLINE", "1");
    command.current_dir(scratch.path(""));
    command
}

pub fn run(scratch: &Scratch, arguments: &str) -> Output {
    isolated(PROGRAM, scratch).args(arguments.split(' ')).output().unwrap()
}

/// After a line of the shell's, such as one that sets a limit.
#[cfg(unix)]
pub fn after(scratch: &Scratch, line: &str, arguments: &str) -> Command {
    let mut command = isolated("sh", scratch);
    command.args(["-c", &format!(r#"{line}; exec "$0" {arguments}"#), PROGRAM]);
    command
}

#[track_caller]
pub fn assert_succeeds(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn printed(scratch: &Scratch, arguments: &str) -> String {
    assert_succeeds(run(scratch, arguments))
}

#[track_caller]
fn row(scratch: &Scratch, arguments: &str, name: &str) -> Value {
    let all: Value = serde_json::from_str(&printed(scratch, arguments)).unwrap();
    all["tensors"].as_array().unwrap().iter().find(|tensor| tensor["name"] == name).unwrap().clone()
}

#[track_caller]
pub fn assert_fails(output: Output, parts: &[&str]) {
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(
        matches!(output.status.code(), Some(1 | 2)) && message.lines().count() == 1,
        "{message}"
    );
    assert_says(message, parts);
}

#[test]
fn a_file_is_quantized_listed_compared_and_decoded() {
    let (scratch, name) = (&with_input(), "embed_tokens.weight");
    printed(scratch, "quantize in.safetensors --scheme INT4-Tensor --uniform -o q.safetensors");
    let listed = row(scratch, "inspect q.safetensors --json", name);
    assert_eq!(
        ["shape", "scheme", "bytes"].map(|key| listed[key].clone()),
        [json!([1, 4]), json!("int4"), json!(8)]
    );

    let compared = row(scratch, "compare in.safetensors q.safetensors --json", name);
    assert_eq!([&compared["max_abs_error"], &compared["rmse"]], [0.25, 0.125]);
    assert!(
        (compared["relative_error"].as_f64().unwrap() - 0.25 / 54.0625f64.sqrt()).abs() < 1e-12
    );

    printed(scratch, "dequantize q.safetensors -o d.safetensors --dtype bf16");
    let decoded = Checkpoint::open(scratch.path("d.safetensors")).unwrap();
    assert_eq!(floats(&decoded, name), [7., 1., -2., 0.]);
    assert!(decoded.tensors().all(|tensor| tensor.encoding == "bf16"));
}

#[test]
fn fragile_tensors_are_spared_and_named_unless_the_scheme_is_uniform() {
    let scratch = &with_input();
    for (option, embedding) in [("", "int8-g32"), (" --uniform", "int4-g32")] {
        let arguments = format!("quantize in.safetensors --scheme int4 -o q.safetensors{option}");
        let notes = String::from_utf8(run(scratch, &arguments).stderr).unwrap();
        match option {
            "" => assert_says(notes, &["an embedding", "`int8-g32`", "`embed_tokens.weight`"]),
            _ => assert_eq!(notes, ""),
        }
        let scheme = |name| row(scratch, "inspect q.safetensors --json", name)["scheme"].clone();
        assert_eq!(["embed_tokens.weight", "lm_head.weight"].map(scheme), [embedding, "int4-g32"]);
    }
}

#[test]
fn a_recipe_and_the_outputs_name_are_followed() {
    let scratch = &with_input();
    scratch.write("recipe.toml", TOML);
    for (options, output, expected) in [
        ("--recipe recipe.toml", "q.safetensors", "f32"),
        ("--scheme q8_0 --threads 1", "q.GGUF", "q8_0"),
        ("--scheme uint4-g32", "folder/", "uint4-g32"),
    ] {
        printed(scratch, &format!("quantize in.safetensors {options} -o {output}"));
        assert_eq!(
            row(scratch, &format!("inspect {output} --json"), "lm_head.weight")["scheme"],
            expected
        );
    }
    assert!(fs::read(scratch.path("q.GGUF")).unwrap().starts_with(b"GGUF\x03"));
}

#[test]
fn names_stay_text_and_the_page_loads_nothing() {
    let scratch = &with_input();
    printed(scratch, "quantize in.safetensors --scheme int4 -o q.safetensors");
    let table = printed(scratch, "compare in.safetensors q.safetensors --html page.html");
    let page = fs::read_to_string(scratch.path("page.html")).unwrap();
    assert_says(&page, &["&lt;script&gt;", "<rect", "<path", "embed_tokens.weight"]);
    assert!(["<script", "src=", "href=", "url("].iter().all(|part| !page.contains(part)));
    assert!(![table, page, printed(scratch, "inspect q.safetensors")].concat().contains('\u{1b}'));
}

#[test]
fn a_failure_is_one_line() {
    let scratch = &with_input();
    scratch.write("cut.gguf", b"GGUF\x03\0\0\0\x01");
    for (arguments, expected) in [
        ("inspect absent.safetensors", "absent.safetensors"),
        ("inspect cut.gguf", "cut short"),
        ("quantize in.safetensors -o q.gguf", "--scheme"),
        ("quantize in.safetensors --recipe r.toml --uniform -o q.gguf", "--uniform"),
        ("quantize in.safetensors --scheme int44 -o q.gguf", "int44"),
        ("quantize in.safetensors --scheme int4 -o q.gguf", "q4_0"),
        ("quantize in.safetensors --scheme int4 -o q.safetensors --backend tpu", "tpu"),
    ] {
        assert_fails(run(scratch, arguments), &[expected]);
    }
    assert_eq!(scratch.names(), ["cut.gguf", "in.safetensors"]);
}

/// A limit on the size of files stands in for the disk.
#[cfg(unix)]
#[test]
fn a_full_disk_leaves_the_old_output_whole() {
    let scratch = with_input();
    let old = scratch.write("old.safetensors", "old");
    let arguments = "quantize in.safetensors --scheme int8 -o old.safetensors";
    let output = after(&scratch, "ulimit -f 2", arguments).output();
    assert_fails(output.unwrap(), &["old.safetensors", "too large"]);
    assert_eq!(fs::read(old).unwrap(), b"old");
    assert_eq!(scratch.names(), ["in.safetensors", "old.safetensors"]);
}

#[cfg(feature = "wgpu")]
#[test]
fn a_process_leaves_alone_the_kernel_cache_that_another_holds() {
    let scratch = with_input();
    // CubeCL keeps its caches under the nearest project's `target`.
    fs::write(scratch.path("Cargo.toml"), "").unwrap();
    let cache = |name: &str| scratch.path(&format!("target/environment/{name}"));
    fs::create_dir_all(cache("")).unwrap();
    let held = fs::File::create(cache("default.lock")).unwrap();
    held.lock().unwrap();
    let arguments = "quantize in.safetensors --scheme int4-g32 --backend wgpu -o out.safetensors";
    let mut command = isolated(PROGRAM, &scratch);
    assert_succeeds(
        command.env_remove("CUBECL_ENVIRONMENT").args(arguments.split(' ')).output().unwrap(),
    );
    assert!(cache("default-2.lock").exists() && !cache("default.db").exists());
}

#[cfg(feature = "wgpu")]
#[rstest::rstest]
fn a_misspelt_strategy_is_refused(#[values("stagd", "staged-", "staged-16x64")] name: &str) {
    let scratch = with_input();
    let arguments = "quantize in.safetensors --scheme int4-g32 --backend wgpu -o out.safetensors";
    let mut command = isolated(PROGRAM, &scratch);
    command.env("CUBEQUANT_MATMUL", name).args(arguments.split(' '));
    assert_fails(
        command.output().unwrap(),
        &["CUBEQUANT_MATMUL", "staged", &format!("got `{name}`")],
    );
}
