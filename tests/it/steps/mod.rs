//! The steps of a recipe, and budgets.

mod bad_input;
mod blocks;
mod budget;
mod comparison;
mod gptq;
mod padding;
mod parameters;
mod rounding;
mod threads;
mod transforms;

use burn::{
    module::Param,
    nn::{LayerNorm, LayerNormConfig, Linear},
    prelude::*,
    tensor::activation::relu,
};
use burn_cubequant::{cubequant::testing, prelude::*};

use crate::common::{random, tensor, values};

const WIDTH: usize = 32;

/// `weight` has a row for each output.
fn linear(weight: Tensor<2>) -> Linear {
    Linear { weight: Param::from_tensor(weight.transpose().detach()), bias: None }
}

/// Correlated columns, some of them far larger than the rest, as a transformer's activations are.
fn inputs(seed: u64, [rows, cols]: [usize; 2], device: &Device) -> Tensor<2> {
    let shared = random(seed, [rows, 6], device).matmul(random(1000, [6, cols], device));
    let sizes = Vec::from_iter(
        (0..cols).map(|col| if col % 11 == 3 { 12.0 } else { 1.0 + col as f32 / 400.0 }),
    );
    (shared + random(seed + 500, [rows, cols], device) * 0.4) * tensor(&sizes, [1, cols], device)
}

#[derive(Module, Debug)]
struct Block {
    norm: LayerNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

#[derive(Module, Debug)]
struct Net {
    blocks: Vec<Block>,
    head: Linear,
}

type Call = fn(&Linear, Tensor<2>) -> Tensor<2>;

impl Block {
    fn run(&self, hidden: Tensor<2>, call: Call) -> Tensor<2> {
        let normed = self.norm.forward(hidden.clone());
        hidden + call(&self.down, relu(call(&self.gate, normed.clone())) * call(&self.up, normed))
    }
}

impl Net {
    fn new(device: &Device) -> Self {
        let layer = |seed, outputs| Linear {
            bias: Some(Param::from_tensor(
                random(seed + 50, [outputs], device).mul_scalar(0.1).detach(),
            )),
            ..linear(random(seed, [outputs, WIDTH], device) * 0.3)
        };
        let block = |seed| {
            let mut norm = LayerNormConfig::new(WIDTH).init(device);
            norm.beta = Some(Param::from_tensor(
                random(seed + 3, [WIDTH], device).mul_scalar(0.2).detach(),
            ));
            Block {
                norm,
                gate: layer(seed, WIDTH),
                up: layer(seed + 1, WIDTH),
                down: layer(seed + 2, WIDTH),
            }
        };
        Self { blocks: vec![block(10), block(20)], head: layer(30, 8) }
    }

    fn run(&self, input: Tensor<2>, call: Call) -> Tensor<2> {
        let hidden = self.blocks.iter().fold(input * 0.2, |hidden, block| block.run(hidden, call));
        call(&self.head, hidden)
    }

    /// On rows that no calibration has.
    fn output(&self, call: Call) -> Tensor<2> {
        self.run(inputs(99, [128, WIDTH], &self.devices()[0]), call)
    }

    fn quantized(recipe: &Recipe, call: Call, device: &Device) -> Self {
        Self::new(device).quantize_calibrated(recipe, &calibration(call, device)).unwrap().0
    }

    fn error(&self) -> f32 {
        distance(
            self.output(Linear::qforward),
            Self::new(&self.devices()[0]).output(Linear::forward),
        )
    }
}

fn calibration(call: Call, device: &Device) -> Calibration<'static, Net> {
    let batches = (0..4).map(|seed| inputs(seed, [128, WIDTH], device));
    Calibration::new(batches, move |model: &Net, batch| model.run(batch, call)).features()
}

/// `‖actual - expected‖ / ‖expected‖`.
fn distance<const D: usize>(actual: Tensor<D>, expected: Tensor<D>) -> f32 {
    let size =
        |tensor: Tensor<D>| values(tensor).iter().map(|value| value * value).sum::<f32>().sqrt();
    size(actual - expected.clone()) / size(expected)
}

fn heavy_tailed(shape: [usize; 2], device: &Device) -> Tensor<2> {
    tensor(&testing::random(7, shape[0] * shape[1]), shape, device)
}
