//! Burn's own methods of `Module` and `Param`, on packed, prepared and adapted models.

mod mappers;
mod params;
mod records;

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::{
    module::{Lora, ModuleMapper, Param, ParamGroup},
    nn::Linear,
    optim::GradientsParams,
    prelude::*,
};
use burn_cubequant::prelude::*;
use rstest::rstest;

use crate::common::{device, recipe, scheme, tensor, values};

/// `[inputs, outputs]`. At `int4` with one scale, which is 1, each rounds to the nearest integer.
const FLOATS: [f32; 8] = [7., 1.25, -2., 3., 0.75, -4., 5., 0.];
const ROUNDED: [f32; 8] = [7., 1., -2., 3., 1., -4., 5., 0.];
/// For an input of ones: the sums of the rounded columns, and the bias.
const OUTPUT: [f32; 2] = [11.5, -0.5];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Packed,
    Prepared,
    /// Its adapter starts at zero.
    Adapted,
}

fn floats(weight: [f32; 8], device: &Device) -> Linear {
    Linear {
        weight: Param::from_tensor(tensor(&weight, [4, 2], device)),
        bias: Some(Param::from_tensor(tensor(&[0.5, -0.5], [2], device))),
    }
}

fn layer(kind: Kind, device: &Device) -> Linear {
    let (layer, recipe) = (floats(FLOATS, device), recipe("int4"));
    match kind {
        Kind::Packed => layer.quantize(&recipe).unwrap().0,
        Kind::Prepared => layer.prepare_qat(&recipe).unwrap(),
        Kind::Adapted => self::layer(Kind::Packed, device).add_adapters(&Lora::new(2, 2.)).unwrap(),
    }
}

fn run(layer: &Linear) -> Tensor<2> {
    layer.qforward(Tensor::ones([1, 4], &layer.weight.device()))
}

#[track_caller]
fn assert_gives(layer: &Linear, expected: [f32; 2]) {
    assert_eq!(values(run(layer)), expected);
    let stock = layer.forward(Tensor::<2>::ones([1, 4], &layer.weight.device()));
    assert_eq!(values(stock), expected);
}

/// How many parameters get a gradient.
fn trained(layer: &Linear) -> usize {
    let input = Tensor::<2>::ones([1, 4], &layer.weight.device()).require_grad();
    GradientsParams::from_grads(layer.forward(input).sum().backward(), layer).len()
}

#[track_caller]
fn assert_panics<T>(work: impl FnOnce() -> T, parts: &[&str]) {
    let Err(panic) = catch_unwind(AssertUnwindSafe(work)) else { panic!("it did not panic") };
    let message = panic.downcast::<String>().unwrap();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

struct Identity;

impl ModuleMapper for Identity {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|values| values)
    }
}

fn bias() -> ParamGroup {
    ParamGroup::from_predicate("bias")
}

#[rstest]
fn methods_that_change_no_value_keep_the_layer_as_it_is(
    #[values(Kind::Packed, Kind::Prepared, Kind::Adapted)] kind: Kind,
) {
    let device = &device("flex").autodiff();
    let methods: [&dyn Fn(Linear) -> Linear; 14] = [
        &|layer| layer.fork(device),
        &|layer| layer.to_device(device),
        &|layer| layer.move_to(device),
        &|layer| layer.valid(),
        &|layer| layer.valid().train(),
        &|layer| layer.no_grad(),
        &|layer| layer.set_require_grad(true),
        &|layer| layer.set_require_grad_group(bias(), false),
        &|layer| layer.freeze(),
        &|layer| layer.freeze().unfreeze(),
        &|layer| layer.freeze_group(bias()).unfreeze_group(bias()),
        &|layer| layer.map(&mut Identity),
        &|layer| layer.clone().load_record(layer.into_record()),
        &|layer| layer.clone().load_record(layer.into_record_group(bias()).allow_partial(true)),
    ];
    for (index, method) in methods.iter().enumerate() {
        let layer = method(layer(kind, device));
        assert_gives(&layer, OUTPUT);
        assert_eq!(layer.packed_usage().len(), usize::from(kind != Kind::Prepared), "{index}");
        assert_eq!(layer.num_params(), if kind == Kind::Adapted { 10 + 8 + 4 } else { 10 });
        assert_eq!(layer.devices().len(), 1);
    }
}

#[rstest]
#[case(Kind::Packed, 1)]
#[case(Kind::Prepared, 2)]
#[case(Kind::Adapted, 2)]
fn freezing_stops_what_trained(#[case] kind: Kind, #[case] count: usize) {
    let layer = layer(kind, &device("flex").autodiff());
    assert_eq!([trained(&layer), trained(&layer.clone().freeze())], [count, 0]);
}

#[rstest]
fn a_materialized_weight_trains_as_it_did_before(
    #[values(Kind::Packed, Kind::Prepared)] kind: Kind,
) {
    let plain = &device("flex");
    let autodiff = &plain.clone().autodiff();
    for layer in [layer(kind, autodiff).materialize(), layer(kind, plain).materialize().train()] {
        assert_eq!(values(layer.weight.val()), ROUNDED);
        assert_eq!(trained(&layer), 2);
    }
    let frozen = floats(FLOATS, autodiff).no_grad().quantize(&recipe("int4")).unwrap().0;
    assert_eq!(trained(&frozen.materialize()), 0);
}

#[test]
fn a_loaded_weight_trains_once_it_is_materialized() {
    let (device, folder) = (&device("flex").autodiff(), tempfile::tempdir().unwrap());
    let path = folder.path().join("layer.safetensors");
    layer(Kind::Packed, device).save_quantized(&path).unwrap();
    let loaded = burn::nn::LinearConfig::new(4, 2).init(device).load_quantized(&path).unwrap();
    assert_eq!(trained(&loaded.materialize()), 2);
}

#[rstest]
#[case(Kind::Packed, "int4")]
#[case(Kind::Prepared, "fake-quant int4")]
#[case(Kind::Adapted, "int4, LoRA of rank 2")]
fn display_adds_each_layers_schemes_to_burns(#[case] kind: Kind, #[case] expected: &str) {
    let device = &device("flex");
    let layer = layer(kind, device);
    assert_eq!(layer.display(), format!("{layer}\nweight: {expected}"));

    let dynamic = |name| ActivationQuant::dynamic(scheme(name));
    let recipe = Recipe::none().inputs("1", dynamic("uint8")).outputs("1", dynamic("int8"));
    let (model, _) = (layer, floats(FLOATS, device)).quantize(&recipe).unwrap();
    let lines = format!("}}\n0.weight: {expected}\n1.weight: floats, input uint8, output int8");
    assert!(model.display().ends_with(&lines), "{}", model.display());
}
