//! llama.cpp's mixes. The expected types are those that `llama-quantize` gives such a model.

use burn::{nn::LinearConfig, prelude::*};
use burn_cubequant::{Budget, Checkpoint, Mix, NameMap, Stored, cubequant::testing, prelude::*};

use crate::{
    common::{device, recipe},
    files::{Scratch, assert_says},
};

/// Sixteen blocks, in which four heads share each key. `ffn_down` has rows of 256.
fn model(width: usize, others: &[&str]) -> Checkpoint {
    let mut model = Checkpoint::new();
    let layers = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_down", "ffn_gate_inp"];
    // Not in the order of their blocks, which llama.cpp counts by.
    let blocks = (0..16).rev().flat_map(|block| layers.map(|layer| format!("blk.{block}.{layer}")));
    for name in blocks.chain(["token_embd"].iter().chain(others).map(|&name| name.into())) {
        let cols = if name.ends_with("down") { 256 } else { width };
        let values = TensorData::new(testing::random(0, 2 * cols), [2, cols]);
        model.insert(&format!("{name}.weight"), Stored::Plain(values)).unwrap();
    }
    model.set_metadata("general.architecture", "llama");
    model.set_metadata("llama.block_count", 16u32);
    model.set_metadata("llama.attention.head_count", 8u32);
    model.set_metadata("llama.attention.head_count_kv", 2u32);
    model
}

fn mixed(model: Checkpoint, mix: Mix) -> Checkpoint {
    let recipe = model.mix(mix).unwrap();
    Scratch::new().reopened(&model.quantize(&recipe, &device("flex")).unwrap(), "m.gguf")
}

fn named(name: &str) -> Mix {
    name.parse().unwrap()
}

fn kind(file: &Checkpoint, layer: &str) -> String {
    file.info(&format!("{layer}.weight")).unwrap().encoding
}

/// The digit in the name of this layer's type, in each block.
fn bits(file: &Checkpoint, layer: &str) -> String {
    let kinds = (0..16).map(|block| kind(file, &format!("blk.{block}.{layer}")));
    kinds.filter_map(|kind| kind.chars().find(char::is_ascii_digit)).collect()
}

#[test]
fn each_mix_has_llama_cpps_types_and_label() {
    for (name, label, values, downs, attention_output, embedding) in [
        ("q2_k", 10, "4444444444444444", "3333333333333333", "q3_k", "q2_k"),
        ("q2_k_s", 21, "4444444444444444", "4422222222222222", "q2_k", "q2_k"),
        ("q3_k_s", 11, "3333333333333333", "3333333333333333", "q3_k", "q3_k"),
        ("q3_k_m", 12, "5544444444444444", "5444444444444444", "q4_k", "q3_k"),
        ("q3_k_l", 13, "5555555555555555", "5555555555555555", "q5_k", "q3_k"),
        ("q4_k_s", 14, "5555444444444444", "5544444444444444", "q4_k", "q4_k"),
        ("Q4_K_M", 15, "6644644644644666", "6644644644644666", "q4_k", "q4_k"),
        ("q5_k_m", 17, "6655655655655666", "6655655655655666", "q5_k", "q5_k"),
        ("q4_0-mix", 2, "4444444444444444", "4444444444444444", "q4_0", "q4_0"),
        ("iq4_xs", 30, "5555555555555555", "5544444444444444", "iq4_xs", "iq4_xs"),
    ] {
        let file = mixed(model(256, &["output"]), named(name));
        assert_eq!([bits(&file, "attn_v"), bits(&file, "ffn_down")], [values, downs], "{name}");
        let others = ["blk.3.attn_output", "token_embd", "output", "blk.3.ffn_gate_inp"];
        let expected = [attention_output, embedding, "q6_k", "f32"];
        assert_eq!(others.map(|layer| kind(&file, layer)), expected, "{name}");
        assert_eq!(file.metadata("general.file_type").unwrap().as_integer(), Some(label), "{name}");
    }
}

#[test]
fn rows_that_blocks_do_not_divide_get_llama_cpps_fallbacks() {
    let layers = ["token_embd", "blk.0.attn_v", "blk.2.attn_v", "blk.2.ffn_down"];
    for (width, expected) in [
        (256, ["q6_k", "q6_k", "q4_k", "q4_k"]),
        (96, ["q8_0", "q8_0", "q5_0", "q4_k"]),
        (40, ["f16", "f16", "f16", "q4_k"]),
    ] {
        let file = mixed(model(width, &[]), named("q4_k_m"));
        assert_eq!(layers.map(|layer| kind(&file, layer)), expected);
        assert_eq!(file.metadata("general.file_type").unwrap().as_integer(), Some(15));
    }
}

#[test]
fn calibration_and_eight_experts_change_a_mix() {
    let file = mixed(model(256, &[]), named("q4_0").calibrated());
    assert_eq!(["blk.1.ffn_down", "blk.2.ffn_down"].map(|at| kind(&file, at)), ["q4_1", "q4_0"]);

    let mut mixture = model(256, &[]);
    mixture.set_metadata("llama.expert_count", 8u32);
    let file = mixed(mixture, named("q4_k_m"));
    let layers = ["blk.2.attn_q", "blk.2.attn_k", "blk.2.attn_v", "blk.2.attn_output"];
    assert_eq!(layers.map(|layer| kind(&file, layer)), ["q4_k", "q8_0", "q8_0", "q5_k"]);
}

#[test]
fn a_mix_needs_a_known_name_and_a_model() {
    assert_says("q4_k_x".parse::<Mix>().unwrap_err(), &["q4_k_x", "q4_k_m", "q4_0-mix"]);
    assert_says(Checkpoint::new().mix(named("q4_k_m")).unwrap_err(), &["a mix", "GGUF model"]);
}

#[test]
fn a_budget_for_gguf_is_written_as_it_was_chosen() {
    let device = device("flex");
    let layers = Vec::from(
        [256, 96, 40].map(|inputs| LinearConfig::new(inputs, 8).with_bias(false).init(&device)),
    );
    // The least is 2.625, 4.5 and 16 bits for the three, which is 4.45 in the mean.
    let budget = |bits| Budget::bits(bits).for_gguf().recipe(&layers, &recipe("q4_0"), None);
    assert_says(budget(4.4).unwrap_err(), &["4.449"]);
    let (packed, report) = layers.clone().quantize(&budget(4.5).unwrap()).unwrap();
    assert!(report.bits_per_weight() <= 4.5);
    let checkpoint = Checkpoint::from_model(&packed, &NameMap::new()).unwrap();
    let file = Scratch::new().reopened(&checkpoint, "m.gguf");
    assert_eq!([kind(&file, "0"), kind(&file, "2")], ["q2_k", "f16"]);
    assert!(["q4_0", "iq4_nl"].contains(&&kind(&file, "1")[..]));
}
