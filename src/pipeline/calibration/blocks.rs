//! Taking a model through the steps one block at a time, so that nothing is held for the others.

use std::{mem::take, sync::Arc};

use burn::{module::Module, tensor::Tensor};

use super::{
    data::{Calibration, Run},
    job::{Job, Layer},
    updates::with_weights,
};
use crate::{
    Error, LayerKind, Layers, Result, Step,
    algorithms::total,
    layer::{FloatParam, as_rows, reshaped},
};

/// What the closure of [`Calibration::by_blocks`] is to run.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct BlockCall {
    /// The index of the block.
    pub block: usize,
    /// The index of the batch, by which to find its mask or its positions.
    pub batch: usize,
}

/// What passes from a block to the next, of any rank.
#[derive(Clone)]
struct Hidden {
    rows: Tensor<2>,
    shape: Vec<usize>,
}

impl Hidden {
    fn of<const D: usize>(values: Tensor<D>) -> Self {
        Self { shape: values.dims().into(), rows: as_rows(values.dequantize(), D - 1) }
    }

    fn tensor<const D: usize>(self) -> Tensor<D> {
        reshaped(self.rows, std::array::from_fn(|axis| self.shape[axis]))
    }

    fn untracked(self) -> Self {
        Self { rows: self.rows.without_autodiff(), ..self }
    }
}

type RunBlock<'a, M> = Box<dyn Fn(&M, BlockCall, Hidden) -> Hidden + Send + Sync + 'a>;

pub(crate) struct Blocks<'a, M> {
    layers: Vec<Layers>,
    /// The first block's.
    inputs: Vec<Hidden>,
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
            inputs: inputs.into_iter().map(|own| Hidden::of(own).untracked()).collect(),
            run: Box::new(move |model, call, hidden| Hidden::of(run(model, call, hidden.tensor()))),
        })
    }

    /// All the blocks in turn.
    pub fn output(&self, model: &M, batch: usize) -> Tensor<2> {
        let run = |hidden, block| (self.run)(model, BlockCall { block, batch }, hidden);
        (0..self.layers.len()).fold(self.inputs[batch].clone(), run).rows
    }

    fn alone<'b>(&'b self, block: usize, inputs: &'b [Hidden]) -> Run<'b, M> {
        Calibration::in_floats(move |model, batch| {
            (self.run)(model, BlockCall { block, batch }, inputs[batch].clone()).rows
        })
    }

    /// Puts the block's outputs in the place of its inputs.
    fn advance(&self, model: &M, block: usize, hidden: &mut [Hidden]) -> Result<()> {
        hidden.iter_mut().enumerate().try_for_each(|(batch, own)| {
            *own = (self.run)(model, BlockCall { block, batch }, own.clone()).untracked();
            // Zero times anything else is zero, and 16-bit sums could overflow.
            let is_finite = own.shape.contains(&0) || total(own.rows.clone() * 0.0)? == 0.0;
            is_finite.then_some(()).ok_or(Error::NonFiniteActivations)
        })
    }
}

fn holds(block: &Layers, layer: &Layer) -> bool {
    layer.holders.iter().any(|(name, _)| block.matches(name, layer.kind))
}

impl<M: Module> Job<'_, M> {
    /// [`Self::finish`] for each block's layers in turn, on what the packed ones before it give.
    pub(crate) fn finish_by_blocks(mut self, blocks: &Blocks<'_, M>) -> Result<Self> {
        self.check_blocks(&blocks.layers)?;
        let (recipe, calibration) = (self.recipe, self.calibration);
        let heeds_floats = recipe.steps().iter().any(Step::heeds_floats);
        let mut packed = blocks.inputs.clone();
        let mut floats = if heeds_floats { packed.clone() } else { Vec::new() };
        let (mut waiting, mut done) = (take(&mut self.layers), Vec::new());
        for (block, own) in blocks.layers.iter().enumerate() {
            let runs = [&packed, &floats].map(|inputs| blocks.alone(block, inputs));
            let data = Calibration::of_block(packed.len(), runs);
            let layers = waiting.extract_if(.., |layer| holds(own, layer)).collect();
            let job = Job { layers, calibration: Some(&data), ..self };
            let Job { model, found, layers, .. } = job.finish()?;
            drop(data);
            done.extend(layers);
            self = Job { model, found, layers: Vec::new(), recipe, calibration };
            if block + 1 < blocks.layers.len() {
                let layers = done.iter().filter(|layer| holds(own, layer));
                let weights = layers.filter_map(|layer| Some((layer, layer.packed.as_ref()?)));
                let weights = weights.map(|(layer, own)| Ok((layer, layer.decoded(own)?)));
                let model = self.model.valid();
                blocks.advance(&model, block, &mut floats)?;
                let model = with_weights(model, weights.collect::<Result<Vec<_>>>()?);
                blocks.advance(&model, block, &mut packed)?;
            }
            self.report("blocks", block + 1, blocks.layers.len());
        }
        let steps = recipe.steps().iter().filter(|step| !step.needs_data());
        let plain = recipe.with_steps(steps.cloned().collect());
        let job = Job { layers: waiting, recipe: &plain, calibration: None, ..self };
        let Job { model, found, layers, .. } = job.finish()?;
        done.extend(layers);
        Ok(Job { model, found, layers: done, recipe, calibration })
    }

    /// Only a lookup, which has no inputs to weigh, may be in no block.
    fn check_blocks(&self, blocks: &[Layers]) -> Result<()> {
        let kind = |own: &FloatParam| own.role.map_or(LayerKind::Linear, |own| own.kind);
        let mut names = Vec::from_iter(self.found.values().map(|own| (&own.name[..], kind(own))));
        names.sort_by_key(|own| own.0);
        blocks.iter().try_for_each(|own| own.check_matches(names.iter().copied()))?;
        let is_missed = |layer: &&Layer| {
            layer.kind != LayerKind::Embedding && !blocks.iter().any(|own| holds(own, layer))
        };
        let missed = self.layers.iter().find(is_missed);
        missed.map_or(Ok(()), |layer| Err(Error::Unreached.of_weight(layer.name())))
    }
}
