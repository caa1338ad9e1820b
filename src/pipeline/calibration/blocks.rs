//! A model as a chain of blocks, each of which can run alone.

use std::sync::Arc;

use burn::tensor::Tensor;

use super::run::Hidden;
use crate::{Error, Layers, Result, algorithms::total, quantizer::Padding};

/// What the closure of [`Calibration::by_blocks`](crate::Calibration::by_blocks) is to run.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct BlockCall {
    /// The index of the block.
    pub block: usize,
    /// The index of the batch, by which to find its mask or its positions.
    pub batch: usize,
}

type RunBlock<'a, M> = Box<dyn Fn(&M, BlockCall, Hidden) -> Hidden + Send + Sync + 'a>;

pub(crate) struct Blocks<'a, M> {
    pub layers: Vec<Layers>,
    /// The first block's.
    pub inputs: Vec<Hidden>,
    run: RunBlock<'a, M>,
}

impl<'a, M: 'a> Blocks<'a, M> {
    pub fn new<const D: usize>(
        layers: Vec<Layers>,
        inputs: Vec<Tensor<D>>,
        run: impl Fn(&M, BlockCall, Tensor<D>) -> Tensor<D> + Send + Sync + 'a,
    ) -> Arc<Self> {
        Arc::new(Self {
            layers,
            inputs: inputs.into_iter().map(|input| Hidden::of(input).untracked()).collect(),
            run: Box::new(move |model, call, hidden| Hidden::of(run(model, call, hidden.tensor()))),
        })
    }

    /// All the blocks in turn.
    pub fn output(&self, model: &M, batch: usize) -> Hidden {
        let run = |hidden, block| (self.run)(model, BlockCall { block, batch }, hidden);
        (0..self.layers.len()).fold(self.inputs[batch].clone(), run)
    }

    /// One block's output for one batch.
    pub fn block_output(&self, model: &M, call: BlockCall, inputs: &[Hidden]) -> Hidden {
        (self.run)(model, call, inputs[call.batch].clone())
    }

    /// Puts the block's outputs in the place of its inputs.
    pub fn advance(
        &self,
        model: &M,
        block: usize,
        hidden: &mut [Hidden],
        padding: &[Padding],
    ) -> Result<()> {
        hidden.iter_mut().enumerate().try_for_each(|(batch, state)| {
            *state = (self.run)(model, BlockCall { block, batch }, state.clone()).untracked();
            let rows = state.clone().unpadded(padding.get(batch))?;
            // Only NaN and infinities survive a product with zero, and a plain 16-bit sum could
            // overflow.
            let is_finite = rows.dims().contains(&0) || total(rows * 0.0)? == 0.0;
            is_finite.then_some(()).ok_or(Error::NonFiniteActivations)
        })
    }
}
