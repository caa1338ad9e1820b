//! Language models that are calibrated on a text, from their file to another.

use std::{
    fs,
    panic::{AssertUnwindSafe, catch_unwind},
};

use burn::{prelude::*, tensor::activation::log_softmax};
use burn_cubequant::{
    Checkpoint, Saved, Stored,
    llm::{Calls, Export, Pretrained, TextCalibration, TextMethod},
    prelude::*,
};
use rand::{SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rstest::rstest;
use rstest_reuse::apply;

use super::{
    Scratch, assert_says,
    command::{assert_fails, printed, run},
    floats,
};
use crate::common::{device, recipe, slow_backends};

const MODELS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/owners/models");
const WINDOW: usize = 128;

/// One of the tiny models in the folder `source`, with Llama's tokenizer.
fn source(name: &str) -> (Scratch, Pretrained) {
    let scratch = Scratch::new();
    let tokenizer = ["tokenizer.json", "tokenizer_config.json"].map(|file| ("llama", file));
    for (model, file) in
        [(name, "config.json"), (name, "model.safetensors")].iter().chain(&tokenizer)
    {
        scratch.write(
            &format!("source/{file}"),
            fs::read(format!("{MODELS}/{model}/{file}")).unwrap(),
        );
    }
    let model = Pretrained::open(scratch.path("source")).unwrap();
    (scratch, model)
}

fn text(seed: u64) -> String {
    let words = ["the", "other", "sea", "winter", "is", "at", "and", "state", "tin", "there"];
    let mut random = StdRng::seed_from_u64(seed);
    (0..1200).map(|_| format!("{} ", words.choose(&mut random).unwrap())).collect()
}

fn calibrate(
    (scratch, model): &(Scratch, Pretrained),
    calibration: &TextCalibration<'_>,
    recipe: &Recipe,
    output: &str,
) -> burn_cubequant::Result<Saved> {
    let export = Export::new(model, scratch.path(output))?;
    calibration.quantize(&export, recipe, &device("flex"), |_| {})
}

/// Of a saved model from its source, on other text than the calibration's.
fn divergence((scratch, model): &(Scratch, Pretrained), output: &str) -> f32 {
    let (device, windows) = (device("flex"), model.tokenizer().unwrap().windows(&text(2), WINDOW));
    let tokens =
        Tensor::from_data(TensorData::new(windows.unwrap()[..2].concat(), [2, WINDOW]), &device);
    let [expected, actual] =
        [model, &Pretrained::open(scratch.path(output)).unwrap()].map(|file| {
            let model = file.load(WINDOW, &device).unwrap();
            log_softmax(model.logits(model.forward(tokens.clone(), Calls::Stock), Calls::Stock), 2)
        });
    (expected.clone().exp() * (expected - actual)).sum_dim(2).mean().into_scalar()
}

fn plain_divergence(source: &(Scratch, Pretrained), recipe: &Recipe) -> f32 {
    let export = Export::new(&source.1, source.0.path("plain.safetensors")).unwrap();
    export.save(&export.plan(recipe, &device("flex")).unwrap(), |_| {}).unwrap();
    divergence(source, "plain.safetensors")
}

/// At 8 bits, any mistake in a fold would be far larger than the rounding.
#[rstest]
#[case("llama-biased", "int8-g32", "out/")]
#[case("qwen2", "int8-g32", "out.safetensors")]
#[case("gemma3_text", "int8-g32", "out.safetensors")]
#[case("llama", "q8_0", "out.gguf")]
fn folds_keep_the_function(#[case] name: &str, #[case] scheme: &str, #[case] output: &str) {
    let (source, text) = (source(name), text(1));
    calibrate(&source, &TextCalibration::new(&text).windows(2), &recipe(scheme), output).unwrap();
    assert!(divergence(&source, output) < 2.0 * plain_divergence(&source, &recipe(scheme)));
    let file = Checkpoint::open(source.0.path(output)).unwrap();
    let norm = "model.layers.0.input_layernorm.weight";
    let saved = if output.ends_with("gguf") { "blk.0.attn_norm.weight" } else { norm };
    assert_ne!(floats(&file, saved), floats(source.1.weights(), norm));
    assert!(source.0.names().iter().all(|name| !name.contains("unfinished")));
}

#[test]
fn a_folder_gets_smaller_groups_where_the_scheme_s_do_not_divide_the_inputs() {
    let (source, text) = (source("llama"), text(1));
    let calibration = TextCalibration::new(&text).windows(1);
    let saved = calibrate(&source, &calibration, &recipe("uint4-g128"), "out/").unwrap();
    let note = "and 13 more are written as uint4-g32: 32 inputs are not whole groups of uint4-g128";
    assert!(saved.notes.iter().any(|said| said.ends_with(note)), "{:?}", saved.notes);
    let file = Checkpoint::open(source.0.path("out")).unwrap();
    let schemes = Vec::from_iter(file.tensors().filter_map(|tensor| tensor.scheme));
    assert_eq!(schemes, vec!["uint4-g32".parse::<Scheme>().unwrap(); 14]);
}

#[rstest]
fn each_method_beats_the_one_before(#[values("llama", "qwen3_moe-mixed")] name: &str) {
    let (source, text, recipe) = (source(name), text(1), recipe("uint4-g16"));
    let [gptq, yaqa] = [TextMethod::Gptq, TextMethod::Yaqa].map(|method| {
        let calibration = TextCalibration::new(&text).windows(8).method(method);
        calibrate(&source, &calibration, &recipe, "out.safetensors").unwrap();
        divergence(&source, "out.safetensors")
    });
    let plain = plain_divergence(&source, &recipe);
    assert!(yaqa < gptq && gptq < 0.8 * plain, "{yaqa} {gptq} {plain}");
}

#[apply(slow_backends)]
fn every_backend_calibrates(backend: &str) {
    let (source, text, recipe) = (source("qwen2"), text(1), recipe("uint4-g16"));
    let export = Export::new(&source.1, source.0.path("out.safetensors")).unwrap();
    let calibration = TextCalibration::new(&text).windows(4);
    calibration.quantize(&export, &recipe, &device(backend), |_| {}).unwrap();
    assert!(divergence(&source, "out.safetensors") < 0.7 * plain_divergence(&source, &recipe));
}

#[rstest]
#[case::rotated(3.9, "out.safetensors")]
#[case::gguf(5.2, "out.gguf")]
fn a_budget_is_kept_and_used(#[case] bits: f64, #[case] output: &str) {
    let (source, text) = (source("llama"), text(1));
    let calibration = TextCalibration::new(&text).windows(2).bits(bits);
    calibrate(&source, &calibration, &recipe("q4_0"), output).unwrap();
    let file = Checkpoint::open(source.0.path(output)).unwrap();
    let packed = Vec::from_iter(file.tensors().filter(|tensor| tensor.scheme.is_some()));
    let weights: usize = packed.iter().map(|tensor| tensor.shape[0] * tensor.shape[1]).sum();
    let spent =
        8.0 * packed.iter().map(|tensor| tensor.bytes).sum::<usize>() as f64 / weights as f64;
    assert!(packed.len() == 15 && (bits - 0.1..=bits).contains(&spent), "{spent}");
    let is_rotated = |name: &str| matches!(file.read(name).unwrap(), Stored::Transformed { .. });
    assert_eq!(packed.iter().any(|tensor| is_rotated(&tensor.name)), bits < 4.0);
    let even = recipe(if bits < 4.0 { "uint3-g32" } else { "q4_1" });
    assert!(divergence(&source, output) < plain_divergence(&source, &even));
}

/// Stops as a stage of this name starts, and gives the first stage that it came to.
fn interrupted(export: &Export, calibration: &TextCalibration<'_>, stop: &str) -> String {
    let mut first = None;
    let stopped = catch_unwind(AssertUnwindSafe(|| {
        calibration.quantize(export, &recipe("q4_0"), &device("flex"), |now| {
            first.get_or_insert(now.stage.to_owned());
            assert_ne!(now.stage, stop);
        })
    }));
    assert!(stopped.is_err(), "{stopped:?}");
    first.unwrap()
}

#[test]
fn an_interrupted_run_resumes_to_the_same_bytes() {
    let (source, text) = (source("llama"), text(1));
    let calibration = TextCalibration::new(&text).windows(2).bits(5.0);
    calibrate(&source, &calibration, &recipe("q4_0"), "whole.gguf").unwrap();
    let export = Export::new(&source.1, source.0.path("out.gguf")).unwrap();
    let stages = [
        "embedding the text",
        "forward, block 2 of 2",
        "measuring block 1 of 2",
        "rounding block 1 of 2",
        "rounding the embedding",
    ];
    for pair in stages.windows(2) {
        assert_eq!(interrupted(&export, &calibration, pair[1]), pair[0]);
    }
    calibrate(&source, &calibration, &recipe("q4_0"), "out.gguf").unwrap();
    assert_eq!(source.0.names(), ["out.gguf", "source", "whole.gguf"]);
    let [whole, resumed] = ["whole.gguf", "out.gguf"].map(|name| fs::read(source.0.path(name)));
    assert!(whole.unwrap() == resumed.unwrap());
}

#[test]
fn other_work_is_neither_resumed_nor_lost() {
    let (source, [text, other_text]) = (source("llama"), [text(1), text(3)]);
    let (scratch, calibration) = (&source.0, TextCalibration::new(&text).windows(1));
    let export = |model| Export::new(model, scratch.path("out.gguf")).unwrap();
    interrupted(&export(&source.1), &calibration, "the head");
    let before = scratch.files("out.gguf.unfinished");

    let (mut weights, mut norm) = (source.1.weights().clone(), Checkpoint::new());
    norm.insert("model.norm.weight", Stored::Plain([1f32; 32].into())).unwrap();
    weights.update(&norm).unwrap();
    let other_model = source.1.with_weights(weights).unwrap();
    for (model, calibration, scheme) in [
        (&other_model, calibration.clone(), "q4_0"),
        (&source.1, TextCalibration::new(&other_text).windows(1), "q4_0"),
        (&source.1, calibration.clone().windows(2), "q4_0"),
        (&source.1, calibration.clone().method(TextMethod::Gptq), "q4_0"),
        (&source.1, calibration.clone().bits(5.0), "q4_0"),
        (&source.1, calibration.clone(), "q5_0"),
    ] {
        let refused =
            calibration.quantize(&export(model), &recipe(scheme), &device("flex"), |_| {});
        assert_says(refused.unwrap_err(), &["out.gguf.unfinished", "--force"]);
    }
    assert!(scratch.files("out.gguf.unfinished") == before);
    let forced = export(&other_model).overwrite(true);
    assert_eq!(interrupted(&forced, &calibration, "the head"), "embedding the text");

    scratch.write("mine.gguf.unfinished/notes.txt", "mine");
    let export = Export::new(&source.1, scratch.path("mine.gguf")).unwrap().overwrite(true);
    let refused = calibration.quantize(&export, &recipe("q4_0"), &device("flex"), |_| {});
    assert_says(refused.unwrap_err(), &["mine.gguf.unfinished", "other files"]);
    assert_eq!(scratch.files("mine.gguf.unfinished").len(), 1);
}

#[test]
fn the_command_writes_each_format() {
    let (source, calibrate) = (source("llama"), "--calibrate text.txt --windows 1 --backend flex");
    source.0.write("text.txt", text(1));
    printed(&source.0, "dequantize source -o floats.gguf");
    for (input, choice, output) in [
        ("source", "--scheme q4_k_m", "a.gguf"),
        ("floats.gguf", "--scheme q5_0 --method gptq", "b.gguf"),
        ("source", "--bits 5", "c.safetensors"),
        ("source", "--scheme uint4-g32", "d/"),
    ] {
        printed(&source.0, &format!("quantize {input} {choice} {calibrate} -o {output}"));
        let plain = plain_divergence(&source, &recipe("uint4-g32"));
        assert!(divergence(&source, output) < plain, "{output}");
    }
}

#[test]
fn a_budget_leaves_a_folders_head_as_it_was_and_no_work_is_copied_there() {
    let (scratch, model) = &source("llama-biased");
    scratch.write("text.txt", text(1));
    let options = "--bits 3.5 --calibrate text.txt --windows 1 --backend flex";
    printed(scratch, &format!("quantize source {options} -o source/out/"));
    let (file, head) = (Checkpoint::open(scratch.path("source/out")).unwrap(), "lm_head.weight");
    assert_eq!(floats(&file, head), floats(model.weights(), head));
    assert_eq!(
        Vec::from_iter(scratch.files("source/out").into_keys()),
        ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    );
}

#[test]
fn a_budget_keeps_a_scheme_that_has_no_scales() {
    let (source, text, name) = (source("llama"), text(1), "model.layers.0.self_attn.k_proj.weight");
    let recipe = recipe("uint4-g32").with(name, Scheme::f16());
    let calibration = TextCalibration::new(&text).windows(1).bits(6.0);
    calibrate(&source, &calibration, &recipe, "out.safetensors").unwrap();
    let file = Checkpoint::open(source.0.path("out.safetensors")).unwrap();
    assert_eq!(file.info(name).unwrap().encoding, "f16");
}

#[test]
fn the_command_runs_steps_and_its_file_decodes_to_a_whole_folder() {
    let (scratch, _) = &source("llama");
    let name = "model.layers.0.mlp.up_proj.weight";
    let [plain, clipped, rotated] = ["", " --steps mse", " --steps hadamard,mse"].map(|steps| {
        printed(scratch, &format!("quantize source --scheme int3-g32{steps} -o q.safetensors"));
        floats(&Checkpoint::open(scratch.path("q.safetensors")).unwrap(), name)
    });
    assert!(plain != clipped && clipped != rotated);
    printed(scratch, "dequantize q.safetensors -o floats/");
    Pretrained::open(scratch.path("floats")).unwrap().tokenizer().unwrap();
}

#[test]
fn what_cannot_work_is_refused_before_any_is_done() {
    let (scratch, _) = &source("llama");
    scratch.write("text.txt", text(1));
    scratch.write("short.txt", "the sea");
    scratch.write("steps.toml", "default = 'q4_0'\nsteps = ['distill']");
    printed(scratch, "quantize source --scheme q8_0 -o packed.gguf");
    let before = scratch.names();
    for (arguments, expected) in [
        ("source --bits 4", "--calibrate"),
        ("source --bits 1 --calibrate text.txt", "the least that its schemes allow is 4.5"),
        ("source --bits NaN --calibrate text.txt", "a finite number"),
        ("source --bits 5 --method gptq --calibrate text.txt", "`yaqa`"),
        ("source --scheme q4_0 --calibrate short.txt", "under 128 tokens"),
        ("source --scheme q4_0 --calibrate absent.txt", "absent.txt"),
        ("source --scheme f16 --calibrate text.txt", "a scheme with scales"),
        ("source --scheme uint4-g32 --calibrate text.txt", "GGUF"),
        ("source --scheme q4_0 --steps hadamard", "`hadamard`"),
        ("source --scheme q4_k_m --uniform", "is a mix"),
        ("source --recipe steps.toml --calibrate text.txt", "`distill`"),
        ("source --recipe steps.toml", "`distill`"),
        ("packed.gguf --scheme q4_0 --calibrate text.txt", "dequantize"),
    ] {
        let arguments = format!("quantize {arguments} --backend flex -o out.gguf");
        assert_fails(run(scratch, &arguments), &[expected]);
        assert_eq!(scratch.names(), before);
    }
}
