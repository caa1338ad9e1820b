//! Showing how far long work has come.

use std::{sync::LazyLock, time::Duration};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

/// A stage that ends sooner draws nothing.
const DELAY: Duration = Duration::from_millis(500);
const TEMPLATE: &str = "{msg:>16} [{bar:30}] {pos}/{len}, {eta} left";

/// It draws on stderr, and only if that is a terminal.
static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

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

pub(crate) enum Progress<'a> {
    Terminal,
    Callback(Box<dyn Fn(StepProgress<'_>) + 'a>),
    Silent,
}

impl Progress<'_> {
    /// For the stages within one block, which a callback is not told of.
    pub fn nested(&self) -> Progress<'static> {
        if matches!(self, Self::Terminal) { Progress::Terminal } else { Progress::Silent }
    }

    pub fn stage(&self, name: &'static str, total: usize) -> Stage<'_> {
        Stage { progress: self, name, done: 0, total, bar: self.bar(name, total) }
    }

    fn bar(&self, name: &'static str, total: usize) -> Option<ProgressBar> {
        if !matches!(self, Self::Terminal) || BARS.is_hidden() {
            return None;
        }
        let style = ProgressStyle::with_template(TEMPLATE).ok()?.progress_chars("=> ");
        Some(BARS.add(ProgressBar::new(total as u64).with_style(style).with_message(name)))
    }
}

/// Its bar is cleared when it is dropped, after an error too.
pub(crate) struct Stage<'a> {
    progress: &'a Progress<'a>,
    name: &'static str,
    done: usize,
    total: usize,
    bar: Option<ProgressBar>,
}

impl Stage<'_> {
    pub fn advance(&mut self) {
        self.done += 1;
        if let Progress::Callback(callback) = self.progress {
            callback(StepProgress { stage: self.name, done: self.done, total: self.total });
        }
        if let Some(bar) = self.bar.as_ref().filter(|bar| bar.elapsed() > DELAY) {
            bar.set_position(self.done as u64);
        }
    }
}

impl Drop for Stage<'_> {
    fn drop(&mut self) {
        self.bar.iter().for_each(ProgressBar::finish_and_clear);
    }
}
