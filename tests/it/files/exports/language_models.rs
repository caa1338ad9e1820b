//! Hugging Face models as GGUF files, folders and files of our own.

use std::{fs, path::Path};

use burn_cubequant::{
    Checkpoint, Stored,
    llm::{Export, Pretrained},
    prelude::*,
};

use super::tiny_model::{self, BLOCK, WIDTH};
use crate::{
    common::{device, recipe, scheme},
    files::{Scratch, assert_says, floats},
};

fn source(model_type: &str) -> (Scratch, Pretrained) {
    let scratch = Scratch::new();
    let model = tiny_model::write(&scratch, model_type, &tiny_model::tokenizer());
    (scratch, model)
}

fn plan(
    scratch: &Scratch,
    model: &Pretrained,
    recipe: &Recipe,
    name: &str,
) -> (Export, Checkpoint) {
    let export = Export::new(model, scratch.path(name)).unwrap();
    let planned = export.plan(recipe, &device("flex")).unwrap();
    (export, planned)
}

fn saved(scratch: &Scratch, export: &Export, weights: &Checkpoint, name: &str) -> Checkpoint {
    export.save(weights, |_| {}).unwrap();
    Checkpoint::open(scratch.path(name)).unwrap()
}

/// The same tensors with their codes in memory, as calibration leaves them.
fn packed_now(planned: &Checkpoint) -> Checkpoint {
    let (mut all, mut packed) = (planned.clone(), Checkpoint::new());
    for tensor in
        planned.tensors().filter(|tensor| tensor.scheme.is_some() && tensor.shape.len() == 2)
    {
        packed.insert(&tensor.name, planned.read(&tensor.name).unwrap()).unwrap();
    }
    all.update(&packed).unwrap();
    all
}

#[test]
fn llamas_rotary_pairs_become_neighbours_and_keep_their_codes() {
    let (scratch, model) = source("llama");
    for recipe in [Recipe::none(), recipe("q4_1"), recipe("iq4_nl"), recipe("f16")] {
        let (export, planned) = plan(&scratch, &model, &recipe, "m.gguf");
        for weights in [packed_now(&planned), planned.clone()] {
            let file = saved(&scratch, &export, &weights, "m.gguf");
            for (layer, order) in [
                ("q", [0, 4, 1, 5, 2, 6, 3, 7]),
                ("k", [0, 4, 1, 5, 2, 6, 3, 7]),
                ("v", [0, 1, 2, 3, 4, 5, 6, 7]),
            ] {
                for (field, row) in [("weight", WIDTH), ("bias", 1)] {
                    let values =
                        floats(&planned, &format!("{BLOCK}.self_attn.{layer}_proj.{field}"));
                    let heads = values.chunks(8 * row);
                    let rows = heads.flat_map(|head| order.map(|at| &head[at * row..][..row]));
                    let found = floats(&file, &format!("blk.0.attn_{layer}.{field}"));
                    assert_eq!(found, Vec::from_iter(rows).concat(), "{layer} {field} {recipe:?}");
                }
            }
            assert!(file.info("output.weight").is_err());
        }
    }
}

/// Each of these folders has the file that llama.cpp's converter made of it.
#[test]
fn the_tensors_and_settings_are_those_of_llama_cpps_converter() {
    let folders = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/owners/models");
    for name in ["llama", "qwen3_moe", "gemma3_text"] {
        let scratch = Scratch::new();
        for (folder, file) in [
            (name, "config.json"),
            (name, "model.safetensors"),
            ("llama", "tokenizer.json"),
            ("llama", "tokenizer_config.json"),
        ] {
            scratch.write(
                &format!("source/{file}"),
                fs::read(folders.join(folder).join(file)).unwrap(),
            );
        }
        let model = Pretrained::open(scratch.path("source")).unwrap();
        let (export, planned) = plan(&scratch, &model, &Recipe::none(), "m.gguf");
        let ours = saved(&scratch, &export, &planned, "m.gguf");
        let theirs = Checkpoint::open(folders.join(name).join("model.gguf")).unwrap();
        assert_eq!(ours.tensors().len(), theirs.tensors().len());
        for tensor in theirs.tensors() {
            assert_eq!(ours.info(&tensor.name).unwrap(), tensor);
            let [found, wanted] = [&ours, &theirs].map(|file| floats(file, &tensor.name));
            // The converter computes the rotary factors in `f32`.
            let slack = if tensor.name == "rope_freqs.weight" { 1e-6 } else { 0.0 };
            assert!(found.iter().zip(wanted).all(|(a, b)| (a - b).abs() <= slack), "{tensor:?}");
        }
        for (key, value) in theirs.all_metadata() {
            let is_compared = match key.split_once('.').unwrap() {
                ("general", field) => ["architecture", "file_type"].contains(&field),
                // The converter scores every token 0, where we rank them by their merges.
                ("tokenizer", field) => name == "llama" && field != "ggml.scores",
                _ => true,
            };
            assert!(!is_compared || ours.metadata(key) == Some(value), "{key}: {value:?}");
        }
    }
}

#[test]
fn a_plan_has_the_types_that_are_written() {
    let (scratch, model) = source("qwen3_moe");
    let (export, planned) = plan(&scratch, &model, &recipe("q4_k"), "m.gguf");
    assert_eq!(scratch.names(), ["source"]);
    let notes = export.save(&planned, |_| {}).unwrap().notes;
    assert_says(notes.concat(), &["q5_0 and not q4_k", "ffn_gate_inp"]);
    let file = Checkpoint::open(scratch.path("m.gguf")).unwrap();
    for (name, in_gguf, encoding, choices) in [
        ("mlp.gate", "ffn_gate_inp", "f32", 0),
        ("mlp.experts.down_proj", "ffn_down_exps", "q5_0", 6),
        ("self_attn.q_proj", "attn_q", "q5_0", 6),
    ] {
        let [name, in_gguf] = [format!("{BLOCK}.{name}.weight"), format!("blk.0.{in_gguf}.weight")];
        let infos = [planned.info(&name), file.info(&in_gguf)].map(Result::unwrap);
        assert_eq!(infos[0].shape, infos[1].shape);
        assert_eq!(infos.map(|info| info.encoding), [encoding; 2]);
        assert_eq!(floats(&planned, &name), floats(&file, &in_gguf));
        assert_eq!(export.schemes(&name).unwrap().len(), choices);
    }
}

#[test]
fn a_mix_of_a_hugging_face_model_keeps_its_label_once_it_is_packed() {
    let (scratch, model) = source("llama");
    let recipe = model.mix("q5_k_m".parse().unwrap()).unwrap();
    let (export, planned) = plan(&scratch, &model, &recipe, "m.gguf");
    let file = saved(&scratch, &export, &packed_now(&planned), "m.gguf");
    let kinds = ["token_embd", "blk.0.attn_q", "blk.0.attn_v"];
    let kinds = kinds.map(|layer| file.info(&format!("{layer}.weight")).unwrap().encoding);
    assert_eq!(kinds, ["q8_0", "q5_1", "q8_0"]);
    assert_eq!(file.metadata("general.file_type").unwrap().as_integer(), Some(17));
}

#[test]
fn our_own_file_is_enough_to_write_a_folder_with_each_expert_apart() {
    let (scratch, model) = source("qwen3_moe");
    let stack = format!("{BLOCK}.mlp.experts.up_proj.weight");
    let (_, planned) = plan(&scratch, &model, &recipe("uint4-g32"), "out/");
    assert_eq!(planned.info(&stack).unwrap().scheme, Some(scheme("int4-g32")));
    assert_eq!(planned.info("model.embed_tokens.weight").unwrap().scheme, None);

    let export = Export::new(&model, scratch.path("own.safetensors")).unwrap();
    let own = Pretrained::new(saved(&scratch, &export, &planned, "own.safetensors")).unwrap();
    for (model, weights, name) in [(&model, &planned, "a/"), (&own, own.weights(), "b/")] {
        let export = Export::new(model, scratch.path(name)).unwrap();
        let folder = saved(&scratch, &export, weights, name);
        let names = [0, 1].map(|at| format!("{BLOCK}.mlp.experts.{at}.up_proj.weight"));
        assert_eq!(folder.info(&names[1]).unwrap().encoding, "int4-g32-full");
        assert_eq!(names.map(|name| floats(&folder, &name)).concat(), floats(&planned, &stack));
    }
    let [first, second] = ["a", "b"].map(|name| scratch.files(name));
    assert_eq!(first["tokenizer.json"], scratch.files("source")["tokenizer.json"]);
    assert!(["config.json", "tokenizer.json"].iter().all(|name| first[*name] == second[*name]));
}

#[test]
fn a_source_in_a_scheme_that_gguf_lacks_is_quantized_again() {
    let (scratch, model) = source("llama");
    let (export, planned) = plan(&scratch, &model, &recipe("e4m3-channel"), "fp8/");
    let model = Pretrained::new(saved(&scratch, &export, &planned, "fp8/")).unwrap();
    let (export, planned) = plan(&scratch, &model, &recipe("q8_0"), "m.gguf");
    let file = saved(&scratch, &export, &planned, "m.gguf");
    assert_eq!(file.info("blk.0.attn_q.weight").unwrap().encoding, "q8_0");
    let before = floats(model.weights(), &format!("{BLOCK}.mlp.up_proj.weight"));
    let half_step = before.iter().fold(0f32, |most, value| most.max(value.abs())) / 230.0;
    let after = floats(&file, "blk.0.ffn_up.weight");
    assert!(before.iter().zip(after).all(|(before, after)| (before - after).abs() <= half_step));
}

#[test]
fn what_cannot_be_written_is_refused_by_the_plan() {
    let (scratch, model) = source("llama");
    scratch.write("taken/config.json", "{}");
    for (name, recipe, says) in [
        ("m.gguf", recipe("uint4-g32"), "GGUF"),
        ("m.gguf", recipe("q8_k"), "activations"),
        ("m.gguf", recipe("q4_0").step(Step::Awq).step(Step::Gptq), "`awq` without `folded_only`"),
        ("out/", recipe("int4-g32").step(Step::Hadamard), "`hadamard` without `folded_only`"),
        ("out/", recipe("nf4-g32"), "compressed-tensors"),
        ("taken/", recipe("int4-g32"), "would replace"),
        ("source/", recipe("int4-g32"), "a file of the input"),
        ("source/model.safetensors", recipe("int4-g32"), "a file of the input"),
        ("missing/m.gguf", recipe("q4_0"), "missing"),
        ("missing/out/", recipe("int4-g32"), "missing"),
    ] {
        let export = Export::new(&model, scratch.path(name)).unwrap();
        assert_says(export.plan(&recipe, &device("flex")).unwrap_err(), &[says]);
    }
    let folded = recipe("int4-g32").step(Step::Awq).folded_only();
    for name in ["taken/", "new/"] {
        let export = Export::new(&model, scratch.path(name)).unwrap().overwrite(true);
        export.plan(&folded, &device("flex")).unwrap();
    }
    assert_eq!(scratch.names(), ["source", "taken"]);
    assert_eq!(scratch.files("taken").len(), 1);
}

#[test]
fn weights_of_another_model_are_refused() {
    let (scratch, model) = source("llama");
    let (export, mut planned) = plan(&scratch, &model, &recipe("q4_0"), "m.gguf");
    let mut other = Checkpoint::new();
    other.insert("model.norm.weight", Stored::Plain([1f32].into())).unwrap();
    assert_says(planned.update(&other).unwrap_err(), &["model.norm.weight", "[64]", "[1]"]);
    let fewer = planned.without("o_proj").unwrap();
    assert_says(export.save(&fewer, |_| {}).unwrap_err(), &["o_proj"]);
}
