//! Quantizes a layer whose weights are its own parameters, saves it, and loads it again.
//!
//! `cargo run --release --example custom_layer [flex|wgpu|cuda]`

use anyhow::{Result, ensure};
use burn::{module::Param, nn::Initializer, prelude::*, tensor::activation::gelu};
use burn_cubequant::{BackendKind, prelude::*};

const VOCABULARY: usize = 1000;
const WIDTH: usize = 128;
const INNER: usize = 512;

#[derive(Module, Debug)]
struct Model {
    table: Weight<2>,
    up: Weight<2>,
    /// Suppose that this field is in code that you cannot change. The recipe declares it.
    down: Param<Tensor<2>>,
}

impl Model {
    fn new(device: &Device) -> Self {
        let matrix = |shape| Initializer::Normal { mean: 0.0, std: 0.05 }.init(shape, device);
        Self {
            table: Weight::new(matrix([VOCABULARY, WIDTH]), Role::Table),
            up: Weight::new(matrix([WIDTH, INNER]), Role::InputsFirst),
            down: matrix([WIDTH, INNER]),
        }
    }

    /// The same code runs the float model and the packed one.
    fn logits(&self, ids: Tensor<2, Int>) -> Tensor<3> {
        let hidden = self.table.qlookup(ids);
        let inner = gelu(self.up.qmatmul(hidden.clone()));
        self.table.qmatmul_transposed(hidden + self.down.qmatmul_transposed(inner))
    }
}

fn main() -> Result<()> {
    let backend = std::env::args().nth(1).map_or(Ok(BackendKind::best()), |name| name.parse())?;
    let device = &backend.device()?;
    let ids = Tensor::<2, Int>::from_data([[3, 141, 592, 653]], device);
    let floats = Model::new(device);
    let expected = floats.logits(ids.clone());

    let recipe = Recipe::new("uint4-g32".parse()?).weight("down", Role::OutputsFirst);
    let (model, report) = floats.quantize(&recipe).map_err(|rejected| rejected.error)?;
    println!("{report}");

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    model.save_quantized(&path)?;
    let model = Model::new(device).load_quantized(&path).map_err(|rejected| rejected.error)?;

    let length = |values: Tensor<3>| values.square().sum().sqrt().into_scalar::<f32>();
    let error = length(model.logits(ids) - expected.clone()) / length(expected);
    println!("The loaded model's logits are off by {:.1}%.", 100.0 * error);
    let usage = model.packed_usage();
    ensure!(usage.values().all(|usage| usage.decoded == 0), "a weight was decoded: {usage:?}");
    println!("All {} weights ran packed.", usage.len());
    Ok(())
}
