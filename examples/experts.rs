//! Calibrates a mixture of experts, and replays it from packed weights.
//!
//! `cargo run --release --example experts [flex|wgpu|cuda]`

use anyhow::Result;
use burn::{
    nn::{Initializer, Linear, LinearConfig},
    prelude::*,
    tensor::{
        Distribution,
        activation::{silu, softmax},
    },
};
use burn_cubequant::{BackendKind, Replay, prelude::*};

const EXPERTS: usize = 8;
const CHOSEN: usize = 2;
const WIDTH: usize = 64;
const INNER: usize = 128;

#[derive(Module, Debug)]
struct Mixture {
    router: Linear,
    gate: Weight<3>,
    up: Weight<3>,
    down: Weight<3>,
}

impl Mixture {
    fn new(device: &Device) -> Self {
        let experts = |outputs, inputs| {
            let initializer = Initializer::Normal { mean: 0.0, std: 0.1 };
            Weight::new(initializer.init([EXPERTS, outputs, inputs], device), Role::Experts)
        };
        Self {
            router: LinearConfig::new(WIDTH, EXPERTS).init(device),
            gate: experts(INNER, WIDTH),
            up: experts(INNER, WIDTH),
            down: experts(WIDTH, INNER),
        }
    }

    /// `[tokens, WIDTH]` in and out. The choice of experts never leaves the device.
    fn forward(&self, tokens: Tensor<2>) -> burn_cubequant::Result<Tensor<2>> {
        let (scores, chosen) = self.router.qforward(tokens.clone()).topk_with_indices(CHOSEN, 1);
        let tokens = tokens.unsqueeze_dim(1);
        let gate = self.gate.qmatmul_experts(tokens.clone(), chosen.clone())?;
        let inner = silu(gate) * self.up.qmatmul_experts(tokens, chosen.clone())?;
        let outputs = self.down.qmatmul_experts(inner, chosen)?;
        Ok((outputs * softmax(scores, 1).unsqueeze_dim(2)).sum_dim(1).squeeze_dim(1))
    }
}

fn main() -> Result<()> {
    let backend = std::env::args().nth(1).map_or(Ok(BackendKind::best()), |name| name.parse())?;
    let device = &backend.device()?;
    device.seed(0);
    // Real activations are correlated, and so are these.
    let random = |shape| Tensor::<2>::random(shape, Distribution::Normal(0.0, 0.5), device);
    let directions = random([16, WIDTH]);
    let tokens = |count| random([count, 16]).matmul(directions.clone());

    let floats = Mixture::new(device);
    let recipe = Recipe::new("uint4-g32".parse()?).step(Step::Gptq);
    let run = |model: &Mixture, batch| model.forward(batch).expect("the shapes suit each other");
    let calibration = Calibration::new((0..4).map(|_| tokens(256)), run).features();
    let quantized = floats.clone().quantize_calibrated(&recipe, &calibration);
    let (model, report) = quantized.map_err(|rejected| rejected.error)?;
    println!("{report}");

    let mut replay = Replay::new(model, Mixture::forward);
    let length = |values: Tensor<2>| values.square().sum().sqrt().into_scalar::<f32>();
    for step in 0..4 {
        let token = tokens(1);
        let expected = floats.forward(token.clone())?;
        let error = length(replay.run(token)? - expected.clone()) / length(expected);
        println!("Token {step} is off by {:.1}%.", 100.0 * error);
    }
    println!("{} of those calls replayed a graph on {backend}.", replay.replays());
    Ok(())
}
