//! Mappers and visitors, the user's and Burn's.

use burn::{
    module::{Lora, ModuleMapper, ModuleVisitor, Param, ParamGroup, QLora, Quantizer},
    optim::{GradientsParams, LBFGSConfig},
    prelude::*,
    tensor::quantization::{Calibration, QuantScheme},
};
use burn_cubequant::prelude::*;
use rstest::rstest;
use rstest_reuse::apply;

use super::{
    FLOATS, Identity, Kind, OUTPUT, ROUNDED, assert_gives, assert_panics, floats, layer, run,
};
#[cfg(feature = "cube")]
use crate::common::cube_backends;
use crate::common::{backends, device, values};

#[derive(Clone, Copy)]
enum Change {
    Double,
    Prune,
}

impl ModuleMapper for Change {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|values| match self {
            _ if values.dims()[..] != [4, 2] => values,
            Self::Double => values * 2.,
            Self::Prune => values.clone().mask_fill(values.abs().lower_elem(3.5), 0.),
        })
    }
}

#[derive(Default)]
struct Weights(Vec<Result<Vec<f32>, String>>);

impl ModuleVisitor for Weights {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if D == 2 {
            self.0.push(param.val().try_into_vec_as().map_err(|error| format!("{error:?}")));
        }
    }
}

#[rstest]
#[case(Change::Double, [22.5, -0.5])]
#[case(Change::Prune, [12.5, -4.5])]
fn on_flex_a_mappers_change_holds(
    #[case] mut change: Change,
    #[case] expected: [f32; 2],
    #[values(Kind::Packed, Kind::Prepared)] kind: Kind,
) {
    let device = &device("flex");
    let changed = layer(kind, device).map(&mut change);
    assert_gives(&changed, expected);
    assert!(changed.packed_usage().is_empty());
    if kind == Kind::Packed {
        assert_gives(&floats(FLOATS, device).load_record(changed.clone().into_record()), expected);
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("layer.safetensors");
        changed.save_quantized(&path).unwrap();
        assert_gives(&floats(FLOATS, device).load_quantized(&path).unwrap(), expected);
    }
}

#[cfg(feature = "cube")]
#[apply(cube_backends)]
fn elsewhere_it_fails_and_names_the_layer(backend: &str) {
    for mut change in [Change::Double, Change::Prune] {
        let changed = layer(Kind::Packed, &device(backend)).map(&mut change);
        assert_panics(|| run(&changed), &["a mapper has changed `weight`", "materialize"]);
        assert_panics(|| changed.into_record(), &["weight `weight` is packed"]);
    }
}

#[apply(backends)]
fn a_visitor_gets_the_decoded_weight_or_the_cause(backend: &str) {
    let (layer, mut weights) = (layer(Kind::Packed, &device(backend)), Weights::default());
    layer.visit(&mut weights);
    match &weights.0[..] {
        [Ok(weight)] if backend == "flex" => assert_eq!(weight, &ROUNDED),
        [Err(cause)] if backend != "flex" => {
            assert!(cause.contains("`weight` is packed"), "{cause}")
        }
        other => panic!("{other:?}"),
    }
    assert_gives(&layer, OUTPUT);
}

/// Another thread and another device each know the placeholder by another id.
#[apply(backends)]
fn a_mapper_that_changes_nothing_leaves_the_weight_packed_anywhere(backend: &str) {
    let others =
        ["flex", "wgpu", "cpu"].into_iter().filter(|&other| other != "flex" || backend == "flex");
    let others = others
        .filter_map(|name| name.parse::<burn_cubequant::BackendKind>().unwrap().device().ok());
    for other in others {
        let moved = layer(Kind::Packed, &device(backend)).map(&mut Identity).to_device(&other);
        std::thread::scope(|scope| _ = scope.spawn(|| assert_eq!(values(run(&moved)), OUTPUT)));
        assert_eq!(moved.packed_usage()["weight"].packed, 1);
        let loaded = floats(FLOATS, &device("flex")).load_record(moved.clone().into_record());
        assert_eq!(values(loaded.weight.val()), ROUNDED);
        assert_gives(&moved.move_to(&device("flex")), OUTPUT);
    }
}

#[rstest]
fn burns_lora_and_quantizer_point_to_our_calls(
    #[values(Kind::Packed, Kind::Prepared, Kind::Adapted)] kind: Kind,
    #[values(false, true)] has_autodiff: bool,
) {
    let device = &if has_autodiff { device("flex").autodiff() } else { device("flex") };
    let lora = || Lora::new(2, 2.);
    let quantizer = || Quantizer::new(Calibration::MinMax, QuantScheme::default());
    let by_path = lora().set_param_group(ParamGroup::from_path("weight"));
    for lora in [lora(), by_path] {
        assert_panics(|| layer(kind, device).apply_lora(lora), &["`weight`", "`add_adapters`"]);
    }
    let plain = || layer(kind, device).valid();
    let said = ["`weight` is quantized already", "`quantize`"];
    assert_panics(|| plain().quantize_weights(&mut quantizer()), &said);
    assert_panics(|| plain().quantize_weights_group(&mut quantizer(), ParamGroup::all()), &said);
    assert_panics(|| plain().apply_qlora(QLora::new(lora(), quantizer())), &said);
}

#[test]
fn burns_lora_is_refused_right_after_a_forward_pass() {
    let layer = layer(Kind::Prepared, &device("flex").autodiff());
    assert_gives(&layer, OUTPUT);
    assert_panics(|| layer.apply_lora(Lora::new(2, 2.)), &["`weight`", "`add_adapters`"]);
}

#[test]
fn burns_lora_takes_the_float_layers_of_a_packed_model() {
    let device = &device("flex").autodiff();
    let lora = Lora::new(2, 2.).set_param_group(ParamGroup::from_path("1.weight"));
    let (packed, float) = (layer(Kind::Packed, device), floats(FLOATS, device)).apply_lora(lora);
    assert_gives(&packed, OUTPUT);
    assert!(float.weight.adapter().is_some());
}

/// It lays all parameters end to end, in the order in which a visitor and a mapper meet them.
#[test]
fn lbfgs_trains_a_prepared_layer() {
    let loss = |layer: &burn::nn::Linear| run(layer).square().sum();
    let closure = |layer: burn::nn::Linear| {
        let loss = loss(&layer);
        (loss.clone().into_scalar::<f64>(), GradientsParams::from_grads(loss.backward(), &layer))
    };
    let layer = layer(Kind::Prepared, &device("flex").autodiff());
    let (layer, _) = LBFGSConfig::new().init().step(0.1, layer, closure);
    assert!(values(loss(&layer))[0] < 0.5 * OUTPUT[0].powi(2));
}
