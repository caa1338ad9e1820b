//! The data that steps are calibrated on, and how the model is run on it.

use std::{
    fmt,
    thread::{Builder, Scope, ScopedJoinHandle},
};

use burn::tensor::{DType, Tensor};

use crate::{Error, Result, model::matrix::as_rows};

/// Each batch takes a thread, and two under [`Gptq::correction`](crate::Gptq::correction).
const MOST_BATCHES: usize = 2048;

/// Batches, and a closure that runs a model of type `M` on one.
#[must_use]
pub struct Calibration<'a, M> {
    pub(super) batches: usize,
    pub(super) run: Run<'a, M>,
    pub(super) has_logits: bool,
    observer: Box<dyn Fn(StepProgress<'_>) + 'a>,
}

/// Gives the output for the batch of this index, as a matrix.
pub(super) type Run<'a, M> = Box<dyn Fn(&M, usize) -> Tensor<2> + Sync + 'a>;

/// Starts a thread that runs the model, with the stack of a program's main thread.
pub(super) fn spawn<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> Result<ScopedJoinHandle<'scope, T>> {
    Ok(Builder::new().stack_size(8 << 20).spawn_scoped(scope, work)?)
}

/// How far one stage of calibration has come.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct StepProgress<'a> {
    /// Such as `gptq` or `distill`.
    pub stage: &'a str,
    /// The layers or the batches so far.
    pub done: usize,
    /// All that there will be.
    pub total: usize,
}

impl<'a, M> Calibration<'a, M> {
    /// `run` returns the model's logits, with the classes on the last axis. It is called several
    /// times for each batch, on other threads, with the model in evaluation mode.
    pub fn new<B: Clone + Sync + 'a, const D: usize>(
        batches: impl IntoIterator<Item = B>,
        run: impl Fn(&M, B) -> Tensor<D> + Sync + 'a,
    ) -> Self {
        let batches = Vec::from_iter(batches.into_iter().take(MOST_BATCHES + 1));
        Self {
            batches: batches.len(),
            run: Box::new(move |model, index| {
                as_rows(run(model, batches[index].clone()).dequantize().cast(DType::F32), D - 1)
            }),
            has_logits: true,
            observer: Box::new(|_| {}),
        }
    }

    /// Says that `run` returns other values than logits. They are then judged by their squared
    /// error, and not by KL divergence.
    pub fn features(self) -> Self {
        Self { has_logits: false, ..self }
    }

    /// Calls `observer` after each layer or batch.
    pub fn on_progress(self, observer: impl Fn(StepProgress<'_>) + 'a) -> Self {
        Self { observer: Box::new(observer), ..self }
    }

    pub(super) fn report(&self, stage: &str, done: usize, total: usize) {
        (self.observer)(StepProgress { stage, done, total });
    }

    pub(in crate::model) fn check(&self) -> Result<()> {
        let actual = match self.batches {
            0 => "none",
            1..=MOST_BATCHES => return Ok(()),
            _ => "more; make each larger",
        };
        Err(Error::setting("calibration", "from 1 to 2048 batches", actual.into()))
    }

    /// Runs every batch.
    pub(in crate::model) fn show(&self, model: &M) {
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
