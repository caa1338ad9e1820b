//! The embedding and the head, whose Hessians are over the model's width.

use burn::tensor::{Int, Tensor};

use super::{probe::lengths, states::State};
use crate::{
    Error, Result,
    llm::{Calls, Model},
    pipeline::calibration::gradients::probe,
};

/// The tokens whose logits are held at a time.
const TOKENS: usize = 128;

pub(super) fn embed(model: &Model, window: &[u32]) -> Result<State> {
    let ids = Tensor::<1, Int>::from_data(window, &model.norm.gamma.device());
    State::of(model.embed(ids.unsqueeze(), Calls::Explicit))
}

/// The head's inputs, for the last block's output.
pub(super) fn head_inputs(model: &Model, hidden: Tensor<3>) -> Tensor<2> {
    model.norm.forward(hidden).flatten(0, 1)
}

/// A random gradient for the last block's output, whose covariance is the Hessian of the KL
/// divergence. It comes with the head's inputs, each scaled by the length of its logits' gradient.
pub(super) fn head_gradient(
    model: &Model,
    hidden: Tensor<3>,
    window: usize,
) -> Result<(State, Tensor<2>)> {
    let pieces = hidden.split(TOKENS, 1);
    let (seeds, mut passed, mut rows) = (window * pieces.len().., Vec::new(), Vec::new());
    for (hidden, seed) in pieces.into_iter().zip(seeds) {
        let hidden = hidden.autodiff().require_grad();
        let inputs = model.norm.forward(hidden.clone());
        let logits = model.logits(inputs.clone(), Calls::Explicit).flatten::<2>(0, 1);
        let gradient = probe(logits.clone().without_autodiff(), seed, true);
        rows.push(inputs.without_autodiff().flatten(0, 1) * lengths(gradient.clone()));
        let mut gradients = (logits * gradient).sum().backward();
        passed.push(hidden.grad_remove(&mut gradients).ok_or(Error::Unreached)?);
    }
    Ok((State::of(Tensor::cat(passed, 1))?, Tensor::cat(rows, 0)))
}
