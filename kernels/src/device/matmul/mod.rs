//! `input · weightᵀ`, decoding the weight on the way.

mod cmma;
mod epilogue;
mod fma;
mod gradient;
mod mma;
mod norm;
mod rounding;
mod routes;
mod strategy;
mod tune;
mod weight;

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

pub(super) use self::rounding::rounded_format;
pub use self::strategy::check_forced_strategy;
use self::{routes::Batch, strategy::Strategy};
use super::io::{floats::clear, input::Matrix};
use crate::{Error, ExpertsLayer, Fused, Packed, Result, format::Format};

/// The operands of one matmul. `output` and the tensors of `fused` are dense.
#[derive(Clone, Copy)]
struct Product<'a> {
    client: &'a Client,
    input: &'a Matrix,
    /// What each row of the input is to be rounded to, after any norm.
    input_format: Option<Format>,
    weight: &'a Packed<Handle>,
    batch: Batch<'a>,
    fused: &'a Fused<TensorHandle>,
    output: &'a TensorHandle,
}

/// What a caller gives for a matmul. `output` and the tensors of `fused` are dense.
pub(super) struct Call<'a> {
    pub client: &'a Client,
    pub input: &'a TensorHandle,
    pub input_format: Option<Format>,
    pub weight: &'a Packed<Handle>,
    pub fused: &'a Fused<TensorHandle>,
    pub output: &'a TensorHandle,
}

impl Call<'_> {
    /// `None` if there is nothing to multiply.
    fn with_product<T>(&self, work: impl FnOnce(Product<'_>) -> T) -> Option<T> {
        let &Self { client, input, input_format, weight, fused, output } = self;
        has_products(client, weight.layout.cols(), output).then(|| {
            let input = &Matrix::new(client, input);
            let batch = Batch::new(input.rows, weight.layout.rows());
            work(Product { client, input, input_format, weight, batch, fused, output })
        })
    }

    pub fn launch(&self) {
        self.with_product(multiply);
    }

    /// The names of the strategies that can run it, the chosen one first.
    pub fn strategies(&self) -> Vec<String> {
        let names = |product: Product<'_>| {
            let (mut all, chosen) = (Strategy::all(product), choose(product));
            all.sort_by_key(|&strategy| strategy != chosen);
            all.iter().map(Strategy::to_string).collect()
        };
        self.with_product(|product| prepared(product, names)).unwrap_or_default()
    }

    pub fn launch_by(&self, name: &str) -> Result<()> {
        let launch = |product: Product<'_>| {
            let all = Strategy::all(product);
            let found = all.iter().find(|strategy| strategy.is_called(name));
            found.map(|strategy| strategy.launch(product)).ok_or_else(|| {
                let names = Vec::from_iter(all.iter().map(Strategy::to_string));
                let expected = format!("one that can run this matmul ({})", names.join(", "));
                Error::unsupported_type("strategy", &expected, &format!("`{name}`"))
            })
        };
        self.with_product(|product| prepared(product, launch)).unwrap_or(Ok(()))
    }
}

/// `ids` and `output` are dense.
pub(super) fn launch_experts(
    client: &Client,
    layer: &ExpertsLayer,
    input: &TensorHandle,
    ids: &TensorHandle,
    weight: &Packed<Handle>,
    output: &TensorHandle,
) {
    if has_products(client, weight.layout.cols(), output) {
        let (input, fused) = (&Matrix::new(client, input), &Fused::default());
        let batch = Batch::of_experts(client, layer, ids);
        multiply(Product { client, input, input_format: None, weight, batch, fused, output });
    }
}

/// `ids` and `output` are dense.
pub(super) fn launch_experts_gradient(
    client: &Client,
    layer: &ExpertsLayer,
    upstream: &TensorHandle,
    ids: &TensorHandle,
    weight: &Packed<Handle>,
    output: &TensorHandle,
) {
    if has_products(client, layer.outputs(), output) {
        let batch = Batch::of_experts(client, layer, ids);
        gradient::launch(client, &Matrix::new(client, upstream), weight, batch, output);
    }
}

/// If there is nothing to multiply, it fills `output` itself.
fn has_products(client: &Client, terms: usize, output: &TensorHandle) -> bool {
    let has_outputs = output.shape().num_elements() > 0;
    if has_outputs && terms == 0 {
        clear(client, output);
    }
    has_outputs && terms > 0
}

fn choose(product: Product<'_>) -> Strategy {
    Strategy::forced(product)
        .unwrap_or_else(|| tune::fastest(product, Strategy::shortlist(product)))
}

fn multiply(product: Product<'_>) {
    if fma::is_direct(product) {
        return Strategy::Direct.launch(product);
    }
    prepared(product, |product| choose(product).launch(product));
}

/// Launches the steps that come before a strategy, and gives `work` what is left.
fn prepared<T>(product: Product<'_>, work: impl FnOnce(Product<'_>) -> T) -> T {
    let Product { client, input, input_format, fused, .. } = product;
    if let Some((gain, epsilon)) = &fused.norm {
        let input = &norm::launch(client, input, &Matrix::new(client, gain), *epsilon);
        let fused = &Fused { norm: None, ..fused.clone() };
        return prepared(Product { input, fused, ..product }, work);
    }
    if let Some(format) = input_format.filter(|_| !mma::multiplies_bytes(product)) {
        let input = &rounding::launch(client, input, format);
        return prepared(Product { input, input_format: None, ..product }, work);
    }
    let padded = mma::repays_padding(product).then(|| input.padded(client)).flatten();
    work(Product { input: padded.as_ref().unwrap_or(input), ..product })
}
