//! Burn's records and stores.

use burn::{
    module::{Lora, ModuleMapper, Param, ParamGroup},
    nn::{LinearConfig, LinearLayout},
    prelude::*,
    store::{ModuleRecord, ModuleSnapshot, SafetensorsStore},
};
use burn_cubequant::prelude::*;
use rstest::rstest;
use rstest_reuse::apply;

use super::{FLOATS, Kind, OUTPUT, assert_gives, floats, layer, run};
use crate::common::{backends, device, random, recipe, scheme, values};

const OTHER: [f32; 8] = [0.25; 8];
const OTHER_OUTPUT: [f32; 2] = [1.5, 0.5];

#[apply(backends)]
fn floats_that_are_loaded_into_a_packed_layer_are_its_weights(backend: &str) {
    let device = &device(backend);
    for (kind, is_partial) in [(Kind::Packed, false), (Kind::Packed, true), (Kind::Adapted, true)] {
        let record = floats(OTHER, device).into_record().allow_partial(is_partial);
        let loaded = layer(kind, device).load_record(record);
        assert_eq!(values(run(&loaded)), OTHER_OUTPUT);
        assert!(loaded.packed_usage().is_empty());
    }
}

#[rstest]
fn a_store_loads_them_too(#[values(false, true)] is_partial: bool) {
    let (device, folder) = (&device("flex"), tempfile::tempdir().unwrap());
    let store = || SafetensorsStore::from_file(folder.path().join("floats.safetensors"));
    floats(OTHER, device).save_into(&mut store()).unwrap();
    let mut packed = layer(Kind::Packed, device);
    let result = packed.load_from(&mut store().allow_partial(is_partial)).unwrap();
    assert!(result.missing.is_empty());
    assert_gives(&packed, OTHER_OUTPUT);
}

#[rstest]
fn a_layers_own_file_loads_back_and_takes_no_floats(
    #[values(Kind::Packed, Kind::Prepared, Kind::Adapted)] kind: Kind,
) {
    let (device, folder) = (&device("flex"), tempfile::tempdir().unwrap());
    let path = folder.path().join("layer.bpk");
    layer(kind, device).save_file(&path).unwrap();
    for loaded in
        [layer(kind, device).load_file(&path), layer(kind, device).try_load_file(&path).unwrap()]
    {
        assert_eq!(values(run(&loaded)), OUTPUT);
        // Comparing the record with the weight decodes it once, and the call does not.
        let usage = loaded.packed_usage().into_values().map(|usage| (usage.packed, usage.decoded));
        assert!(usage.eq((kind != Kind::Prepared).then_some((1, 1))));
    }
}

#[rstest]
fn training_resumes_in_either_layout(
    #[values(LinearLayout::Row, LinearLayout::Col)] layout: LinearLayout,
) {
    let device = &device("flex").autodiff();
    let prepared = || {
        let layer = LinearConfig::new(64, 32).with_layout(layout).init(device);
        layer.prepare_qat(&recipe("uint4-g32").learn(Learned::Clipping)).unwrap()
    };
    let (saved, input) = (prepared(), random(0, [3, 64], device));
    let expected = values(saved.forward(input.clone()));
    let resumed = prepared().try_load_record(saved.into_record()).unwrap();
    let output = resumed.forward(input);
    assert_eq!(values(output.clone()), expected);
    assert!(resumed.weight.grad(&output.sum().backward()).is_some());
}

#[rstest]
#[case(recipe("uint2").learn(Learned::Clipping))]
#[case(recipe("uint4").learn(Learned::ScaleAndZeroPoint))]
#[case(recipe("uint4").learn(Learned::Clipping).inputs("*", ActivationQuant::dynamic(scheme("int4"))))]
fn a_checkpoint_of_another_recipe_is_refused(#[case] other: Recipe) {
    let device = &device("flex").autodiff();
    let inputs = ActivationQuant::dynamic(scheme("int8"));
    let wanted = recipe("uint4").learn(Learned::Clipping).inputs("*", inputs);
    let record = floats(FLOATS, device).prepare_qat(&other).unwrap().into_record();
    let error = floats(FLOATS, device).prepare_qat(&wanted).unwrap().try_load_record(record);
    let message = error.unwrap_err().to_string();
    assert!(message.contains("the_record_is_not_for_this_recipes_"), "{message}");
}

/// With factors of ones, each output gains `alpha / rank` times 4 inputs times the rank.
#[rstest]
fn a_record_brings_its_adapters_alpha(#[values(false, true)] is_partial: bool) {
    struct Ones;

    impl ModuleMapper for Ones {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let is_factor = D == 2 && param.lazy_shape().contains(&1);
            if is_factor { param.map(|values| values.ones_like()) } else { param }
        }
    }

    let device = &device("flex");
    let adapted = |alpha| layer(Kind::Packed, device).add_adapters(&Lora::new(1, alpha)).unwrap();
    let group = if is_partial { ParamGroup::from_predicate("lora") } else { ParamGroup::all() };
    let bytes = adapted(3.).map(&mut Ones).into_record_group(group).into_bytes().unwrap();
    let record = ModuleRecord::from_bytes(bytes).unwrap().allow_partial(is_partial);
    assert_gives(&adapted(8.).load_record(record), OUTPUT.map(|output| output + 3. * 4.));
}
