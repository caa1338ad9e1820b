//! Parameters that are not in Burn's layers: matrices, tables and experts.

mod experts;
mod files;
mod matrices;
mod recipes;

use burn::{module::Param, prelude::*};
use burn_cubequant::{Layout, cubequant::reference, prelude::*};

use crate::common::{random, scheme, tensor, values};

const WIDTH: usize = 32;
const INNER: usize = 64;
const EXPERTS: usize = 5;

/// Its weights say what they are.
#[derive(Module, Debug)]
struct Declared {
    table: Weight<2>,
    up: Weight<2>,
    down: Weight<2>,
    stack: Weight<3>,
}

/// The same fields, for a recipe to declare.
#[derive(Module, Debug)]
struct Bare {
    table: Param<Tensor<2>>,
    up: Param<Tensor<2>>,
    down: Param<Tensor<2>>,
    stack: Param<Tensor<3>>,
}

fn param<const D: usize>(seed: u64, shape: [usize; D], device: &Device) -> Param<Tensor<D>> {
    Param::from_tensor(random(seed, shape, device))
}

impl Bare {
    fn new(seed: u64, device: &Device) -> Self {
        Self {
            table: param(seed, [10, WIDTH], device),
            up: param(seed + 1, [WIDTH, INNER], device),
            down: param(seed + 2, [WIDTH, INNER], device),
            stack: param(seed + 3, [EXPERTS, 6, WIDTH], device),
        }
    }

    fn declare(recipe: Recipe) -> Recipe {
        let recipe = recipe.weight("table", Role::Table).weight("stack", Role::Experts);
        recipe.weight("up", Role::InputsFirst).weight("down", Role::OutputsFirst)
    }

    fn declared(self) -> Declared {
        Declared {
            table: Weight::new(self.table, Role::Table),
            up: Weight::new(self.up, Role::InputsFirst),
            down: Weight::new(self.down, Role::OutputsFirst),
            stack: Weight::new(self.stack, Role::Experts),
        }
    }

    /// The values that a scheme should give each weight, with its groups along the inputs.
    fn rounded(&self, name: &str) -> Self {
        Self {
            table: Param::from_tensor(rounded(self.table.val(), name)),
            up: Param::from_tensor(rounded(self.up.val().transpose(), name).transpose().detach()),
            down: Param::from_tensor(rounded(self.down.val(), name)),
            stack: Param::from_tensor(rounded(self.stack.val(), name)),
        }
    }

    fn values(&self) -> [Vec<f32>; 4] {
        let [table, up, down] =
            [&self.table, &self.up, &self.down].map(|param| values(param.val()));
        [table, up, down, values(self.stack.val())]
    }

    fn feed_forward(&self, input: Tensor<2>) -> Tensor<2> {
        self.down.qmatmul_transposed(self.up.qmatmul(input))
    }

    /// Calls each weight once.
    fn run(&self) -> Tensor<3> {
        let device = &self.table.device();
        let hidden = self.table.qlookup(Tensor::from_data([[3, 9, 0]], device));
        let hidden = self.feed_forward(hidden.squeeze_dim(0)).unsqueeze_dim(1);
        let chosen = Tensor::from_data([[0, 4], [2, 0], [1, 3]], device);
        self.stack.qmatmul_experts(hidden, chosen).unwrap()
    }

    fn never_decoded(&self) -> bool {
        let usage = self.packed_usage();
        usage.len() == 4 && usage.values().all(|usage| usage.packed > 0 && usage.decoded == 0)
    }
}

impl Declared {
    fn bare(self) -> Bare {
        let [table, up, down] = [self.table, self.up, self.down].map(Weight::into_param);
        Bare { table, up, down, stack: self.stack.into_param() }
    }
}

/// The scalar reference's fake-quant of a tensor whose last axis is the inputs.
fn rounded<const D: usize>(weight: Tensor<D>, name: &str) -> Tensor<D> {
    let (dims, device) = (weight.dims(), weight.device());
    let layout =
        Layout::new(&scheme(name), &[dims[..D - 1].iter().product(), dims[D - 1]]).unwrap();
    tensor(&reference::fake_quantize(&values(weight), &layout, None).unwrap(), dims, &device)
}

fn relative_error<const D: usize>(actual: Tensor<D>, expected: Tensor<D>) -> f32 {
    let size = |values: Tensor<D>| values.square().sum().sqrt().into_scalar::<f32>();
    size(actual - expected.clone()) / size(expected)
}
