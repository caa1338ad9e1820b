//! A mask gives on padded batches what the same tokens give without padding.

use burn::{
    module::{ModuleMapper, Param},
    nn::{
        Linear,
        conv::{Conv1d, Conv1dConfig},
        transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput},
    },
    prelude::*,
};
use burn_cubequant::{BlockCall, Budget, DataSource, Descent, Fold, Gptq, prelude::*};
use rstest_reuse::apply;

use super::{Call, Net, WIDTH, bad_input::assert_refused, distance, heavy_tailed, inputs, linear};
use crate::common::{backends, device, random, recipe, scheme, tensor, values};

const TOKENS: usize = 64;
/// Three quarters of each batch are padding.
const LENGTHS: [usize; 4] = [4, 28, 12, 20];

fn mask(device: &Device) -> Tensor<2, Bool> {
    let flags = LENGTHS.iter().flat_map(|&length| (0..TOKENS).map(move |at| at >= length));
    Tensor::from_data(TensorData::new(flags.collect(), [4, TOKENS]), device)
}

fn real(seed: u64, device: &Device) -> Tensor<2> {
    inputs(seed, [LENGTHS.iter().sum(), WIDTH], device)
}

/// The same rows, with one large vector in all other places, as a padding token's embedding is.
fn padded(seed: u64, device: &Device) -> Tensor<3> {
    let filler = random(77, [1, WIDTH], device) * 60.0;
    let samples = real(seed, device).split_with_sizes(LENGTHS.into(), 0).into_iter().map(|rows| {
        let lacking = TOKENS - rows.dims()[0];
        Tensor::cat(vec![rows, filler.clone().repeat_dim(0, lacking)], 0)
    });
    Tensor::stack(samples.collect(), 0)
}

/// Without padding, with it and a mask, and with it alone.
fn three_ways(call: Call, device: &Device) -> [Calibration<'static, Net>; 3] {
    let run = move |model: &Net, batch| model.run(batch, call);
    let with_padding =
        || Calibration::new((0..2).map(|seed| padded(seed, device).flatten(0, 1)), run);
    [
        Calibration::new((0..2).map(|seed| real(seed, device)), run),
        with_padding().mask_pad([mask(device), mask(device)]),
        with_padding(),
    ]
}

#[track_caller]
fn assert_only_the_mask_helps(recipe: &Recipe, call: Call, data: [Calibration<'_, Net>; 3]) {
    let quantized = |data| Net::new(&device("flex")).quantize_calibrated(recipe, &data).unwrap().0;
    let [expected, masked, unmasked] = data.map(|data| quantized(data).output(call));
    let [masked, unmasked] = [masked, unmasked].map(|output| distance(output, expected.clone()));
    assert!(masked < 1e-4 && unmasked > 1e-3, "{recipe:?}: {masked} {unmasked}");
}

#[test]
fn every_step_leaves_padding_out_however_layers_are_called() {
    let start = || recipe("uint3-g16");
    for recipe in [
        start().step(Step::Gptq(Gptq::default().correction(0.5))),
        start().step(Step::Importance),
        start().step(Step::Awq).fold(Fold::new("norm", &["gate", "up"])),
        start().step(Step::SmoothQuant),
        start().step(Step::LearnedRounding(Descent::default().steps(30))),
        start().step(Step::Distill(Descent::default().steps(4))),
    ] {
        for call in [Linear::qforward as Call, Linear::forward] {
            assert_only_the_mask_helps(&recipe, call, three_ways(call, &device("flex")));
        }
    }
}

struct Seeded(u64);

impl ModuleMapper for Seeded {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.0 += 1;
        param.map(|old| random(self.0, old.dims(), &old.device()) * 0.3)
    }
}

/// Attention mixes the tokens, so here each sample is also run alone, with no padding at all.
#[test]
fn an_encoder_gets_the_codes_that_its_unpadded_samples_give() {
    let device = &device("flex");
    let model = TransformerEncoderConfig::new(WIDTH, WIDTH, 2, 1).init(device).map(&mut Seeded(0));
    let run = |model: &TransformerEncoder, (tokens, mask): (Tensor<3>, Option<_>)| {
        let input = TransformerEncoderInput::new(tokens * 0.1);
        model.qforward(mask.into_iter().fold(input, TransformerEncoderInput::mask_pad))
    };
    let samples = real(0, device).split_with_sizes(LENGTHS.into(), 0);
    let with_padding = || Calibration::new([(padded(0, device), Some(mask(device)))], run);
    let [expected, masked, unmasked] = [
        Calibration::new(samples.into_iter().map(|rows| (rows.unsqueeze(), None)), run),
        with_padding().mask_pad([mask(device)]),
        with_padding(),
    ]
    .map(|data| {
        let recipe = recipe("uint4-g16").step(Step::Gptq);
        let (model, _) = model.clone().quantize_calibrated(&recipe, &data).unwrap();
        run(&model, (real(5, device).unsqueeze(), None))
    });
    let [masked, unmasked] = [masked, unmasked].map(|output| distance(output, expected.clone()));
    assert!(masked < 1e-4 && unmasked > 1e-3, "{masked} {unmasked}");
}

#[test]
fn observers_leave_padding_out() {
    for observer in
        [Observer::MinMax, Observer::MovingAverage(0.5), Observer::Percentile(99.0), Observer::Mse]
    {
        let observed = || ActivationQuant::observed(scheme("uint8"), observer);
        let recipe = recipe("int8-channel").inputs("*", observed()).outputs("head", observed());
        let data = three_ways(Linear::qforward, &device("flex"));
        assert_only_the_mask_helps(&recipe, Linear::qforward, data);
    }
}

#[test]
fn blocks_leave_padding_out() {
    let device = &device("flex");
    let by_blocks = |batch: Tensor<2>| {
        let run = |model: &Net, at: BlockCall, hidden| match model.blocks.get(at.block) {
            Some(block) => block.run(hidden, Linear::qforward),
            None => model.head.forward(hidden),
        };
        Calibration::by_blocks(["blocks.0", "blocks.1", "head"], [batch * 0.2], run)
    };
    let with_padding = || by_blocks(padded(0, device).flatten(0, 1));
    let data =
        [by_blocks(real(0, device)), with_padding().mask_pad([mask(device)]), with_padding()];
    let recipe =
        recipe("uint3-g16").step(Step::Gptq).step(Step::Distill(Descent::default().steps(2)));
    assert_only_the_mask_helps(&recipe, Linear::qforward, data);
}

#[test]
fn budgets_and_comparisons_leave_padding_out() {
    let device = &device("flex");
    let (float, data) = (Net::new(device), three_ways(Linear::qforward, device));
    let budget = Budget::bits(4.0).among(["uint2-g32", "uint4-g32", "uint6-g32"].map(scheme));
    let chosen = |data| budget.recipe(&float, &recipe("uint4-g32"), Some(data)).unwrap();
    assert_eq!(chosen(&data[0]), chosen(&data[1]));

    let (model, _) = float.clone().quantize(&recipe("uint3-g16")).unwrap();
    let [expected, masked, unmasked] = data.map(|data| model.compare(&float, &data).unwrap());
    assert_eq!([expected.rows, masked.rows, unmasked.rows], [128, 128, 512]);
    assert!((masked.kl.unwrap() / expected.kl.unwrap() - 1.0).abs() < 1e-3);
    assert_eq!(masked.costliest[0].weights, expected.costliest[0].weights);
}

#[test]
fn the_mask_follows_a_layers_axes() {
    type Run = fn(&Linear, Tensor<3>) -> Tensor<3>;
    let device = &device("flex");
    let (layer, recipe) =
        (linear(heavy_tailed([8, WIDTH], device)), recipe("int3").step(Step::Gptq));
    let quantized = |data: Calibration<'_, Linear>| {
        let (layer, report) = layer.clone().quantize_calibrated(&recipe, &data).unwrap();
        (values(layer.weight.val()), report.weights[0].calibrated.source)
    };
    let masked =
        |run: Run| quantized(Calibration::new([padded(0, device)], run).mask_pad([mask(device)]));
    let expected = quantized(Calibration::new([real(0, device)], Linear::qforward));
    assert_eq!(masked(Linear::qforward), expected);
    assert_eq!(masked(|layer, batch| layer.qforward(batch.swap_dims(0, 1))), expected);
    let by_head: Run = |layer, batch| {
        layer.qforward(batch.unsqueeze_dim::<4>(1).repeat_dim(1, 2)).mean_dim(1).squeeze_dim(1)
    };
    assert_eq!(masked(by_head), expected);

    // No mask fits these rows, so their padding shows only in the gradient.
    let regrouped: Run =
        |layer, batch| layer.qforward(batch.reshape([8, 32, WIDTH])).reshape([4, TOKENS, 8]);
    let estimated = quantized(Calibration::new([real(0, device)], Linear::forward));
    assert_eq!(masked(regrouped), (estimated.0, DataSource::Gradients));
}

#[test]
fn a_layer_after_pooling_sees_every_sample() {
    let device = &device("flex");
    let run = |layer: &Linear, batch: Tensor<3>| {
        layer.qforward(batch.slice_dim(1, 0..1).squeeze_dim::<2>(1))
    };
    let data = || Calibration::new([padded(0, device)], run);
    let [plain, masked] = [data(), data().mask_pad([mask(device)])].map(|data| {
        let layer = linear(heavy_tailed([8, WIDTH], device));
        values(
            layer
                .quantize_calibrated(&recipe("int3").step(Step::Gptq), &data)
                .unwrap()
                .0
                .weight
                .val(),
        )
    });
    assert_eq!(masked, plain);
}

#[apply(backends)]
fn a_fake_quant_layer_observes_the_range_of_the_real_tokens(backend: &str) {
    let device = &device(backend);
    let layer = ActivationQuant::observed(scheme("int8"), Observer::MinMax).init(device).unwrap();
    let batch = tensor(&[1., -2., 90., -90., 3., 0., -1., 2.], [2, 2, 2], device);
    let mask = Tensor::<2, Bool>::from_data([[false, true], [false, false]], device);
    layer.calibrate(&Calibration::new([batch], FakeQuant::forward).mask_pad([mask])).unwrap();
    assert_eq!(layer.observed_range().unwrap().map(values), [[-2.0], [3.0]]);
}

#[test]
fn a_convolution_has_its_tokens_last() {
    let device = &device("flex");
    let conv = Conv1dConfig::new(WIDTH, 2, 1).init(device);
    let observed = ActivationQuant::observed(scheme("uint8"), Observer::MinMax);
    let recipe = recipe("int8-channel").inputs("*", observed);
    let run =
        |conv: &Conv1d, batch: Tensor<3>| conv.qforward(batch.swap_dims(1, 2)).swap_dims(1, 2);
    let [expected, masked] = [
        Calibration::new([real(0, device).unsqueeze()], run),
        Calibration::new([padded(0, device)], run).mask_pad([mask(device)]),
    ]
    .map(|data| conv.clone().quantize_calibrated(&recipe, &data).unwrap().0);
    let output = |conv| values(run(conv, real(1, device).unsqueeze()));
    assert_eq!(output(&masked), output(&expected));
}

#[test]
fn masks_that_are_wrong() {
    let device = &device("flex");
    let (right, short) = (mask(device), mask(device).slice_dim(1, 0..50));
    for (masks, expected) in [
        (vec![right.clone()], "a mask for each batch, got 1 for 2"),
        (vec![right.clone(); 3], "a mask for each batch, got more"),
        (
            vec![right.clone(), right.clone().bool_or(right.clone().bool_not())],
            "all true in batch 1",
        ),
        (vec![short.clone(); 2], "[256, 8] for a mask of [4, 50]"),
        (vec![right, short], "`blocks.0.gate.weight`: mask_pad"),
    ] {
        let [_, _, data] = three_ways(Linear::qforward, device);
        assert_refused(recipe("int4").step(Step::Gptq), Some(&data.mask_pad(masks)), expected);
    }
}
