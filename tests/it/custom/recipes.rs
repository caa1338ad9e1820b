//! What a recipe declares, and what a user is told of the parameters that it leaves out.

use burn::{
    module::Param,
    nn::{Linear, LinearConfig},
    prelude::*,
};
use burn_cubequant::{Error, prelude::*};

use super::{Bare, WIDTH, param};
use crate::common::{recipe, scheme};

fn refusal(recipe: &Recipe) -> Error {
    Bare::new(0, &Device::flex()).quantize(recipe).unwrap_err().error
}

#[test]
fn a_model_in_which_nothing_is_packed_is_an_error_that_names_its_parameters() {
    let error = refusal(&recipe("int8"));
    assert!(error.to_string().contains("`Recipe::weight`"), "{error}");
    let Error::NothingQuantized { undeclared, .. } = error else { panic!("{error}") };
    assert_eq!(undeclared, ["up", "down", "stack", "table"]);

    let layer = || LinearConfig::new(4, 4).init(&Device::flex());
    for recipe in [Recipe::none(), recipe("int8").skip("weight")] {
        assert!(matches!(
            layer().quantize(&recipe).unwrap_err().error,
            Error::NothingQuantized { .. }
        ));
        assert!(layer().prepare_qat(&recipe).is_err());
    }
}

#[test]
fn a_recipe_for_activations_alone_is_no_error() {
    let (device, settings) = (&Device::flex(), ActivationQuant::dynamic(scheme("int8")));
    let layer = || LinearConfig::new(4, 4).init(device);
    layer().quantize(&Recipe::none().inputs("weight", settings.clone())).unwrap();
    (layer(), settings.init(device).unwrap()).quantize(&Recipe::none()).unwrap();
}

#[test]
fn a_rule_for_an_undeclared_parameter_says_how_to_declare_it() {
    let error = refusal(&Recipe::none().with("down", scheme("int8")));
    assert!(matches!(&error, Error::Undeclared { name, .. } if name == "down"), "{error}");
    let skips = recipe("int8").weight("up", Role::InputsFirst).skip("down");
    assert_eq!(Bare::new(0, &Device::flex()).quantize(&skips).unwrap().1.weights.len(), 1);
}

#[test]
fn a_declaration_must_match_and_suit_a_parameter() {
    let error = refusal(&recipe("int8").weight("dwon", Role::Table));
    assert!(matches!(&error, Error::UnmatchedRule { nearest, .. } if nearest[0] == "down"));
    let message = refusal(&recipe("int8").weight("up", Role::Experts)).to_string();
    assert!(message.contains("`up`") && message.contains("[32, 64]"), "{message}");
    let vector = Weight::new(param(0, [8], &Device::flex()), Role::Table);
    assert!(matches!(vector.quantize(&recipe("int8")).unwrap_err().error, Error::Weight { .. }));
}

#[derive(Module, Debug)]
struct Mixture {
    chooser: Linear,
    shared: Linear,
    stack: Param<Tensor<3>>,
}

fn mixture() -> Mixture {
    let device = &Device::flex();
    let [chooser, shared] = [8, 16].map(|outputs| LinearConfig::new(WIDTH, outputs).init(device));
    Mixture { chooser, shared, stack: param(0, [8, 16, WIDTH], device) }
}

#[test]
fn the_report_names_large_parameters_that_stay_in_floats() {
    let (_, report) = mixture().quantize(&recipe("int8")).unwrap();
    let left = Vec::from_iter(report.left_in_floats.iter().map(|row| (&row.name[..], row.bytes)));
    assert_eq!(left, [("stack", 8 * 16 * WIDTH * 4)]);
    assert!(report.to_string().contains("stack"));
}

#[test]
fn a_default_spares_the_router_and_a_declaration_leaves_stock_layers_alone() {
    let recipe = Recipe::new(scheme("int4-g32")).weight("*", Role::Experts);
    let (_, report) = mixture().quantize(&recipe).unwrap();
    let rows =
        Vec::from_iter(report.weights.into_iter().map(|row| (row.kind, row.scheme.unwrap())));
    let expected = [
        (LayerKind::Linear, scheme("int8-g32")),
        (LayerKind::Linear, scheme("int4-g32")),
        (LayerKind::Experts, scheme("int4-g32")),
    ];
    assert_eq!(rows, expected);
}

#[test]
fn a_recipe_file_declares_weights() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("recipe.toml");
    let text = r#"
        default = "int8"
        weights = [{ pattern = "up", role = "inputs_first" }, { pattern = "stack", role = "experts" }]
        rules = [{ kind = "experts", scheme = "q4_0" }]
    "#;
    std::fs::write(&path, text).unwrap();
    let recipe = Recipe::new(scheme("int8")).weight("up", Role::InputsFirst);
    let recipe = recipe.weight("stack", Role::Experts).with(LayerKind::Experts, scheme("q4_0"));
    assert_eq!(Recipe::from_file(path).unwrap(), recipe);
}
