//! Each architecture and option gives transformers' logits, however it is run.

use burn::tensor::activation::log_softmax;
use burn_cubequant::{
    llm::{Runner, perplexity},
    prelude::*,
};
use rstest::rstest;
use rstest_reuse::apply;

use super::*;
use crate::common::{device, recipe, slow_backends};

const MODELS: [&str; 8] = [
    "llama",
    "llama-biased",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_moe-mixed",
    "gemma3_text",
];

/// Logits are of about 1.5. The cache rounds keys and values to `f16`.
const IN_F32: f32 = 2e-4;
const CACHED: f32 = 2e-2;

/// Runs the stock layers, then a prompt and single tokens through the cache.
#[track_caller]
fn assert_gives(model: Model, expected: &[f32], tolerance: f32, case: &str) {
    const PROMPT: usize = TOKENS - 4;
    assert_within(tolerance, &whole_logits(&model, Calls::Explicit), expected, case);
    let (mut generator, tokens) = (generator(model), tokens());
    let steps = [&tokens[..PROMPT]].into_iter().chain(tokens[PROMPT..].chunks(1));
    let cached = steps.flat_map(|step| generator.logits(step).unwrap().into_iter().take(KEPT));
    assert_within(CACHED, &Vec::from_iter(cached), &expected[(PROMPT - 1) * KEPT..], case);
}

#[test]
fn each_architecture_equals_transformers() {
    for name in MODELS {
        let (model, logits) =
            (open(name).load(TOKENS, &Device::flex()).unwrap(), expected(name, "logits"));
        assert_within(IN_F32, &whole_logits(&model, Calls::Stock), &logits, name);
        assert_gives(model, &logits, IN_F32, name);
    }
}

#[test]
fn each_rope_scaling_and_older_config_equals_transformers() {
    for name in ["llama", "qwen2", "gemma3_text"] {
        for (variant, config) in json_file(&format!("{name}/variants.json")).as_object().unwrap() {
            let folder = edited(name, "config.json", config);
            let model = Pretrained::open(folder.path()).unwrap().load(TOKENS, &Device::flex());
            assert_gives(model.unwrap(), &expected(name, variant), IN_F32, variant);
        }
    }
}

#[test]
fn files_of_the_llama_cpp_converter_equal_transformers() {
    for name in ["llama", "qwen3_moe", "gemma3_text"] {
        let model = open(&format!("{name}/model.gguf")).load(TOKENS, &Device::flex()).unwrap();
        assert_gives(model, &expected(name, "gguf"), IN_F32, name);
    }
}

#[test]
fn one_block_at_a_time_equals_transformers_and_has_gradients() {
    let device = &Device::flex().autodiff();
    for name in ["llama", "qwen3_moe-mixed", "gemma3_text"] {
        let pretrained = open(name);
        let ends = pretrained.load_ends(TOKENS, device).unwrap();
        let input = ends.embed(token_tensor(device), Calls::Explicit).detach().require_grad();
        let hidden = (0..pretrained.config().blocks).fold(input.clone(), |hidden, index| {
            pretrained.load_block(index, TOKENS, device).unwrap().forward(hidden, Calls::Explicit)
        });
        let logits = ends.logits(ends.norm.forward(hidden), Calls::Explicit).narrow(2, 0, KEPT);
        assert_within(IN_F32, &values(logits.clone()), &expected(name, "logits"), name);
        let gradient = values(input.grad(&logits.sum().backward()).unwrap());
        assert!(gradient.iter().all(|value| value.is_normal()), "{name}");
    }
}

/// The decoded weights in a float model are the oracle, which the tests above hold to transformers.
#[apply(slow_backends)]
fn a_packed_file_opens_by_itself_and_runs_packed(#[case] backend: &str) {
    let (device, folder) = (&device(backend), tempfile::tempdir().unwrap());
    for name in ["llama", "llama/model.gguf", "qwen2", "qwen3_moe", "gemma3_text"] {
        let (source, path) =
            (open(name), folder.path().join(name.replace('/', "-") + ".safetensors"));
        let floats = source.load(TOKENS, &Device::flex()).unwrap();
        let mut file = source.checkpoint(&floats.quantize(&recipe("int8-g16")).unwrap().0).unwrap();
        source.describe(&mut file).unwrap();
        file.save(&path).unwrap();

        let decoded = Pretrained::new(file.dequantize(burn::tensor::FloatDType::F32).unwrap());
        let decoded = decoded.unwrap().load(TOKENS, &Device::flex()).unwrap();
        let logits = whole_logits(&decoded, Calls::Stock);
        if name != "qwen3_moe" {
            // A small error can send a token to other experts.
            let original = expected(name.trim_end_matches("/model.gguf"), "logits");
            assert_within(0.4, &logits, &original, name);
        }
        let model = Pretrained::open(&path).unwrap().load(TOKENS, device).unwrap();
        let model = model.set_exact_matmul(true);
        assert_gives(model.clone(), &logits, if backend == "flex" { IN_F32 } else { CACHED }, name);
        let usage = model.packed_usage();
        assert!(usage.len() >= 15 && usage.values().all(|usage| usage.decoded == 0), "{usage:?}");
    }
}

#[test]
fn folds_keep_the_logits() {
    let device = &Device::flex();
    for name in ["llama-biased", "qwen3_moe-mixed", "gemma3_text"] {
        let model = open(name).load(TOKENS, device).unwrap();
        let before = values(model.layers[0].attention_norm.gamma.val());
        let scaled = recipe("int16-g16").step(Step::SmoothQuant).folded_only();
        let scaled = model.folds().into_iter().fold(scaled, Recipe::fold);
        let run = |model: &Model, tokens| {
            model.logits(model.forward(tokens, Calls::Explicit), Calls::Explicit)
        };
        let calibration = Calibration::new([token_tensor(device)], run);
        let model = model.quantize_calibrated(&scaled, &calibration).unwrap().0;
        assert_ne!(values(model.layers[0].attention_norm.gamma.val()), before, "{name}");
        let logits = whole_logits(&model.set_exact_matmul(true), Calls::Explicit);
        assert_within(CACHED, &logits, &expected(name, "logits"), name);
    }
}

#[test]
fn greedy_steps_follow_the_logits_and_a_refused_prompt_changes_nothing() {
    let model = open("llama").load(TOKENS, &Device::flex()).unwrap();
    let (mut generator, mut text) = (generator(model.clone()), vec![1, 300, 270]);
    assert_says(generator.step(), "at least one token");
    assert_says(generator.prompt(&[5, 320]), "one of the model's 320, got 320");
    assert_says(generator.prompt(&[5; TOKENS + 1]), "the cache is full");
    text.push(generator.prompt(&text).unwrap());
    text.push(generator.step().unwrap());
    let tokens = Tensor::<1, Int>::from_data(&text[..4], &Device::flex()).unsqueeze();
    let logits = model.logits(model.forward(tokens, Calls::Stock), Calls::Stock);
    assert_eq!(logits.argmax(2).try_into_vec_as::<u32>().unwrap()[2..], text[3..]);
}

#[rstest]
fn perplexity_and_divergence_are_the_sums_of_their_definitions(#[values(0, 12)] first: usize) {
    let device = &Device::flex();
    let models = ["llama", "mistral"].map(|name| open(name).load(TOKENS, device).unwrap());
    let [own, other] = models.each_ref().map(|model| {
        let hidden = model.forward(token_tensor(device), Calls::Stock);
        values(log_softmax(model.logits(hidden, Calls::Stock), 2))
    });
    let mut sums = [0f32; 4];
    for position in first..TOKENS - 1 {
        let [own, other] = [&own, &other].map(|all| &all[position * 320..][..320]);
        let best = |row: &[f32]| (0..320).max_by(|&a, &b| row[a].total_cmp(&row[b]));
        let next = tokens()[position + 1] as usize;
        let kl = other.iter().zip(own).map(|(p, q)| p.exp() * (p - q)).sum();
        let row = [-own[next], -other[next], kl, f32::from(best(own) == best(other))];
        sums.iter_mut()
            .zip(row)
            .for_each(|(sum, value)| *sum += value / (TOKENS - 1 - first) as f32);
    }
    let (mut cached, reference) =
        (generator(models[0].clone()), Runner::Whole(&models[1], Calls::Stock));
    let windows = [tokens(), tokens()];
    let quality = perplexity(Runner::Cached(&mut cached), Some(reference), &windows, first, drop);
    let quality = quality.unwrap();
    let against = quality.against.unwrap();
    let measured = [
        quality.perplexity.mean.ln(),
        against.perplexity.mean.ln(),
        against.kl.mean,
        against.top1.mean,
    ];
    assert_eq!(quality.tokens, 2 * (TOKENS - 1 - first));
    assert_within(2e-3, &measured.map(|mean| mean as f32), &sums, "the means");
    assert_says(perplexity(Runner::Cached(&mut cached), None, &[], 0, drop), "a token to score");
}
