//! Which layers a recipe picks, and what the report says of them.

use burn::{
    nn::{
        Embedding, EmbeddingConfig, Linear, LinearConfig,
        conv::{Conv1d, Conv1dConfig},
    },
    prelude::*,
};
use burn_cubequant::{BackendKind, Descent, Error, Gptq, Report, prelude::*};
use rstest::rstest;

use crate::common::{recipe, scheme, tensor};

#[derive(Module, Debug)]
struct Model {
    embedding: Embedding,
    stem: Conv1d,
    layers: Vec<Linear>,
    lm_head: Linear,
}

fn model() -> Model {
    let device = &BackendKind::best().device().unwrap();
    Model {
        embedding: EmbeddingConfig::new(10, 64).init(device),
        stem: Conv1dConfig::new(16, 4, 2).init(device),
        layers: (0..11).map(|_| LinearConfig::new(64, 8).init(device)).collect(),
        lm_head: LinearConfig::new(64, 10).init(device),
    }
}

#[rstest]
#[case(Recipe::none().with("lm_head", scheme("int8")), &["lm_head.weight"])]
#[case(Recipe::none().with("layers.1", scheme("int8")), &["layers.1.weight"])]
#[case(Recipe::none().with("layers.1*", scheme("int8")), &["layers.1.weight", "layers.10.weight"])]
#[case(Recipe::none().with(("*e*d*", LayerKind::Embedding), scheme("int8")), &["embedding.weight"])]
#[case(recipe("int8").skip(LayerKind::Linear), &["embedding.weight", "stem.weight"])]
#[case(recipe("int8").skip("*").with("layers.7.weight", scheme("f16")), &["layers.7.weight"])]
fn the_last_matching_rule_wins(#[case] recipe: Recipe, #[case] expected: &[&str]) {
    let (model, _) = model().quantize(&recipe).unwrap();
    assert_eq!(model.packed_usage().into_keys().collect::<Vec<_>>(), expected);
    assert_eq!(
        serde_json::from_str::<Recipe>(&serde_json::to_string(&recipe).unwrap()).unwrap(),
        recipe
    );
}

#[test]
fn a_rule_that_matches_nothing_suggests_near_names() {
    let rejected = model().quantize(&recipe("int8").skip("lm_haed")).unwrap_err();
    assert!(matches!(rejected.error, Error::UnmatchedRule { .. }));
    let start = "the rule for `lm_haed` matches no weight; the nearest are `lm_head.weight`, ";
    assert!(rejected.to_string().starts_with(start), "{rejected}");
    assert!(rejected.model.quantize(&recipe("int8").skip(("stem", LayerKind::Linear))).is_err());
}

#[rstest]
#[case(r#"{"default": "int8", "rule": []}"#, "unknown field `rule`")]
#[case(r#"{"default": "int9"}"#, "expected 1 to 8 or 16 bits, got 9")]
#[case(r#"{"default": "None", "rules": [{"pattern": "a"}]}"#, "missing field `scheme`")]
#[case(r#"{"default": "int4", "steps": ["gtpq"]}"#, "unknown variant `gtpq`")]
#[case(r#"{"default": "int4", "steps": [{"gptq": {"damp": 1}}]}"#, "unknown field `damp`")]
fn a_bad_recipe_names_its_fault(#[case] json: &str, #[case] message: &str) {
    let error = serde_json::from_str::<Recipe>(json).unwrap_err().to_string();
    assert!(error.contains(message), "{error}");
}

#[test]
fn a_steps_name_alone_gives_its_defaults() {
    let json = r#"{"default": "int4", "steps": ["awq", "gptq", "distill"]}"#;
    let steps = [Step::Awq, Step::Gptq(Gptq::default()), Step::Distill(Descent::default())];
    let expected = steps.into_iter().fold(recipe("int4"), Recipe::step);
    assert_eq!(serde_json::from_str::<Recipe>(json).unwrap(), expected);
}

#[test]
fn the_report_counts_real_bytes() {
    let recipe = recipe("int4-g32")
        .with("embedding", scheme("bf16"))
        .with("stem", scheme("uint8-channel"))
        .skip("lm_head");
    let (_, report) = model().quantize(&recipe).unwrap();
    let sizes = |index: usize| (report.weights[index].parameters, report.weights[index].bytes);
    let (embedding, stem, layer, head) = (640 * 2, 128 + 4 * 4 + 4, 512 / 2 + 16 * 2, 640 * 4);
    assert_eq!(
        [0, 1, 2, 13].map(sizes),
        [(640, embedding), (128, stem), (512, layer), (640, head)]
    );
    assert_eq!(report.weights[2].bits_per_weight, 4.5);
    let biases = 4 * (4 + 11 * 8 + 10);
    assert_eq!(report.bytes(), embedding + stem + 11 * layer + head + biases);
    assert_eq!(report.float_bytes(), 4 * model().num_params());
    let read: Report = serde_json::from_str(&serde_json::to_string(&report).unwrap()).unwrap();
    assert_eq!(read.to_string(), report.to_string());
}

#[test]
fn the_report_prints_as_a_table() {
    // The scale is 1, so each row loses 0.25 of a norm of about 7.004.
    let weight = tensor(&[7., -7., 0.25, 0.25], [2, 2], &BackendKind::best().device().unwrap());
    let model = Linear { weight: burn::module::Param::from_tensor(weight), bias: None };
    assert_eq!(
        model.quantize(&recipe("int4")).unwrap().1.to_string(),
        "weight            scheme  parameters  bytes before  bytes after   bits  error\n\
         weight            int4             4            16           12  24.00  3.57%\n\
         other parameters                                 0            0\n\
         total                                           16           12\n"
    );
}
