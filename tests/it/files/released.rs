//! Files as a release stored them. They are never written again, and must always open.
//!
//! Their weights lie on their schemes' grids, so the expected values come from arithmetic.

use burn::{
    nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, conv::Conv1dConfig},
    prelude::*,
};
use burn_cubequant::{Checkpoint, Descent, Fold, Gptq, Hadamard, SmoothQuant, prelude::*};
use rstest_reuse::apply;

use crate::common::{
    assert_close, backends, device, recipe, scheme, tensor, tuning_backends, values,
};

pub const FIXTURE: &str = "tests/fixtures/version-1.safetensors";
pub const EXTRAS: &str = "tests/fixtures/version-1-extras.safetensors";

#[apply(backends)]
fn a_file_of_version_1_loads(backend: &str) {
    let device = &device(backend);
    let table = EmbeddingConfig::new(3, 2).init(device);
    let linear = |inputs| LinearConfig::new(inputs, 1).init(device);
    let model = (table.clone(), table, linear(4), linear(32), linear(2));
    let model = model.load_quantized(FIXTURE).unwrap();
    assert_eq!(model.packed_usage().len(), 4);
    assert_eq!(values(model.1.weight.val()), [7., 1., -2., 14., 3.5, 0.5]);
    assert_eq!(values(model.2.weight.val()), [-1., 0., 2., 6.5]);
    assert_eq!(
        values(model.3.weight.val()),
        Vec::from_iter((96..128).map(|code| code as f32 / 2.))
    );
    // The input's range is 0 to 255, so 0.6 rounds to 1 and 300 is clipped.
    let output = model.4.qforward(tensor(&[0.6, 300.], [1, 2], device));
    assert_eq!(values(output), [127. - 255. + 0.25]);

    let file = Checkpoint::open(FIXTURE).unwrap();
    assert_eq!(file.info("1.weight").unwrap().tied_to.as_deref(), Some("0.weight"));
    assert_eq!(file.metadata("layers"), Some(&5u32.into()));
    // Version 1 spared no layer, so its recipe would otherwise give the table 8 bits.
    let stored = serde_json::to_value(file.recipe().unwrap()).unwrap();
    assert_eq!((&stored["default"], &stored["uniform"]), (&"int4-channel".into(), &true.into()));
}

#[apply(tuning_backends)]
fn the_optional_parts_of_version_1_load(backend: &str) {
    let device = &device(backend);
    let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).with_bias(false).init(device);
    let conv = Conv1dConfig::new(2, 1, 2).with_bias(false).init(device);
    let model = (conv, linear(2, 2), linear(2, 1), linear(4, 1), linear(4, 1), linear(16, 1));
    let (conv, adapted, clipped, reordered, rotated, two_level) =
        model.load_quantized(EXTRAS).unwrap();
    assert_eq!(values(conv.weight.val()), [7., 1., -2., 3.]);
    // [[7, 1], [-2, 3]], and twice the outer product of [1, 2] and [3, 4].
    assert_eq!(values(adapted.weight.val()), [13., 9., 10., 19.]);
    // Codes 0 to 3 in two groups, with scales 1 and 2 and offsets -1 and 10, for columns 2, 0, 3 and 1.
    assert_eq!(values(reordered.weight.val()), [0., 16., -1., 14.]);
    // [2, 0, 0, 4] in a basis of side 4, for inputs that are divided by [1, 2, 4, 0.5].
    assert_close(rotated.weight.val(), tensor(&[3., -0.5, -0.25, 6.], [4, 1], device));
    // Each E2M1 code, with a scale of 2 and an outer scale of a quarter.
    let halves = [0., 0.25, 0.5, 0.75, 1., 1.5, 2., 3.];
    assert_eq!(values(two_level.weight.val()), [halves, halves.map(|half| -half)].concat());

    // The weight is [127, -1]. The input's scale has learned to go from 1 to 3, so 4 rounds to 3.
    // The output's histogram reaches from -255 to 254, in steps of about 2.
    let output = values(clipped.qforward(tensor(&[4., 201., 0., 600.], [2, 2], device)));
    assert!((output[0] - 180.).abs() < 1.5 && (output[1] + 255.).abs() < 1.5, "{output:?}");
}

/// A table, and a layer with a square weight, for files of version 2.
fn table_and_layer(device: &Device) -> (Embedding, Linear) {
    let layer = LinearConfig::new(32, 32).with_bias(false).init(device);
    (EmbeddingConfig::new(1, 32).init(device), layer)
}

/// Its rows and its columns all reach 7, and it is not its own transpose.
fn square() -> Vec<f32> {
    Vec::from_iter((0..32 * 32).map(|at| ((at / 32 + 2 * (at % 32)) % 15 - 7) as f32))
}

#[apply(tuning_backends)]
fn files_of_version_2_load(backend: &str) {
    // From a model, from a file of Burn's store, and the first of these decoded.
    for (name, packed) in [("", 2), ("-from-burn", 1), ("-decoded", 0)] {
        let path = format!("tests/fixtures/version-2{name}.safetensors");
        let model = table_and_layer(&device(backend)).load_quantized(&path).unwrap();
        assert_eq!(model.packed_usage().len(), packed, "{path}");
        assert_eq!(values(model.0.weight.val()), Vec::from_iter((96u8..128).map(f32::from)));
        assert_eq!(values(model.1.weight.val()), square(), "{path}");
    }
    let file = Checkpoint::open("tests/fixtures/version-2.safetensors").unwrap();
    assert_eq!(file.recipe(), Some(&Recipe::new(scheme("int4"))));
    let schemes = Vec::from_iter(file.tensors().map(|tensor| tensor.encoding));
    assert_eq!(schemes, ["int8-g32", "int4-g32"]);
}

#[cfg(feature = "autodiff")]
#[test]
fn a_record_of_a_model_in_training_loads() {
    use burn::{store::ModuleRecord, tensor::Bytes};

    let recipe = recipe("int4").learn(Learned::Clipping);
    let layer = LinearConfig::new(2, 1).with_bias(false).init(&device("flex").autodiff());
    let bytes = Bytes::from_bytes_vec(std::fs::read("tests/fixtures/version-1-qat.bpk").unwrap());
    let layer =
        layer.prepare_qat(&recipe).unwrap().load_record(ModuleRecord::from_bytes(bytes).unwrap());
    // The floats are [7, 2.6], and the scale has learned to go from 1 to 3.
    assert_close(layer.weight.val(), tensor(&[6., 3.], [2, 1], &layer.devices()[0]));
}

#[test]
fn a_manifests_recipe_keeps_its_spelling() {
    let json = r#"{
        "default": "int4-g32",
        "inputs": [{ "pattern": "*", "quantization": { "scheme": "uint8", "observer": { "percentile": 99.0 }, "learn": "clipping", "start_after": 1, "freeze_after": 2 } }],
        "learn": "scale_and_origin",
        "start_after": 3,
        "steps": [
            { "hadamard": { "side": 64, "folds": [{ "into": "a", "layers": ["b"] }] } },
            "awq", { "smooth_quant": { "strength": 0.25 } }, "mse", "importance", "hqq",
            { "gptq": { "damping": 0.5, "act_order": false, "correction": 0.25 } },
            { "learned_rounding": { "steps": 4, "batches": 2, "rate": 0.5 } },
            { "distill": { "steps": 4, "batches": 2, "rate": 0.5 } }
        ],
        "folds": [{ "into": "a", "layers": ["b"] }],
        "folded_only": true
    }"#;
    let (fold, descent) =
        (Fold::new("a", &["b"]), Descent::default().steps(4).batches(2).rate(0.5));
    let steps = [
        Step::Hadamard(Hadamard::default().block_size(64).folds(vec![fold.clone()])),
        Step::Awq(Default::default()),
        Step::SmoothQuant(SmoothQuant::default().strength(0.25)),
        Step::Mse(Default::default()),
        Step::Importance(Default::default()),
        Step::Hqq(Default::default()),
        Step::Gptq(Gptq::default().damping(0.5).act_order(false).correction(0.25)),
        Step::LearnedRounding(descent.clone()),
        Step::Distill(descent),
    ];
    let observed = ActivationQuant::observed(scheme("uint8"), Observer::Percentile(99.0));
    let expected = (steps.into_iter().fold(Recipe::new(scheme("int4-g32")), Recipe::step))
        .inputs("*", observed.learn(Learned::Clipping).start_after(1).freeze_after(2))
        .learn(Learned::ScaleAndZeroPoint)
        .start_after(3)
        .fold(fold)
        .folded_only();
    assert_eq!(serde_json::from_str::<Recipe>(json).unwrap(), expected);
}
