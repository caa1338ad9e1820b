//! Folding all the batch norms of a model.

use burn::{
    module::{Param, RunningState},
    nn::{
        BatchNorm, BatchNormConfig, Linear,
        conv::{Conv2d, Conv2dConfig},
    },
    prelude::*,
    tensor::activation::relu,
};
use burn_cubequant::prelude::*;
use rstest_reuse::apply;

use crate::common::{device, random, recipe, scheme, slow_backends, values};

const CHANNELS: usize = 8;

fn conv(seed: u64, has_bias: bool, device: &Device) -> Conv2d {
    Conv2d {
        weight: Param::from_tensor(
            random(seed, [CHANNELS, CHANNELS, 2, 2], device).mul_scalar(0.3).detach(),
        ),
        bias: has_bias.then(|| Param::from_tensor(random(seed + 1, [CHANNELS], device))),
        ..Conv2dConfig::new([CHANNELS; 2], [2, 2]).init(device)
    }
}

/// Its gains have both signs, and its epsilon is large enough to matter.
fn norm(seed: u64, device: &Device) -> BatchNorm {
    let vector = |offset| random(seed + offset, [CHANNELS], device);
    BatchNorm {
        gamma: Param::from_tensor(vector(0).mul_scalar(2.0).detach()),
        beta: Param::from_tensor(vector(1)),
        running_mean: RunningState::new(vector(2)),
        running_var: RunningState::new(vector(3).abs() + 0.1),
        ..BatchNormConfig::new(CHANNELS).with_epsilon(0.05 + seed as f64 / 1e3).init(device)
    }
}

/// Its fields are in another order than they run in, and all have the same width.
#[derive(Module, Debug)]
struct Net {
    norms: Vec<BatchNorm>,
    head: Linear,
    convs: Vec<Conv2d>,
}

impl Net {
    fn new(device: &Device) -> Self {
        Self {
            norms: vec![norm(10, device), norm(20, device), norm(30, device)],
            head: Linear {
                weight: Param::from_tensor(random(1, [CHANNELS; 2], device)),
                bias: None,
            },
            convs: vec![conv(40, true, device), conv(50, false, device)],
        }
    }

    fn run(&self, images: Tensor<4>) -> Tensor<2> {
        let layers = self.convs.iter().zip(&self.norms);
        let maps =
            layers.fold(images, |maps, (conv, norm)| relu(norm.qforward(conv.qforward(maps))));
        self.norms[2]
            .qforward(self.head.qforward(maps.flatten::<3>(2, 3).mean_dim(2).squeeze_dim::<2>(2)))
    }

    /// On images that no fold has seen.
    fn output(&self) -> Tensor<2> {
        self.run(images(9, &self.head.weight.device()))
    }
}

fn images(seed: u64, device: &Device) -> Tensor<4> {
    random(seed, [2, CHANNELS, 5, 5], device)
}

fn data(device: &Device) -> Calibration<'static, Net> {
    Calibration::new([images(0, device)], Net::run).features()
}

fn distance<const D: usize>(actual: Tensor<D>, expected: Tensor<D>) -> f32 {
    let size = |tensor: Tensor<D>| values(tensor.square().sum().sqrt())[0];
    size(actual - expected.clone()) / size(expected)
}

#[apply(slow_backends)]
fn each_norm_finds_its_layer_and_clones_are_left_alone(backend: &str) {
    let device = &device(backend);
    let (float, expected) = (Net::new(device), Net::new(device).output());
    let (folded, report) = float.clone().fold_batch_norms(&data(device)).unwrap();
    assert!(
        report.folded.values().eq(["convs.0.weight", "convs.1.weight", "head.weight"]),
        "{report}"
    );
    assert!(distance(folded.output(), expected.clone()) < 2e-3);
    assert_eq!(values(float.output()), values(expected));

    // The first layer has a bias, so its norm has nothing left to do, by either call.
    let maps = images(3, device);
    assert!(distance(folded.norms[0].forward(maps.clone()), maps.clone()) < 1e-6);
    assert!(
        distance(folded.norms[1].qforward(maps.clone()), folded.norms[1].forward(maps.clone()))
            < 1e-6
    );
    if backend == "flex" {
        assert_eq!(values(folded.norms[0].qforward(maps.clone())), values(maps));
    }
}

#[test]
fn a_norm_that_is_not_its_layers_only_and_direct_reader_is_left() {
    type Run = fn(&(Conv2d, BatchNorm), Tensor<4>) -> Tensor<4>;
    let device = &device("flex");
    let cases: [(Run, usize); 7] = [
        (|(conv, norm), x| norm.forward(relu(conv.forward(x))), 0),
        (|(conv, norm), x| conv.forward(norm.forward(x)), 0),
        (|(conv, norm), x| norm.forward(conv.forward(x.clone())) + conv.forward(x) * 0.01, 0),
        (|(conv, norm), x| norm.forward(conv.forward(x).flip([1])), 0),
        (
            |(conv, norm), x| {
                norm.forward(conv.forward(x.clone())).sum().unsqueeze() + norm.forward(x)
            },
            0,
        ),
        (|_, x| x, 0),
        // The gain passes through zero padding, and the shift does not.
        (|(conv, norm), x| norm.forward(conv.forward(x).pad([(1, 1), (1, 1)], 0.0)), 1),
    ];
    for (case, (run, count)) in cases.into_iter().enumerate() {
        let model = (conv(1, true, device), norm(2, device));
        let expected = run(&model, images(9, device));
        let (model, report) =
            model.fold_batch_norms(&Calibration::new([images(0, device)], run)).unwrap();
        assert_eq!(
            (report.folded.len(), report.left.len()),
            (count, 1 - count),
            "{case}: {report}"
        );
        assert!(distance(run(&model, images(9, device)), expected) < 1e-5, "{case}");
    }
}

#[test]
fn a_later_batch_that_the_folds_change_is_refused() {
    let device = &device("flex");
    let run = |(conv, norm): &(Conv2d, BatchNorm), is_normed: bool| {
        let maps = conv.forward(images(0, device));
        if is_normed { norm.forward(maps) } else { maps }
    };
    let model = (conv(1, true, device), norm(2, device));
    let expected = values(run(&model, true));
    let rejected = model.fold_batch_norms(&Calibration::new([true, false], run)).unwrap_err();
    assert!(rejected.to_string().contains("in batch 1"), "{rejected}");
    assert_eq!(values(run(&rejected.model, true)), expected);
}

#[test]
fn a_converted_model_folds_into_its_scales_and_survives_a_file() {
    let device = &device("flex");
    let observed = || ActivationQuant::observed(scheme("uint8"), Observer::MinMax);
    for (recipe, most) in [
        (recipe("int4-channel").learn(Learned::Clipping), 1e-5),
        (recipe("uint4-channel"), 1e-5),
        (recipe("int8-channel").inputs("*", observed()), 0.01),
        (recipe("uint4-g8-offset"), 0.02),
        (recipe("nf4-g8"), 0.01),
        (recipe("f16"), 0.002),
    ] {
        let prepared = Net::new(&device.clone().autodiff()).prepare_qat(&recipe).unwrap();
        prepared.output();
        let rejected = prepared.fold_batch_norms(&data(device)).unwrap_err();
        assert!(rejected.to_string().contains("`convert` the model first"), "{rejected}");
        let (packed, _) = rejected.model.valid().convert().unwrap();
        let (expected, schemes) = (packed.output(), packed.display());
        let (folded, report) = packed.fold_batch_norms(&data(device)).unwrap();
        let moved = distance(folded.output(), expected);
        assert!(report.left.is_empty() && moved < most, "{recipe:?}: {report} {moved}");
        assert_eq!(folded.display(), schemes);

        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("net.safetensors");
        folded.save_quantized(&path).unwrap();
        let loaded = Net::new(device).load_quantized(&path).unwrap();
        assert_eq!(values(loaded.output()), values(folded.output()));
    }
}

#[test]
fn a_packed_layer_that_cannot_take_the_gains_is_named() {
    let device = &device("flex");
    let rules = recipe("int8-channel").with("head", scheme("int8").literally());
    let rules = rules.outputs("convs.0", ActivationQuant::dynamic(scheme("int8")));
    let (packed, _) = Net::new(device).quantize(&rules).unwrap();
    let expected = packed.output();
    let (folded, report) = packed.fold_batch_norms(&data(device)).unwrap();
    assert!(report.left.keys().eq(["norms.0", "norms.2"]), "{report}");
    assert!(report.to_string().contains("Left `norms.0`: its layer's output is quantized."));
    assert!(distance(folded.output(), expected) < 1e-5);
}

#[test]
fn a_comparison_measures_a_folded_layer_with_its_norm() {
    let device = &device("flex");
    let (folded, _) = Net::new(device).fold_batch_norms(&data(device)).unwrap();
    let (model, _) = folded.quantize(&recipe("int8-channel")).unwrap();
    let comparison = model.compare(&Net::new(device), &data(device)).unwrap();
    assert!(comparison.costliest.len() == 3 && comparison.costliest[0].loss < 0.02, "{comparison}");
}
