//! Declared weights stay packed through files, and keep their names in Burn's records.

use std::path::PathBuf;

use burn::{
    prelude::*,
    store::{ModuleSnapshot, SafetensorsStore},
    tensor::FloatDType,
};
use burn_cubequant::{Checkpoint, Error, NameMap, Stored, prelude::*};
use rstest::rstest;
use rstest_reuse::apply;
use tempfile::TempDir;

use super::{Bare, param, rounded};
use crate::common::{assert_close, backends, device, random, recipe, scheme, values};

fn scratch(name: &str) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    (folder, path)
}

#[test]
fn a_weight_has_its_parameter_s_name_in_records() {
    let (device, (_folder, path)) = (&Device::flex(), scratch("floats.safetensors"));
    let (floats, fresh) = (Bare::new(0, device), || Bare::new(50, device));
    let loaded = fresh().declared().try_load_record(floats.clone().into_record()).unwrap();
    loaded.save_into(&mut SafetensorsStore::from_file(&path)).unwrap();
    let mut stored = fresh();
    stored.load_from(&mut SafetensorsStore::from_file(&path)).unwrap();
    assert_eq!(stored.values(), floats.values());
    assert_eq!(loaded.quantize(&recipe("int8")).unwrap().1.weights.len(), 4);
}

#[apply(backends)]
fn a_saved_model_loads_packed_whoever_declared_its_weights(backend: &str) {
    let (device, (_folder, path)) = (&device(backend), scratch("model.safetensors"));
    let floats = Bare::new(0, &Device::flex());
    let expected = floats.rounded("uint4-g16");
    floats.quantize(&Bare::declare(recipe("uint4-g16"))).unwrap().0.save_quantized(&path).unwrap();
    let bare = Bare::new(50, device).load_quantized(&path).unwrap();
    bare.save_quantized(&path).unwrap();
    for model in [bare, Bare::new(50, device).declared().load_quantized(&path).unwrap().bare()] {
        assert_close(model.run(), expected.run());
        assert!(model.never_decoded(), "{:?}", model.packed_usage());
        assert_eq!(model.values(), expected.values());
    }
}

/// A file of Burn's store needs the recipe's declarations, and ours has the model's.
#[rstest]
fn a_file_is_quantized_as_its_model_would_be(
    #[values("uint4-g16", "int4-channel")] name: &str,
    #[values(false, true)] is_from_store: bool,
) {
    let (device, (folder, path)) = (&Device::flex(), scratch("floats.safetensors"));
    let (floats, packed) = (Bare::new(0, device), folder.path().join("packed.safetensors"));
    let recipe = if is_from_store {
        floats.save_into(&mut SafetensorsStore::from_file(&path)).unwrap();
        Bare::declare(recipe(name))
    } else {
        floats.clone().declared().save_quantized(&path).unwrap();
        recipe(name)
    };
    Checkpoint::open(&path).unwrap().quantize(&recipe, device).unwrap().save(&packed).unwrap();
    let model = Bare::new(50, device).load_quantized(&packed).unwrap();
    model.run();
    assert!(model.never_decoded(), "{:?}", model.packed_usage());
    assert_eq!(model.values(), floats.rounded(name).values());

    Checkpoint::open(&packed).unwrap().dequantize(FloatDType::F32).unwrap().save(&path).unwrap();
    let mut decoded = Bare::new(50, device);
    decoded.load_from(&mut SafetensorsStore::from_file(&path)).unwrap();
    assert_eq!(decoded.values(), model.values());
}

#[derive(Module, Debug)]
struct Mixture {
    up_exps: burn::module::Param<Tensor<3>>,
}

#[test]
fn gguf_s_experts_load_packed_and_save_to_the_same_blocks() {
    const SHAPE: [usize; 3] = [3, 2, 256];
    let (device, (folder, path)) = (&Device::flex(), scratch("experts.gguf"));
    let (floats, mut file) = (random(0, SHAPE, device), Checkpoint::new());
    file.insert("up_exps", Stored::Plain(floats.to_data())).unwrap();
    let recipe = Recipe::none().with(LayerKind::Experts, scheme("q4_K"));
    file.quantize(&recipe, device).unwrap().save(&path).unwrap();

    let model = Mixture { up_exps: param(1, SHAPE, device) }.load_quantized(&path).unwrap();
    assert_eq!(model.packed_usage().len(), 1);
    assert_eq!(values(model.up_exps.val()), values(rounded(floats, "q4_K")));
    let again = folder.path().join("again.gguf");
    model.save_quantized(&again).unwrap();
    // Each file ends with its six blocks of 144 bytes.
    let [first, second] = [path, again].map(|path| std::fs::read(path).unwrap());
    assert!(second.ends_with(&first[first.len() - 6 * 144..]));
}

/// A matrix for each expert, under the numbers given. An odd height leaves scales sharing words.
fn numbered(numbers: impl IntoIterator<Item = u64>) -> Checkpoint {
    let mut file = Checkpoint::new();
    for number in numbers {
        let matrix = random(number, [3, 256], &Device::flex()).into_data();
        file.insert(&format!("mlp.experts.{number}.up.weight"), Stored::Plain(matrix)).unwrap();
    }
    file
}

#[rstest]
fn numbered_matrices_stack_with_their_own_codes(
    #[values("none", "uint3-g32", "q4_K", "int8-channel", "e4m3-tensor", "mxfp4", "bf16")]
    name: &str,
) {
    let (device, (_folder, path)) = (&Device::flex(), scratch("stacked.safetensors"));
    // Files sort names as text, so 10 comes before 2.
    let file = numbered([0, 1, 10].into_iter().chain(2..10));
    let file = if name == "none" { file } else { file.quantize(&recipe(name), device).unwrap() };
    file.stacked("experts").unwrap().save(&path).unwrap();

    let names = NameMap::new().rename("up_exps", "mlp.experts.up.weight");
    let fresh = Mixture { up_exps: param(50, [11, 3, 256], device) };
    let model = Checkpoint::open(path).unwrap().load(fresh, &names).unwrap();
    assert_eq!(model.packed_usage().len(), usize::from(name != "none"));
    let expected = (0..11).map(|number| random(number, [3, 256], device));
    let expected =
        expected.map(|matrix| if name == "none" { matrix } else { rounded(matrix, name) });
    assert_eq!(values(model.up_exps.val()), Vec::from_iter(expected.flat_map(values)));
}

#[test]
fn matrices_that_cannot_stack_are_refused() {
    let refusal = |file: Checkpoint| file.stacked("experts").unwrap_err();
    let gap = refusal(numbered([0, 2]));
    assert!(matches!(gap, Error::MissingTensor { name, .. } if name == "mlp.experts.1.up.weight"));
    assert!(matches!(numbered([0]).stacked("layers"), Err(Error::UnmatchedRule { .. })));
    for recipe in [recipe("int4-g16-e4m3"), recipe("int8").skip("experts.1")] {
        let file = numbered([0, 1]).quantize(&recipe, &Device::flex()).unwrap();
        assert!(matches!(refusal(file), Error::Tensor { .. }));
    }
}
