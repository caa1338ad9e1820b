//! Which layers a recipe picks, and what the report says of them.

use burn::{
    nn::{
        Embedding, EmbeddingConfig, Linear, LinearConfig,
        conv::{Conv1d, Conv1dConfig},
    },
    prelude::*,
};
use burn_cubequant::{BackendKind, Budget, Descent, Error, Gptq, Report, prelude::*};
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
    let json =
        r#"{"default": "int4-tensor", "uniform": true, "steps": ["awq", "gptq", "distill"]}"#;
    let steps = [
        Step::Awq(Default::default()),
        Step::Gptq(Gptq::default()),
        Step::Distill(Descent::default()),
    ];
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

fn schemes(recipe: &Recipe) -> [String; 4] {
    let (_, report) = model().quantize(recipe).unwrap();
    [0, 1, 2, 13].map(|row| report.weights[row].scheme.as_ref().unwrap().to_string())
}

/// The embedding, the thin convolution, a hidden layer, and the head, which has the embedding's shape.
#[rstest]
#[case(Recipe::new(scheme("uint4-g32")), ["int8-g32", "int8-channel", "uint4-g32", "int8-g32"])]
#[case(Recipe::new(scheme("q4_0")), ["q8_0", "q8_0", "q4_0", "q8_0"])]
#[case(Recipe::new(scheme("mxfp8")), ["int8-g32", "int8-channel", "mxfp8", "int8-g32"])]
#[case(Recipe::new(scheme("int8")), ["int8-g32", "int8-channel", "int8", "int8-g32"])]
#[case(Recipe::new(scheme("int8-channel")), ["int8-channel"; 4])]
#[case(Recipe::new(scheme("bf16")), ["bf16"; 4])]
#[case(Recipe::uniform(scheme("uint4-g32")), ["uint4-g32"; 4])]
#[case(Recipe::new(scheme("int8-g32")).with("*", scheme("int2-g16")), ["int2-g16"; 4])]
fn a_default_spares_fragile_layers_and_a_rule_is_an_order(
    #[case] recipe: Recipe,
    #[case] expected: [&str; 4],
) {
    assert_eq!(schemes(&recipe), expected);
}

#[rstest]
#[case("int4", "int4-g32")]
#[case("uint3-offset", "uint3-g32-offset")]
#[case("nf4", "nf4-g64")]
#[case("ternary", "ternary-g128")]
#[case("int4-tensor", "int4")]
#[case("int8", "int8")]
fn a_bare_name_under_8_bits_has_its_usual_groups(#[case] name: &str, #[case] expected: &str) {
    let written = serde_json::to_string(&Recipe::new(scheme(name))).unwrap();
    assert_eq!(schemes(&serde_json::from_str(&written).unwrap())[2], expected);
    assert_eq!(schemes(&Recipe::none().with("*", scheme(name)))[2], expected);
}

#[test]
fn the_report_says_what_was_spared_and_why() {
    let text = model().quantize(&Recipe::new(scheme("int4"))).unwrap().1.to_string();
    for line in [
        "an embedding or an output head needs more bits than the default's, so `int8-g32` went to `embedding.weight`, `lm_head.weight`",
        "a convolution of under 256 inputs an output needs more bits than the default's, so `int8-channel` went to `stem.weight`",
    ] {
        assert!(text.contains(line), "{text}");
    }
}

#[test]
fn a_default_follows_the_rule_for_a_weight_that_it_is_tied_to() {
    let embedding = model().embedding;
    let head = Linear { weight: embedding.weight.clone().map(Tensor::transpose), bias: None };
    let recipe = Recipe::new(scheme("int4")).with(LayerKind::Embedding, scheme("int4"));
    let (_, report) = (head, embedding).quantize(&recipe).unwrap();
    let [row] = &report.weights[..] else { panic!("{report}") };
    assert_eq!((row.scheme.clone(), row.tied.len()), (Some(scheme("int4-g32")), 1));
}

#[test]
fn a_budget_without_data_keeps_what_the_default_spares() {
    let chosen = Budget::bits(4.0).recipe(&model(), &Recipe::new(scheme("int4")), None).unwrap();
    let [embedding, stem, _, head] = schemes(&chosen);
    assert_eq!([embedding, stem, head], ["int8-g32", "int8-channel", "int8-g32"]);
}

#[rstest]
#[case("f16", 1e5)]
#[case("q4_0", -1e6)]
#[case("e2m1-g32-plain_e4m3", 3000.)]
fn a_weight_that_its_scheme_cannot_hold_is_refused(#[case] name: &str, #[case] value: f32) {
    let weight = tensor(&[1., value], [2, 1], &BackendKind::best().device().unwrap());
    let layer = Linear { weight: burn::module::Param::from_tensor(weight), bias: None };
    let message = layer.quantize(&recipe(name)).unwrap_err().to_string();
    assert!(message.starts_with("weight `weight`: expected values within"), "{message}");
    assert!(message.ends_with(&format!("got {value:e}")), "{message}");
}
