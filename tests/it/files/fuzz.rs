//! Seeded damage to sound files. Each must be refused or read, and none may panic.
//!
//! `CUBEQUANT_FUZZ_ROUNDS` makes it longer.

use std::{fs, io::Cursor, panic::catch_unwind, path::Path};

use burn::{
    nn::{Linear, LinearConfig},
    tensor::FloatDType,
};
use burn_cubequant::{Checkpoint, Result, prelude::*};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};

use super::{Scratch, handmade::with_header, owners};
use crate::common::{device, random, recipe};

const SIZES: [u64; 14] =
    [0, 1, 2, 3, 4, 8, 16, 32, 256, 1 << 31, 1 << 32, 1 << 55, 1 << 63, u64::MAX];
const WORDS: &str = "F32 F16 BF16 I32 I64 U8 U32 I8 F8_E4M3 F4 BOOL group channel tensor block \
    gptq gptq_v2 awq mxfp4 nvfp4 int4 uint3-2x2 q4_k f16 binary-axis7 int8-g4294967296";

fn damage_bytes(file: &[u8], header: usize, rng: &mut StdRng) -> Vec<u8> {
    let mut file = file.to_vec();
    for _ in 0..rng.random_range(1..4) {
        let at = rng.random_range(0..header.min(file.len() - 8));
        match rng.random_range(0..3) {
            0 => file[at] = rng.random(),
            1 => file[at] = rng.random_range(0..42),
            _ => file[at..at + 8].copy_from_slice(&SIZES.choose(rng).unwrap().to_le_bytes()),
        }
    }
    file
}

/// Keeps the syntax, so that what lies behind the parser is reached.
fn damage_json(value: &mut Value, rng: &mut StdRng) {
    let goes_down = rng.random_bool(0.85);
    match value {
        Value::Object(fields) if !fields.is_empty() => {
            let key = fields.keys().nth(rng.random_range(0..fields.len())).unwrap().clone();
            if goes_down { damage_json(&mut fields[&key], rng) } else { _ = fields.remove(&key) }
        }
        Value::Array(items) if !items.is_empty() => {
            let at = rng.random_range(0..items.len());
            match rng.random_range(0..5) {
                0 => items.reverse(),
                1 => items.insert(at, json!(1)),
                2 => _ = items.remove(at),
                _ => damage_json(&mut items[at], rng),
            }
        }
        Value::String(text) => match serde_json::from_str(text) {
            Ok(mut inner @ Value::Object(_)) => {
                damage_json(&mut inner, rng);
                *text = inner.to_string();
            }
            _ => *text = Vec::from_iter(WORDS.split_whitespace()).choose(rng).unwrap().to_string(),
        },
        Value::Bool(flag) => *flag = !*flag,
        _ if goes_down => *value = json!(SIZES.choose(rng)),
        _ => *value = json!(-1),
    }
}

fn exercise(path: &Path) -> Result<()> {
    let (opened, read) = (Checkpoint::open(path), fs::read(path).ok());
    let read = read.map(|bytes| Checkpoint::from_reader(Cursor::new(bytes)));
    assert!(
        read.is_none_or(|read| read.is_ok() == opened.is_ok()),
        "only one of the two readers refused it"
    );
    let file = opened?;
    file.all_metadata().for_each(|(_, value)| _ = serde_json::to_string(value));
    let others = [
        file.clone().dequantize(FloatDType::F16),
        file.clone().quantize(&recipe("q4_0"), &device("flex")),
    ];
    for file in others.into_iter().flatten().chain([file]) {
        for tensor in file.tensors() {
            _ = file.read(&tensor.name);
            _ = file
                .decoder(&tensor.name)
                .map(|decoder| decoder.read(0..decoder.elements()).map(drop));
        }
    }
    Ok(())
}

/// Writes what `damage` gives to `target`, and calls `read`.
fn fuzz(
    rounds: u64,
    target: &Path,
    damage: impl Fn(&[u8], &mut StdRng) -> Vec<u8>,
    read: impl Fn() -> Result<()> + std::panic::RefUnwindSafe,
) -> [usize; 2] {
    let factor = std::env::var("CUBEQUANT_FUZZ_ROUNDS").map_or(1, |text| text.parse().unwrap());
    let (sound, mut counts) = (fs::read(target).unwrap(), [0, 0]);
    for seed in 0..rounds * factor {
        fs::write(target, damage(&sound, &mut StdRng::seed_from_u64(seed))).unwrap();
        let outcome = catch_unwind(&read).unwrap_or_else(|_| panic!("{target:?}, seed {seed}"));
        counts[usize::from(outcome.is_ok())] += 1;
    }
    fs::write(target, sound).unwrap();
    counts
}

fn damage_header(file: &[u8], rng: &mut StdRng) -> Vec<u8> {
    with_header(file, |header| match header.get_mut("__metadata__").filter(|_| rng.random()) {
        Some(metadata) => damage_json(metadata, rng),
        None => damage_json(header, rng),
    })
}

#[track_caller]
fn assert_both_happen([refused, read]: [usize; 2]) {
    assert!(refused > 0 && read > 0, "{refused} refused, {read} read");
}

#[test]
fn gguf_headers() {
    let scratch = Scratch::new();
    let path = &scratch.write("m.gguf", fs::read("tests/conformance/sample.gguf").unwrap());
    assert_both_happen(fuzz(
        1000,
        path,
        |file, rng| damage_bytes(file, 1536, rng),
        || exercise(path),
    ));
}

#[test]
fn our_own_files() {
    let scratch = Scratch::new();
    let path = &scratch.write("m.safetensors", fs::read(super::released::FIXTURE).unwrap());
    assert_both_happen(fuzz(1000, path, damage_header, || exercise(path)));
    let anywhere = |file: &[u8], rng: &mut StdRng| damage_bytes(file, usize::MAX, rng);
    assert_both_happen(fuzz(500, path, anywhere, || exercise(path)));
}

#[test]
fn files_with_transforms() {
    let (scratch, device) = (Scratch::new(), &device("flex"));
    let recipe = recipe("uint4-g8").step(Step::Hadamard(Default::default()));
    let recipe = recipe.step(Step::SmoothQuant(Default::default()));
    let data = Calibration::new([random(0, [4, 16], device)], Linear::qforward);
    let path = &scratch.path("m.safetensors");
    LinearConfig::new(16, 4)
        .init(device)
        .quantize_calibrated(&recipe, &data)
        .unwrap()
        .0
        .save_quantized(path)
        .unwrap();
    let load = || {
        exercise(path)?;
        let device = &crate::common::device("flex");
        let layer = LinearConfig::new(16, 4).init(device).load_quantized(path)?;
        assert_eq!(layer.qforward(random(0, [4, 16], device)).dims(), [4, 4]);
        Ok(())
    };
    assert_both_happen(fuzz(1000, path, damage_header, load));
}

#[test]
fn the_owners_checkpoints() {
    let settings = |file: &[u8], rng: &mut StdRng| {
        let mut config: Value = serde_json::from_slice(file).unwrap();
        let key =
            if config["quantization"].is_object() { "quantization" } else { "quantization_config" };
        damage_json(&mut config[key], rng);
        config.to_string().into()
    };
    let anywhere = |file: &[u8], rng: &mut StdRng| damage_bytes(file, usize::MAX, rng);
    let scratch = Scratch::of_owner("gguf-repacked");
    let path = &scratch.path("model.gguf");
    assert_both_happen(fuzz(200, path, anywhere, || exercise(path)));
    for name in
        owners::names().iter().filter(|name| !["ct-sharded", "gguf-repacked"].contains(&&name[..]))
    {
        let scratch = Scratch::of_owner(name);
        let (folder, weights) = (&scratch.path(""), &scratch.path("model.safetensors"));
        let counts = [
            fuzz(20, &scratch.path("config.json"), settings, || exercise(folder)),
            fuzz(20, weights, damage_header, || exercise(folder)),
            fuzz(10, weights, anywhere, || exercise(folder)),
        ];
        assert_both_happen([0, 1].map(|outcome| counts.iter().map(|counts| counts[outcome]).sum()));
    }
}

#[test]
fn recipes() {
    let scratch = Scratch::new();
    let path = &scratch.write("recipe.toml", super::recipes::TOML);
    let damage = |file: &[u8], rng: &mut StdRng| damage_bytes(file, usize::MAX, rng);
    assert_both_happen(fuzz(1000, path, damage, || Recipe::from_file(path).map(drop)));
}
