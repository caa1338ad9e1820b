//! The command with a model's name on the hub.

use std::process::Output;

use burn_cubequant::Checkpoint;

use super::{
    Scratch,
    command::{PROGRAM, assert_fails, assert_succeeds, isolated},
    floats,
    handmade::{F32, Gguf, bytes},
    mock_hub::{Files, Hub, Mishap, NAME, hash},
    outputs::{CONFIG, WEIGHT, sharded, weights},
};

const EXPORT: &str = "dequantize owner/model -o out --force";
const INSPECT: &str = "inspect owner/model";
const CACHE: &str = "home/hub/models--owner--model";

/// Its weights and its tokenizer both hold `value`.
fn commit(value: f32) -> Files {
    vec![
        ("config.json", CONFIG.into()),
        ("model.safetensors", weights(WEIGHT, value)),
        ("tokenizer.json", value.to_string().into()),
    ]
}

struct User {
    hub: Hub,
    scratch: Scratch,
}

impl User {
    fn new(commits: Vec<Files>) -> Self {
        Self { hub: Hub::new(commits), scratch: Scratch::new() }
    }

    fn run(&self, arguments: &str, variables: &[(&str, &str)]) -> Output {
        let mut command = isolated(PROGRAM, &self.scratch);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.hub.endpoint);
        // Nothing times out on a busy machine, unless a test asks for it.
        command.env("HF_HUB_ETAG_TIMEOUT", "600").env("HF_HUB_DOWNLOAD_TIMEOUT", "600");
        command.envs(variables.iter().copied()).args(arguments.split(' ')).output().unwrap()
    }

    #[track_caller]
    fn assert_exports(&self, value: f32, variables: &[(&str, &str)]) {
        assert_succeeds(self.run(EXPORT, variables));
        let file = Checkpoint::open(self.scratch.path("out")).unwrap();
        assert_eq!(floats(&file, WEIGHT), [value; 128]);
        assert_eq!(self.scratch.files("out")["tokenizer.json"], value.to_string().as_bytes());
    }

    fn downloads(&self, file: &str) -> usize {
        let is_download = |request: &&String| request.starts_with("GET") && request.ends_with(file);
        self.hub.state().requests.iter().filter(is_download).count()
    }
}

#[test]
fn a_new_commit_is_not_mixed_with_a_cached_one() {
    let user = User::new(vec![commit(1.), commit(2.)]);
    assert_succeeds(user.run(INSPECT, &[]));
    let old = format!("{CACHE}/snapshots/{}", hash(0));
    let before = user.scratch.files(&old);
    user.hub.state().main = 1;
    user.assert_exports(2., &[]);
    assert_eq!(user.scratch.files(&old), before);
    assert_eq!(user.scratch.files(CACHE)["refs/main"], hash(1).as_bytes());
}

#[test]
fn a_commit_during_the_download_is_not_mixed_in() {
    let user = User::new(vec![commit(1.), commit(2.)]);
    user.hub.state().mishaps.push(("GET", "model.safetensors", Mishap::Push));
    user.assert_exports(1., &[]);
    assert_eq!(user.hub.state().main, 1);
}

#[test]
fn an_export_takes_the_side_files_and_fetches_no_other_weights() {
    let sides = ["preprocessor_config.json", "modeling.py", "source.spm", "1_Pooling/config.json"];
    let others = ["pytorch_model.bin", "onnx/model.onnx"];
    let mut files = commit(1.);
    files.extend(sides.iter().chain(&others).map(|&name| (name, name.as_bytes().to_vec())));
    let user = User::new(vec![files]);
    assert_succeeds(user.run(INSPECT, &[]));
    assert_eq!(sides.map(|name| user.downloads(name)), [0; 4]);

    user.assert_exports(1., &[]);
    let written = user.scratch.files("out");
    sides.iter().for_each(|&name| assert_eq!(written[name], name.as_bytes()));
    assert_eq!(others.map(|name| user.downloads(name)), [0; 2]);
    assert_eq!(user.downloads("model.safetensors"), 1);
}

#[test]
fn a_language_model_comes_with_what_calibration_and_gguf_need() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/owners/models/llama");
    let names = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"];
    let files = names.map(|name| (name, std::fs::read(format!("{folder}/{name}")).unwrap()));
    let user = User::new(vec![files.into()]);
    user.scratch.write("text.txt", "the other sea is within the east ".repeat(40));
    let options = "--scheme q4_k_m --calibrate text.txt --windows 1 --backend flex";
    assert_succeeds(user.run(&format!("quantize {NAME} {options} -o m.gguf"), &[]));
    let file = Checkpoint::open(user.scratch.path("m.gguf")).unwrap();
    assert!(file.metadata("tokenizer.chat_template").is_some());
}

#[test]
fn the_token_is_sent_from_the_variable_or_from_its_file() {
    let user = User::new(vec![commit(1.)]);
    user.hub.state().token = Some("for-tests");
    assert_fails(user.run(INSPECT, &[]), &[NAME, "Authentication"]);
    assert_succeeds(user.run(INSPECT, &[("HF_TOKEN", "for-tests")]));
    user.scratch.write("home/token", "for-tests\n");
    user.assert_exports(1., &[]);
}

#[test]
fn the_cache_is_where_the_variable_says() {
    let user = User::new(vec![commit(1.)]);
    user.assert_exports(1., &[("HF_HUB_CACHE", "cache")]);
    let snapshot = user.scratch.files(&format!("cache/models--owner--model/snapshots/{}", hash(0)));
    assert_eq!(snapshot["model.safetensors"], weights(WEIGHT, 1.));
    assert_eq!(user.scratch.names(), ["cache", "out"]);
}

#[test]
fn offline_nothing_is_asked_and_what_the_cache_lacks_is_named() {
    let (user, offline) = (User::new(vec![commit(1.)]), &[("HF_HUB_OFFLINE", "yes")]);
    assert_fails(user.run(INSPECT, offline), &[NAME, "not cached", "HF_HUB_OFFLINE"]);
    assert!(user.hub.state().requests.is_empty());

    assert_succeeds(user.run(INSPECT, &[("HF_HUB_OFFLINE", "0")]));
    user.hub.state().requests.clear();
    assert_succeeds(user.run(INSPECT, offline));
    assert_fails(user.run(EXPORT, offline), &["tokenizer.json is not cached"]);
    assert!(user.hub.state().requests.is_empty());
}

#[test]
fn cached_shards_serve_when_the_hub_is_down() {
    let mut files = sharded(1.);
    files.push(("tokenizer.json", "1".into()));
    let user = User::new(vec![files]);
    user.assert_exports(1., &[]);
    std::fs::remove_dir_all(user.scratch.path("out")).unwrap();
    user.hub.state().is_down = true;
    user.assert_exports(1., &[]);
}

#[test]
fn a_download_that_stalls_or_breaks_off_is_tried_again() {
    for (method, mishap, variables) in [
        ("GET", Mishap::Cut, &[][..]),
        ("GET", Mishap::Stall, &[("HF_HUB_DOWNLOAD_TIMEOUT", "1")]),
        ("HEAD", Mishap::Silence, &[("HF_HUB_ETAG_TIMEOUT", "4")]),
    ] {
        let user = User::new(vec![commit(1.)]);
        user.hub.state().mishaps.push((method, "model.safetensors", mishap));
        user.assert_exports(1., variables);
        assert!(user.hub.state().mishaps.is_empty());
    }
}

#[test]
fn a_failed_download_is_not_cached_and_leaves_the_last_commit_usable() {
    let user = User::new(vec![commit(1.), commit(2.)]);
    user.assert_exports(1., &[]);
    user.hub.state().main = 1;
    user.hub.state().mishaps = vec![("GET", "tokenizer.json", Mishap::Forbidden); 100];
    assert_fails(user.run(EXPORT, &[]), &["tokenizer.json"]);
    user.assert_exports(1., &[("HF_HUB_OFFLINE", "1")]);
    user.hub.state().mishaps.clear();
    user.assert_exports(2., &[]);
}

#[test]
fn an_index_names_no_file_outside_its_repository() {
    let index = r#"{"weight_map": {"w": "../w.safetensors"}}"#;
    let user = User::new(vec![vec![("model.safetensors.index.json", index.into())]]);
    assert_fails(user.run(INSPECT, &[]), &["within the repository"]);
}

#[test]
fn the_cached_files_of_an_input_are_no_output() {
    let user = User::new(vec![commit(1.)]);
    let snapshot = format!("{CACHE}/snapshots/{}", hash(0));
    let output = user.run(&format!("dequantize {NAME} -o {snapshot}/model.safetensors"), &[]);
    assert_fails(output, &["a file of the input"]);
}

/// A part of a GGUF file, whose one tensor is named `tensor`.
fn gguf(tensor: &str) -> Vec<u8> {
    Gguf::new().tensor(tensor, &[1], F32, &bytes(&[1.])).build()
}

impl User {
    /// The paths that were downloaded since the last call.
    fn take_downloads(&self) -> Vec<String> {
        let requests = std::mem::take(&mut self.hub.state().requests);
        let file = |request: &String| {
            let (_, rest) = request.strip_prefix("GET")?.split_once("/resolve/")?;
            Some(rest.split_once('/')?.1.to_owned())
        };
        requests.iter().filter_map(file).collect()
    }

    /// The first value of a tensor of the model of this name.
    #[track_caller]
    fn value_of(&self, name: &str, tensor: &str, variables: &[(&str, &str)]) -> f32 {
        assert_succeeds(
            self.run(&format!("dequantize {name} -o m.safetensors --force"), variables),
        );
        floats(&Checkpoint::open(self.scratch.path("m.safetensors")).unwrap(), tensor)[0]
    }
}

#[test]
fn a_gguf_file_is_named_by_its_path_or_its_type_and_fetched_alone() {
    let parts = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"];
    let whole = ["m-BF16.gguf", "m.f16.gguf", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf"];
    let mut files: Files = whole.iter().chain(&parts).map(|&name| (name, gguf(name))).collect();
    files.push(("config.json", CONFIG.into()));
    let user = User::new(vec![files]);
    for (name, expected) in [
        ("owner/model/m-Q8_0.gguf", &["m-Q8_0.gguf"][..]),
        ("hf.co/owner/model:F16", &["m.f16.gguf"]),
        ("https://huggingface.co/owner/model/resolve/main/m-BF16.gguf?download=true", &whole[..1]),
        ("owner/model:q6_k", &parts),
        ("owner/model", &["m-Q4_K_M.gguf"]),
    ] {
        assert_eq!(user.value_of(name, expected[expected.len() - 1], &[]), 1.);
        assert_eq!(user.take_downloads(), expected, "{name}");
    }
    assert_eq!(user.value_of("owner/model/Q6_K", parts[1], &[("HF_HUB_OFFLINE", "1")]), 1.);
    for name in ["owner/model:Q4_K", "owner/model/m-Q2_K.gguf"] {
        assert_fails(user.run(&format!("inspect {name}"), &[]), &[name, "m-Q8_0.gguf", parts[0]]);
    }
    assert!(user.take_downloads().is_empty());
}

#[test]
fn a_revision_is_fetched_and_cached_beside_the_main_branch() {
    let (user, offline) = (User::new(vec![commit(1.), commit(2.)]), &[("HF_HUB_OFFLINE", "1")]);
    assert_eq!(user.value_of(NAME, WEIGHT, &[]), 1.);
    for name in [
        "owner/model@v1".into(),
        "hf://owner/model@refs/pr/1/model.safetensors".into(),
        format!("https://huggingface.co/owner/model/tree/{}", hash(1)),
    ] {
        assert_eq!([&[][..], offline].map(|vars| user.value_of(&name, WEIGHT, vars)), [2.; 2]);
    }
    assert_eq!(user.scratch.files(CACHE)["refs/refs/pr/1"], hash(1).as_bytes());
    assert_eq!(user.value_of(NAME, WEIGHT, offline), 1.);
    assert_fails(user.run("inspect owner/model@v7", &[]), &["owner/model@v7"]);
}

#[test]
fn a_subfolder_is_a_model_with_its_own_side_files() {
    let index = format!(r#"{{"weight_map": {{"{WEIGHT}": "a-00001-of-00001.safetensors"}}}}"#);
    let inner: Files = vec![
        ("text/a.safetensors.index.json", index.into()),
        ("text/a-00001-of-00001.safetensors", weights(WEIGHT, 3.)),
        ("text/config.json", CONFIG.into()),
        ("text/tokenizer.json", "3".into()),
    ];
    let user = User::new(vec![[commit(1.), inner.clone()].concat()]);
    assert_succeeds(user.run("dequantize owner/model/text -o out", &[]));
    assert_eq!(user.take_downloads(), Vec::from_iter(inner.iter().map(|file| file.0)));
    assert_eq!(floats(&Checkpoint::open(user.scratch.path("out")).unwrap(), WEIGHT), [3.; 128]);
    assert_eq!(user.scratch.files("out")["tokenizer.json"], b"3");

    // `huggingface_hub` may leave a cache without a listing.
    std::fs::remove_dir_all(user.scratch.path(&format!("{CACHE}/trees"))).unwrap();
    assert_eq!(user.value_of("owner/model/text", WEIGHT, &[("HF_HUB_OFFLINE", "1")]), 3.);
}

#[test]
fn a_mistyped_path_is_not_sent_to_the_hub() {
    let user = User::new(vec![commit(1.)]);
    user.scratch.write("models/a/README.md", "");
    for path in ["m.gguf", "out/m.gguf", "models/a/m.gguf", "./owner/model", "owner/model@../x"] {
        assert_fails(user.run(&format!("inspect {path}"), &[]), &[path]);
    }
    assert!(user.hub.state().requests.is_empty());
}
