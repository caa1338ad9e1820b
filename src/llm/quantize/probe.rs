//! Running one block on one window, to see its layers' inputs and the gradients of their outputs.

use burn::{
    module::{Param, ParamId},
    tensor::{DType, Int, Tensor},
};

use super::states::State;
use crate::{
    Error, PackedExperts, Result,
    algorithms::select_rows,
    burn_shims::input_capture::{self, Call},
    burn_shims::readback::ReadBack,
    llm::{Block, Calls},
};

/// A weight whose calls are watched.
pub(super) struct Watched {
    pub id: ParamId,
    /// In the file.
    pub name: String,
    /// With a row for each output.
    pub weight: Tensor<2>,
    pub experts: Option<usize>,
}

/// The rows that one call adds to a layer's Hessians.
pub(super) struct Rows {
    /// Each is scaled by the length of its gradient, if there are gradients.
    pub inputs: Tensor<2>,
    /// The gradients, each scaled by the length of its input.
    pub outputs: Option<Tensor<2>>,
    /// The expert of each row, if the layer has experts.
    pub experts: Vec<usize>,
}

/// What a block passes on, and the rows of each watched layer that it called.
pub(super) type Probed = (State, Vec<(usize, Rows)>);

pub(super) fn lengths(rows: Tensor<2>) -> Tensor<2> {
    rows.square().sum_dim(1).sqrt()
}

/// Passes on the block's output.
pub(super) fn forward(block: &Block, watched: &[Watched], input: Tensor<3>) -> Result<Probed> {
    let mut calls = Vec::new();
    let output = run(block, watched, input, |layer, call| {
        calls.push((layer, call));
        None
    });
    let rows = calls.into_iter().map(|(layer, call)| Ok((layer, Rows::of(call, None)?)));
    Ok((State::of(output)?, rows.collect::<Result<_>>()?))
}

/// Takes the gradient of the block's output, and passes on that of its input.
pub(super) fn backward(
    block: &Block,
    watched: &[Watched],
    input: Tensor<3>,
    gradient: Tensor<3>,
) -> Result<Probed> {
    let (input, mut calls) = (input.autodiff().require_grad(), Vec::new());
    let output = run(block, watched, input.clone(), |layer, call| {
        let product = watched[layer].product(&call)?;
        // Burn keeps only the gradients of leaves.
        let zeros = product.clone().without_autodiff().zeros_like().autodiff().require_grad();
        calls.push((layer, call, zeros.clone()));
        Some(product + zeros)
    });
    let mut gradients = (output * gradient).sum().backward();
    let passed = input.grad_remove(&mut gradients).ok_or(Error::Unreached)?;
    let rows = calls.into_iter().map(|(layer, call, zeros)| {
        let gradient = zeros.grad_remove(&mut gradients).ok_or(Error::Unreached);
        let rows = gradient.and_then(|gradient| Rows::of(call, Some(gradient)));
        Ok((layer, rows.map_err(|error| error.of_tensor(&watched[layer].name))?))
    });
    Ok((State::of(passed)?, rows.collect::<Result<_>>()?))
}

fn run(
    block: &Block,
    watched: &[Watched],
    input: Tensor<3>,
    mut on_call: impl FnMut(usize, Call) -> Option<Tensor<2>>,
) -> Tensor<3> {
    let mut hook =
        |call: Call| on_call(watched.iter().position(|layer| layer.id == call.weight)?, call);
    let mut hidden = input;
    input_capture::with(&mut hook, || hidden = block.forward(hidden.clone(), Calls::Explicit));
    hidden
}

impl Watched {
    fn product(&self, call: &Call) -> Option<Tensor<2>> {
        let Some((chosen, experts)) = call.chosen.clone().zip(self.experts) else {
            return Some(call.rows.clone().matmul(self.weight.clone().transpose()));
        };
        let [rows, cols] = self.weight.dims();
        let stack = self.weight.clone().reshape([experts, rows / experts, cols]);
        let input = call.rows.clone().reshape([call.shape[0], call.shape[1], cols]);
        let product = Param::initialized(ParamId::new(), stack).qmatmul_experts(input, chosen);
        Some(product.ok()?.flatten(0, 1))
    }
}

impl Rows {
    fn of(call: Call, gradient: Option<Tensor<2>>) -> Result<Self> {
        let mut inputs = call.rows.without_autodiff().cast(DType::F32);
        let experts = call.chosen.map(ids).transpose()?.unwrap_or_default();
        // A token's row may serve all its experts.
        if let repeats @ 2.. = experts.len() / inputs.dims()[0] {
            let rows = Vec::from_iter((0..experts.len()).map(|choice| choice / repeats));
            inputs = select_rows(inputs, &rows);
        }
        let Some(gradient) = gradient else { return Ok(Self { inputs, outputs: None, experts }) };
        let outputs = experts.is_empty().then(|| gradient.clone() * lengths(inputs.clone()));
        Ok(Self { inputs: inputs * lengths(gradient), outputs, experts })
    }
}

fn ids(chosen: Tensor<2, Int>) -> Result<Vec<usize>> {
    let ids = chosen.read_vec::<i64>()?;
    Ok(ids.into_iter().map(|id| id as usize).collect())
}
