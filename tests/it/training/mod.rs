//! Training through quantization, and quantized activations.

mod activations;
mod adapters;
mod batch_norms;
mod faults;
mod learner;
mod observers;

mod qat;

use burn::{
    module::{ModuleMapper, ModuleVisitor, Param},
    nn::{
        Linear, LinearConfig, PaddingConfig2d,
        conv::{Conv2d, Conv2dConfig},
    },
    optim::{AdamConfig, GradientsParams},
    prelude::*,
    store::ModuleRecord,
    tensor::activation::relu,
};
use burn_cubequant::prelude::*;

use crate::common::{random, recipe, scheme, values};

#[derive(Module, Debug)]
struct Net {
    conv: Conv2d,
    head: Linear,
}

/// Gives a model the same weights in every process.
pub fn seeded<M: Module>(model: M) -> M {
    struct Seeder(u64);

    impl ModuleMapper for Seeder {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            self.0 += 1;
            Param::from_tensor(
                (random(self.0, param.lazy_shape().dims(), &param.lazy_device()) * 0.3).detach(),
            )
        }
    }

    model.map(&mut Seeder(100))
}

impl Net {
    fn new(device: &Device) -> Self {
        let conv =
            Conv2dConfig::new([2, 4], [3, 3]).with_padding(PaddingConfig2d::Same).init(device);
        seeded(Self { conv, head: LinearConfig::new(64, 3).init(device) })
    }

    fn forward(&self, images: Tensor<4>) -> Tensor<2> {
        self.head.qforward(relu(self.conv.qforward(images)).flatten::<2>(1, 3))
    }

    fn loss(&self, images: Tensor<4>) -> Tensor<1> {
        let targets = images.clone().flatten::<2>(1, 3).slice(s![.., 0..3]);
        (self.forward(images) - targets).square().mean()
    }

    fn trained(mut self, steps: u64) -> Self {
        let (mut optimizer, device) = (AdamConfig::new().init(), self.devices().remove(0));
        for step in 0..steps {
            let grads =
                GradientsParams::from_grads(self.loss(images(step, &device)).backward(), &self);
            self = optimizer.step(1e-2, self, grads);
        }
        self
    }
}

fn images(seed: u64, device: &Device) -> Tensor<4> {
    random(seed, [8, 2, 4, 4], device)
}

/// Learned weights, a learned input, an observed input and a late start.
fn stateful_recipe() -> Recipe {
    let observed = |observer| ActivationQuant::observed(scheme("uint4"), observer);
    (recipe("uint4-g16").learn(Learned::ScaleAndZeroPoint).start_after(2))
        .inputs("conv", observed(Observer::MovingAverage(0.2)))
        .inputs("head", observed(Observer::Percentile(99.0)).learn(Learned::Clipping))
}

/// Every number that Burn would save.
fn state(model: &impl Module) -> Vec<f32> {
    struct Reader(Vec<f32>);

    impl ModuleVisitor for Reader {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.extend(values(param.val()));
        }

        fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
            self.0.extend(values(param.val().float()));
        }
    }

    let mut reader = Reader(Vec::new());
    model.visit(&mut reader);
    reader.0
}

fn reloaded<M: Module>(saved: M, fresh: M) -> M {
    fresh.load_record(ModuleRecord::from_bytes(saved.into_record().into_bytes().unwrap()).unwrap())
}

fn show<const D: usize>(layer: &FakeQuant, batches: impl IntoIterator<Item = Tensor<D>>) {
    layer.calibrate(&Calibration::new(batches, FakeQuant::forward)).unwrap();
}

fn scales(layer: &FakeQuant) -> Vec<f32> {
    layer.scales().unwrap().to_params().unwrap().scales
}
