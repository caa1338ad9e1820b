//! The data that steps are calibrated on, and how the model is run on it.

use std::{fmt, sync::Arc};

use burn::tensor::{Bool, Tensor};

use super::{
    blocks::{BlockCall, Blocks},
    progress::{Progress, StepProgress},
    run::{Hidden, Run},
};
use crate::{Error, Layers, Result, quantizer::Padding};

/// Each batch takes a coroutine's stack, and two under
/// [`Gptq::correction`](crate::Gptq::correction).
const MOST_BATCHES: usize = 2048;

/// Batches, and a closure that runs a model of type `M` on one. It is the data for a recipe's
/// steps, for observers, for a [`Budget`](crate::Budget) and for a
/// [`Comparison`](crate::Comparison).
///
/// ```
/// # use burn::{nn::{Linear, LinearConfig}, prelude::*};
/// # use burn_cubequant::prelude::*;
/// let device = Device::flex();
/// let batches = (1..4).map(|size| Tensor::<2>::ones([size, 64], &device));
/// let data = Calibration::new(batches, Linear::qforward).features();
/// let recipe = Recipe::new("int8-channel".parse()?)
///     .step(Step::Gptq)
///     .inputs("*", ActivationQuant::observed("uint8".parse()?, Observer::MinMax));
/// let (layer, _) = LinearConfig::new(64, 8).init(&device).quantize_calibrated(&recipe, &data)?;
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[must_use]
pub struct Calibration<'a, M> {
    pub(crate) batches: usize,
    pub(crate) run: Run<'a, M>,
    /// For the float model, if its inputs are not the packed one's.
    run_floats: Option<Run<'a, M>>,
    pub(crate) blocks: Option<Arc<Blocks<'a, M>>>,
    pub(crate) has_logits: bool,
    pub(crate) progress: Progress<'a>,
    /// What was wrong with the masks, which [`Self::check`] returns.
    bad_masks: Option<Error>,
}

impl<'a, M> Calibration<'a, M> {
    /// `run` returns the model's logits, with the classes on the last axis, or see
    /// [`features`](Self::features). It may be called several times for each batch, on other
    /// threads, with the model in evaluation mode.
    ///
    /// All batches are held, up to 2,048. If they do not fit in memory, pass indices or paths, and
    /// load each in `run`.
    pub fn new<B: Clone + Sync + 'a, const D: usize>(
        batches: impl IntoIterator<Item = B>,
        run: impl Fn(&M, B) -> Tensor<D> + Sync + 'a,
    ) -> Self {
        let batches = Vec::from_iter(batches.into_iter().take(MOST_BATCHES + 1));
        let count = batches.len();
        let run = move |model: &M, index: usize| Hidden::of(run(model, batches[index].clone()));
        Self::of(count, Run::new(run))
    }

    /// Takes one block of the model through all the steps before the next, so that what they hold
    /// does not grow with depth, however the layers are called. Steps that train then aim at each
    /// block's own output.
    ///
    /// `blocks` names the layers of each, in the order in which they run, and `batches` are the
    /// first one's inputs. `run` returns one block's output, which is the next one's input. An
    /// `Embedding` that is in no block gets only the steps that need no data.
    pub fn by_blocks<const D: usize>(
        blocks: impl IntoIterator<Item = impl Into<Layers>>,
        batches: impl IntoIterator<Item = Tensor<D>>,
        run: impl Fn(&M, BlockCall, Tensor<D>) -> Tensor<D> + Send + Sync + 'a,
    ) -> Self
    where
        M: 'a,
    {
        let batches = Vec::from_iter(batches.into_iter().take(MOST_BATCHES + 1));
        let count = batches.len();
        let blocks = Blocks::new(blocks.into_iter().map(Into::into).collect(), batches, run);
        let all = blocks.clone();
        let run = Run::new(move |model, batch| all.output(model, batch));
        Self { blocks: Some(blocks), ..Self::of(count, run).features() }
    }

    /// For one block, on the outputs of the `packed` blocks before it, and of the `floats` ones.
    pub(super) fn of_block(
        &self,
        blocks: &'a Blocks<'_, M>,
        block: usize,
        packed: &'a [Hidden],
        floats: &'a [Hidden],
    ) -> Self {
        let [run, run_floats] = [packed, floats].map(|inputs| Run {
            padding: self.run.padding.clone(),
            ..Run::new(move |model, batch| {
                blocks.block_output(model, BlockCall { block, batch }, inputs)
            })
        });
        let progress = self.progress.nested();
        Self { run_floats: Some(run_floats), progress, ..Self::of(packed.len(), run).features() }
    }

    fn of(batches: usize, run: Run<'a, M>) -> Self {
        Self {
            batches,
            run,
            run_floats: None,
            blocks: None,
            has_logits: true,
            progress: Progress::Terminal,
            bad_masks: None,
        }
    }

    /// Gives the float model's output.
    pub(super) fn run_floats(&self) -> &Run<'a, M> {
        self.run_floats.as_ref().unwrap_or(&self.run)
    }

    /// Says that `run` returns other values than logits. They are then judged by their squared
    /// error, and not by KL divergence.
    pub fn features(self) -> Self {
        Self { has_logits: false, ..self }
    }

    /// Keeps padding out of every statistic, loss and observer. There is a mask for each batch, such
    /// as `[batch, tokens]`, which is true at the padding, as Burn's `mask_pad` is. The closure must
    /// still give the model its own attention mask.
    ///
    /// The closure's output needs a row for each position of the mask, or for each sample.
    ///
    /// ```
    /// # use burn::{nn::{Linear, LinearConfig}, prelude::*};
    /// # use burn_cubequant::prelude::*;
    /// let device = Device::flex();
    /// let mask = Tensor::<2, Bool>::from_data([[false, false, true], [false, true, true]], &device);
    /// let batch = Tensor::<3>::ones([2, 3, 64], &device);
    /// let data = Calibration::new([batch], Linear::qforward).features().mask_pad([mask]);
    /// let recipe = Recipe::new("uint4-g32".parse()?).step(Step::Gptq);
    /// let (layer, _) = LinearConfig::new(64, 8).init(&device).quantize_calibrated(&recipe, &data)?;
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    pub fn mask_pad<const D: usize>(
        mut self,
        masks: impl IntoIterator<Item = Tensor<D, Bool>>,
    ) -> Self {
        let masks = masks.into_iter().take(self.batches + 1).map(Padding::new);
        let checked = masks.collect::<Result<Arc<[_]>>>().and_then(|masks| {
            let (expected, actual) = match masks.iter().position(Padding::is_all) {
                _ if masks.len() > self.batches => ("a mask for each batch", "more".into()),
                _ if masks.len() < self.batches => {
                    ("a mask for each batch", format!("{} for {}", masks.len(), self.batches))
                }
                Some(batch) => ("true at the padding only", format!("all true in batch {batch}")),
                None => return Ok(masks),
            };
            Err(Error::setting("mask_pad", expected, actual))
        });
        self.bad_masks = checked.map(|masks| self.run.padding = masks).err();
        self
    }

    /// Calls `callback` after each layer, batch or block. It replaces the default, which is a bar
    /// with the time left, on stderr if that is a terminal.
    pub fn on_progress(self, callback: impl Fn(StepProgress<'_>) + 'a) -> Self {
        Self { progress: Progress::Callback(Box::new(callback)), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let actual = match self.batches {
            0 => "none",
            1..=MOST_BATCHES => return self.bad_masks.clone().map_or(Ok(()), Err),
            _ => "more; make each larger",
        };
        Err(Error::setting("calibration", "from 1 to 2048 batches", actual.into()))
    }

    /// Shows every batch to the model's observers.
    pub(crate) fn run_observers(&self, model: &M) -> Result<()> {
        let mut stage = self.progress.stage("observers", self.batches);
        for batch in 0..self.batches {
            // The output is not needed, but it shows whether the mask is this batch's.
            Padding::observing(self.run.padding.get(batch), || self.run.output(model, batch))?;
            stage.advance();
        }
        Ok(())
    }
}

impl<M> fmt::Debug for Calibration<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Calibration").field("batches", &self.batches).finish_non_exhaustive()
    }
}
