//! Calibrating one block at a time.

use std::sync::Mutex;

use burn::{
    module::Param,
    nn::{Embedding, Linear},
    prelude::*,
};
use burn_cubequant::{BlockCall, Descent, Fold, Gptq, Hadamard, prelude::*};
use rstest_reuse::apply;

use super::{
    Call, Net, WIDTH, bad_input::assert_refused, calibration, distance, heavy_tailed, inputs,
    linear,
};
use crate::common::{device, recipe, slow_backends, tensor, values};

const BLOCKS: [&str; 3] = ["blocks.0", "blocks.1", "head"];

fn batches(device: &Device) -> Vec<Tensor<2>> {
    (0..4).map(|seed| inputs(seed, [128, WIDTH], device) * 0.2).collect()
}

fn run(model: &Net, block: usize, hidden: Tensor<2>, call: Call) -> Tensor<2> {
    match model.blocks.get(block) {
        Some(block) => block.run(hidden, call),
        None => call(&model.head, hidden),
    }
}

fn by_blocks(names: &[&str], batches: Vec<Tensor<2>>, call: Call) -> Calibration<'static, Net> {
    let run = move |model: &Net, at: BlockCall, hidden| run(model, at.block, hidden, call);
    Calibration::by_blocks(names.iter().copied(), batches, run)
}

/// Either way, each layer sees the packed layers before it, and the float ones beside them.
#[test]
fn gptq_gives_what_it_does_on_the_whole_model() {
    let device = &device("flex");
    let gptq =
        |correction| recipe("uint3-g16").step(Step::Gptq(Gptq::default().correction(correction)));
    let transformed = gptq(0.5).step(Step::Hadamard(Hadamard::default())).step(Step::Awq);
    for recipe in [gptq(0.0), gptq(1.0), transformed] {
        let data = [
            by_blocks(&BLOCKS, batches(device), Linear::qforward),
            calibration(Linear::qforward, device),
        ];
        let [ours, whole] =
            data.map(|data| Net::new(device).quantize_calibrated(&recipe, &data).unwrap());
        assert_eq!(ours.1.bytes(), whole.1.bytes());
        let apart = distance(ours.0.head.weight.val(), whole.0.head.weight.val());
        assert!(apart < 1e-3, "{apart}");
    }
}

#[apply(slow_backends)]
fn stock_layers_gain_by_each_kind_of_step(backend: &str) {
    let device = &device(backend);
    let data = by_blocks(&BLOCKS, batches(device), Linear::forward);
    let error = |recipe| Net::new(device).quantize_calibrated(&recipe, &data).unwrap().0.error();
    let start = || recipe("uint3-g16-offset");
    let nearest = error(start());
    for recipe in [
        start().step(Step::Gptq(Gptq::default())),
        start().step(Step::Awq).fold(Fold::new("norm", &["gate", "up"])),
        start().step(Step::LearnedRounding(Descent::default().steps(30))),
    ] {
        let ours = error(recipe.clone());
        assert!(ours < 0.9 * nearest, "{recipe:?}: {ours} {nearest}");
    }
}

/// The first block rounds 0.6 up to 1, and one step leaves its output too large. The second is
/// exact on the same inputs, so it moves only if it aims at what the float blocks give.
#[test]
fn a_block_trains_toward_the_float_blocks_from_the_packed_ones() {
    let device = &device("flex");
    let model = [linear(tensor(&[1., 0.6], [1, 2], device)), linear(tensor(&[1.], [1, 1], device))];
    let run = |model: &[Linear; 2], at: BlockCall, hidden| model[at.block].forward(hidden);
    let data = Calibration::by_blocks(["0", "1"], [tensor(&[1., 1.], [1, 2], device)], run);
    let step = Step::Distill(Descent::default().steps(1).rate(10.0));
    let (model, _) = model.quantize_calibrated(&recipe("int2").step(step), &data).unwrap();
    for layer in model {
        assert!((values(layer.weight.val())[0] - (1.0 - 0.2 / 3.0)).abs() < 1e-6);
    }
}

#[test]
fn no_block_runs_again_once_the_next_has() {
    let (device, calls, stages) = (&device("flex"), Mutex::new(Vec::new()), Mutex::new(Vec::new()));
    let first = batches(device);
    let run = |model: &Net, at: BlockCall, hidden: Tensor<2>| {
        calls.lock().unwrap().push(at.block);
        assert!(at.block > 0 || distance(hidden.clone(), first[at.batch].clone()) == 0.0);
        run(model, at.block, hidden, Linear::forward)
    };
    let data = Calibration::by_blocks(BLOCKS, batches(device), run).on_progress(|now| {
        stages.lock().unwrap().push(format!("{} {}/{}", now.stage, now.done, now.total))
    });
    let recipe =
        recipe("int4").step(Step::Importance).step(Step::Distill(Descent::default().steps(2)));
    Net::new(device).quantize_calibrated(&recipe, &data).unwrap();
    calls.lock().unwrap().dedup();
    assert_eq!(*calls.lock().unwrap(), [0, 1, 2]);
    assert_eq!(*stages.lock().unwrap(), ["blocks 1/3", "blocks 2/3", "blocks 3/3"]);
}

#[test]
fn an_embedding_in_no_block_gets_the_steps_that_need_no_data() {
    let device = &device("flex");
    let table = Embedding { weight: Param::from_tensor(heavy_tailed([4, WIDTH], device)) };
    let model = (table, linear(heavy_tailed([4, WIDTH], device)));
    let run = |model: &(Embedding, Linear), _, hidden| model.1.qforward(hidden);
    let data = Calibration::by_blocks(["1"], batches(device), run);
    let decoded = |recipe| {
        values(model.clone().quantize_calibrated(&recipe, &data).unwrap().0.0.weight.val())
    };
    let clipped = recipe("int3").step(Step::Mse);
    let distilled = decoded(clipped.clone().step(Step::Distill(Descent::default().steps(2))));
    assert_eq!(distilled, decoded(clipped));
    assert_ne!(distilled, decoded(recipe("int3")));
}

#[test]
fn blocks_and_batches_that_are_wrong() {
    let device = &device("flex");
    let broken = vec![batches(device).remove(0) / 0.0];
    let unreached = "calibration: expected a batch that reaches it";
    for (names, batches, expected) in [
        (&BLOCKS[..2], batches(device), &format!("weight `head.weight`: {unreached}")[..]),
        (&[], batches(device), unreached),
        (&["blocks.1", "blocks.0", "head"], batches(device), "weight `blocks.1.gate.weight`"),
        (&["blocks.0", "blocks.1", "haed"], batches(device), "`haed` matches no weight"),
        (&BLOCKS, Vec::new(), "batches, got none"),
        (&BLOCKS, broken, "expected finite activations"),
    ] {
        let data = by_blocks(names, batches, Linear::qforward);
        assert_refused(recipe("int4").step(Step::Importance), Some(&data), expected);
    }
}
