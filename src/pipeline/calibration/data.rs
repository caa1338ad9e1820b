//! The data that steps are calibrated on, and how the model is run on it.

use std::{fmt, sync::Arc};

use burn::tensor::{DType, Tensor};

use super::blocks::{BlockCall, Blocks, Hidden};
use crate::{Error, Layers, Result, layer::as_rows};

/// Each batch takes a coroutine's stack, and two under
/// [`Gptq::correction`](crate::Gptq::correction).
const MOST_BATCHES: usize = 2048;

/// Batches, and a closure that runs a model of type `M` on one. It is the data for a recipe's
/// steps, for observers and for a [`Budget`](crate::Budget).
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
    on_progress: Box<dyn Fn(StepProgress<'_>) + 'a>,
}

/// Gives the output for the batch of this index, as a matrix.
pub(crate) type Run<'a, M> = Box<dyn Fn(&M, usize) -> Tensor<2> + Sync + 'a>;

/// How far one stage of calibration has come.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct StepProgress<'a> {
    /// Such as `gptq` or `distill`.
    pub stage: &'a str,
    /// The layers, the batches or the blocks so far.
    pub done: usize,
    /// All that there will be.
    pub total: usize,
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
        let run = move |model: &M, index: usize| run(model, batches[index].clone());
        Self::of(count, Self::in_floats(run))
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
        let run = Self::in_floats(move |model, batch| all.output(model, batch));
        Self { blocks: Some(blocks), ..Self::of(count, run).features() }
    }

    /// For one block, on the outputs of the `packed` blocks before it, and of the `floats` ones.
    pub(super) fn of_block(
        blocks: &'a Blocks<'_, M>,
        block: usize,
        packed: &'a [Hidden],
        floats: &'a [Hidden],
    ) -> Self {
        let [run, run_floats] = [packed, floats].map(|inputs| {
            Self::in_floats(move |model, batch| {
                blocks.block_output(model, BlockCall { block, batch }, inputs)
            })
        });
        Self { run_floats: Some(run_floats), ..Self::of(packed.len(), run).features() }
    }

    fn of(batches: usize, run: Run<'a, M>) -> Self {
        let on_progress = Box::new(|_: StepProgress<'_>| {});
        Self { batches, run, run_floats: None, blocks: None, has_logits: true, on_progress }
    }

    fn in_floats<const D: usize>(run: impl Fn(&M, usize) -> Tensor<D> + Sync + 'a) -> Run<'a, M> {
        Box::new(move |model, batch| {
            as_rows(run(model, batch).dequantize().cast(DType::F32), D - 1)
        })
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

    /// Calls `callback` after each layer, batch or block.
    pub fn on_progress(self, callback: impl Fn(StepProgress<'_>) + 'a) -> Self {
        Self { on_progress: Box::new(callback), ..self }
    }

    pub(crate) fn report(&self, stage: &str, done: usize, total: usize) {
        (self.on_progress)(StepProgress { stage, done, total });
    }

    pub(crate) fn check(&self) -> Result<()> {
        let actual = match self.batches {
            0 => "none",
            1..=MOST_BATCHES => return Ok(()),
            _ => "more; make each larger",
        };
        Err(Error::setting("calibration", "from 1 to 2048 batches", actual.into()))
    }

    /// Runs every batch.
    pub(crate) fn run_all(&self, model: &M) {
        for batch in 0..self.batches {
            drop((self.run)(model, batch));
            self.report("observers", batch + 1, self.batches);
        }
    }
}

impl<M> fmt::Debug for Calibration<'_, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Calibration").field("batches", &self.batches).finish_non_exhaustive()
    }
}
