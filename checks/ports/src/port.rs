//! What the models have in common.

use anyhow::Result;
use burn::{nn::Embedding, prelude::*, tensor::activation::log_softmax};
use burn_cubequant::Checkpoint;
use tokenizers::Tokenizer;

pub trait Port: Module {
    /// On the Hugging Face hub.
    const NAME: &str;
    /// From parts of the model's paths to parts of the checkpoint's names, in order.
    const RENAMES: &[(&str, &str)];
    type Input;

    /// The checkpoint with a tensor for each parameter, and no other.
    fn arranged(file: Checkpoint) -> burn_cubequant::Result<Checkpoint> {
        Ok(file)
    }

    fn init(device: &Device) -> Self;
    fn input(file: &[u8], tokenizer: Tokenizer, device: &Device) -> Result<Self::Input>;
    fn run(&self, input: &Self::Input) -> Tensor<2>;
    /// The same by `qforward`, if the port has that form.
    fn run_packed(&self, _input: &Self::Input) -> Option<Tensor<2>> {
        None
    }
    /// How near this model's output, `actual`, is to the float model's.
    fn quality(&self, input: &Self::Input, expected: Tensor<2>, actual: Tensor<2>) -> String;
}

pub fn batch(ids: &[u32], device: &Device) -> Tensor<2, Int> {
    Tensor::<1, Int>::from_data(ids, device).unsqueeze()
}

pub fn positions(length: usize, device: &Device) -> Tensor<2, Int> {
    Tensor::<1, Int>::arange(0..length as i64, device).unsqueeze()
}

/// A row of logits for each token of one sequence.
pub fn tied_head(words: &Embedding, hidden: Tensor<3>) -> Tensor<2> {
    hidden.squeeze_dim::<2>(0).matmul(words.weight.val().transpose())
}

/// The mean over rows of logits, in nats.
pub fn divergence(expected: Tensor<2>, actual: Tensor<2>) -> f64 {
    let [expected, actual] = [expected, actual].map(|logits| log_softmax(logits, 1));
    ((expected.clone() - actual) * expected.exp()).sum_dim(1).mean().into_scalar()
}
