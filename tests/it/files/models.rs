//! A model that is loaded gives the numbers of the one that was saved.

use burn::{
    module::{Lora, ModuleMapper, Param, ParamId},
    nn::{
        BatchNorm, BatchNormConfig, Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear,
        LinearConfig, LinearLayout,
        conv::{Conv1d, Conv1dConfig, ConvTranspose1d, ConvTranspose1dConfig},
    },
    prelude::*,
};
use burn_cubequant::{Checkpoint, NameMap, prelude::*};
use rstest_reuse::apply;

use super::{Scratch, assert_says, checkpoint, floats, packed, quantized};
use crate::common::{backends, device, random, recipe, scheme, tensor, tuning_backends, values};

#[derive(Module, Debug)]
struct Net {
    embedding: Embedding,
    norm: LayerNorm,
    row: Linear,
    col: Linear,
    skipped: Linear,
    conv: Conv1d,
    statistics: BatchNorm,
    up: ConvTranspose1d,
    ids: Param<Tensor<2, Int>>,
}

impl Net {
    fn new(device: &Device) -> Self {
        Self {
            embedding: EmbeddingConfig::new(9, 32).init(device),
            norm: LayerNormConfig::new(32).init(device),
            row: LinearConfig::new(32, 20).init(device),
            col: LinearConfig::new(20, 12).with_layout(LinearLayout::Col).init(device),
            skipped: LinearConfig::new(12, 6).init(device),
            conv: Conv1dConfig::new(3, 4, 3).init(device),
            statistics: BatchNormConfig::new(4).init(device),
            up: ConvTranspose1dConfig::new([4, 2], 2).init(device),
            ids: Param::initialized(ParamId::new(), Tensor::zeros([1, 3], device)),
        }
    }

    fn saved(device: &Device) -> Self {
        let mut model = Self::new(device);
        model.ids = model.ids.map(|_| Tensor::from_data([[8, 0, 3]], device));
        model.norm.gamma = Param::from_tensor(random(0, [32], device));
        model.statistics.running_mean = burn::module::RunningState::new(random(1, [4], device));
        let recipe = recipe("uint4-g8").with("col", scheme("q8_0")).skip("skipped");
        model.quantize(&recipe).unwrap().0
    }

    fn run(&self) -> Vec<f32> {
        let hidden = self.norm.forward(self.embedding.forward(self.ids.val()));
        let hidden = self.skipped.forward(self.col.qforward(self.row.forward(hidden)));
        values(self.up.forward(self.statistics.forward(self.conv.forward(hidden))))
    }
}

/// Panics if a weight is ever made.
fn never_made<M: Module>(model: M) -> M {
    struct Trap;

    impl ModuleMapper for Trap {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let init = |_: &Device, _| -> Tensor<D> { panic!("a float weight was made") };
            Param::uninitialized(param.id, init, param.lazy_device(), true, param.lazy_shape())
        }
    }

    model.map(&mut Trap)
}

#[apply(tuning_backends)]
fn a_model_comes_back_bit_for_bit_on_any_backend(backend: &str) {
    let (scratch, flex, device) = (Scratch::new(), &device("flex"), &device(backend));
    let [first, second] =
        ["first.safetensors", "second.safetensors"].map(|name| scratch.path(name));
    let model = Net::saved(device);
    model.save_quantized(&first).unwrap();
    let loaded = Net::new(device).load_quantized(&first).unwrap();
    // Burn fuses a first pass otherwise than later ones, which changes the last bits.
    _ = (loaded.run(), model.run());
    assert_eq!(loaded.run(), model.run());
    assert_eq!(loaded.packed_usage(), model.packed_usage());
    assert_eq!(loaded.packed_usage().len(), 5);

    Net::new(flex).load_quantized(&first).unwrap().save_quantized(&second).unwrap();
    assert!(std::fs::read(first).unwrap() == std::fs::read(second).unwrap());
}

#[apply(backends)]
fn loading_makes_no_float_weight(backend: &str) {
    let (scratch, device) = (Scratch::new(), &device(backend));
    let fresh =
        || (LinearConfig::new(32, 8).init(device), EmbeddingConfig::new(4, 32).init(device));
    let (model, _) = fresh().quantize(&recipe("int4-g32")).unwrap();
    model.save_quantized(scratch.path("m.safetensors")).unwrap();
    let loaded = never_made(fresh()).load_quantized(scratch.path("m.safetensors")).unwrap();
    assert!(loaded.packed_usage().values().all(|usage| usage.decoded == 0));
    assert_eq!(values(loaded.0.weight.val()), values(model.0.weight.val()));
}

#[apply(tuning_backends)]
fn calibrated_activations_are_saved(backend: &str) {
    let (scratch, device) = (Scratch::new(), &device(backend));
    let recipe = recipe("int8-channel")
        .inputs("*", ActivationQuant::observed(scheme("uint8"), Observer::MinMax))
        .outputs("*", ActivationQuant::dynamic(scheme("int8")));
    let fresh = || LinearConfig::new(32, 8).init(device);
    let data = Calibration::new([random(0, [4, 32], device)], |layer: &Linear, batch| {
        layer.qforward(batch)
    });
    let (model, _) = fresh().quantize_calibrated(&recipe, &data).unwrap();
    model.save_quantized(scratch.path("m.safetensors")).unwrap();
    let loaded = fresh().load_quantized(scratch.path("m.safetensors")).unwrap();
    let input = random(1, [4, 32], device) * 2.0;
    assert_eq!(values(loaded.qforward(input.clone())), values(model.qforward(input)));
    assert_eq!(loaded.packed_usage()["weight"].integer, 1);
    assert_eq!(Checkpoint::open(scratch.path("m.safetensors")).unwrap().recipe(), Some(&recipe));
    assert_says(model.save_quantized(scratch.path("m.gguf")).unwrap_err(), &["activation"]);
}

#[cfg(feature = "autodiff")]
#[test]
fn adapters_are_saved_and_train_on() {
    use burn::optim::{GradientsParams, SgdConfig};

    let (scratch, device) = (Scratch::new(), &device("flex").autodiff());
    let step = |layer: Linear| {
        let grads = layer.qforward(random(0, [5, 64], device)).square().mean().backward();
        let grads = GradientsParams::from_grads(grads, &layer);
        assert_eq!(grads.len(), 2);
        SgdConfig::new().init().step(0.1, layer, grads)
    };
    let fresh = || LinearConfig::new(64, 8).init(device);
    let (base, _) = fresh().quantize(&recipe("nf4-g32")).unwrap();
    let model = step(base.add_adapters(&Lora::new(3, 7.0)).unwrap());
    model.save_quantized(scratch.path("m.safetensors")).unwrap();
    let loaded = fresh().load_quantized(scratch.path("m.safetensors")).unwrap();
    assert_eq!(values(step(loaded).weight.val()), values(step(model).weight.val()));
}

#[test]
fn linears_are_stored_outputs_first() {
    let device = &device("flex");
    let weight = Param::from_tensor(tensor(&[7., 1., -2., 3.], [2, 2], device));
    let (layer, _) = Linear { weight, bias: None }.quantize(&recipe("int4")).unwrap();
    let ours = Checkpoint::from_model(&layer, &NameMap::new()).unwrap();
    assert_eq!(floats(&ours, "weight"), [7., -2., 1., 3.]);
}

#[test]
fn a_tensor_that_does_not_suit_the_model_is_named_and_the_model_comes_back() {
    let device = &device("flex");
    let layer = LinearConfig::new(3, 2).init(device);
    let before = values(layer.weight.val());
    let (weight, bias) = (("weight", &[2, 3][..], &[1.; 6][..]), ("bias", &[2][..], &[0.; 2][..]));
    for (file, expected) in [
        (checkpoint(&[weight, ("biass", bias.1, bias.2)]), ["a tensor `bias`", "`biass`"]),
        (checkpoint(&[("weight", &[3, 2], weight.2), bias]), ["expected [2, 3]", "got [3, 2]"]),
        (checkpoint(&[weight, bias, ("more", &[1], &[0.])]), ["no parameter", "`more`"]),
    ] {
        let rejected = file.load(layer.clone(), &NameMap::new()).unwrap_err();
        assert_says(&rejected, &expected);
        assert_eq!(values(rejected.model.weight.val()), before);
    }
    let loaded = checkpoint(&[weight]).load(layer.clone(), &NameMap::new().skip("bias")).unwrap();
    assert_eq!(values(loaded.weight.val()), [1.; 6]);

    let (packed, _) = layer.clone().quantize(&recipe("int4")).unwrap();
    let error = checkpoint(&[weight, bias]).load(packed, &NameMap::new()).unwrap_err();
    assert_says(error, &["weight `weight`", "expected a plain weight"]);
    let prepared = layer.prepare_qat(&recipe("int4")).unwrap();
    assert_says(Checkpoint::from_model(&prepared, &NameMap::new()).unwrap_err(), &["`convert`"]);
}

#[test]
fn a_checkpoint_packs_a_convolution_as_its_model_would() {
    let (scratch, device) = (Scratch::new(), &device("flex"));
    let conv = || Conv1dConfig::new(8, 4, 3).with_bias(false).init(device);
    let model = conv();
    let weight = values(model.weight.val());
    let file = quantized(checkpoint(&[("weight", &[4, 8, 3], &weight)]), "int4-g8");
    let file = scratch.reopened(&file, "conv.safetensors");
    // 96 codes of half a byte, and 12 scales of two.
    let info = file.info("weight").unwrap();
    assert_eq!((info.shape, info.bytes), (vec![4, 8, 3], 72));
    let loaded = file.load(conv(), &NameMap::new()).unwrap();
    assert_eq!(loaded.packed_usage().len(), 1);
    let expected = values(model.quantize(&recipe("int4-g8")).unwrap().0.weight.val());
    assert_eq!(values(loaded.weight.val()), expected);
    assert_eq!(floats(&file, "weight"), expected);

    let experts = quantized(checkpoint(&[("weight", &[2, 3, 32], &[1.; 192])]), "int4-g32");
    assert_eq!(packed(&experts, "weight").layout().shape(), [2, 3, 32]);
}

/// A device gets it in two pieces, which meet inside a row.
#[apply(backends)]
fn a_large_float_tensor_loads_whole(backend: &str) {
    let ([rows, cols], mut file) = ([2100, 1001], Checkpoint::new());
    let expected = Vec::from_iter((0..rows * cols).map(|at| (at % 2039) as f32));
    let halves = TensorData::new(expected.clone(), [rows, cols]).convert::<half::f16>();
    file.insert("weight", burn_cubequant::Stored::Plain(halves)).unwrap();
    let table = EmbeddingConfig::new(rows, cols).init(&device(backend));
    assert!(values(file.load(table, &NameMap::new()).unwrap().weight.val()) == expected);
}
