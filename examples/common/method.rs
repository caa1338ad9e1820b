//! The ways to quantize that the examples offer.

use std::{cell::Cell, time::Instant};

use burn_cubequant::{Descent, Gptq, Hadamard, StepProgress, prelude::*};

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Method {
    /// Rounding to nearest.
    Rtn,
    /// Clipping by least squared error.
    Mse,
    /// Half-quadratic quantization, for schemes with offsets.
    Hqq,
    /// Activation-aware scaling, and clipping by importance.
    Awq,
    /// Clipping by importance, and GPTQ.
    Gptq,
    /// Rotation, scaling, GPTQ against the float model's inputs, and distilled scales.
    Best,
}

impl Method {
    pub fn added_to(self, recipe: Recipe) -> Recipe {
        let steps = match self {
            Self::Rtn => vec![],
            Self::Mse => vec![Step::Mse],
            Self::Hqq => vec![Step::Hqq],
            Self::Awq => vec![Step::Awq, Step::Importance],
            Self::Gptq => vec![Step::Importance, Step::Gptq(Gptq::default())],
            Self::Best => vec![
                Step::Hadamard(Hadamard::default()),
                Step::Awq,
                Step::Importance,
                Step::Gptq(Gptq::default().correction(0.5)),
                Step::Distill(Descent::default().steps(32).batches(2).rate(3.0)),
            ],
        };
        steps.into_iter().fold(recipe, Recipe::step)
    }
}

/// Keeps a line for each stage.
pub fn show_progress() -> impl Fn(StepProgress<'_>) {
    let start = Cell::new(Instant::now());
    move |StepProgress { stage, done, total, .. }| {
        eprint!("\r{stage}: {done} of {total}");
        if done == total {
            eprintln!(", {:.0} s", start.replace(Instant::now()).elapsed().as_secs_f64());
        }
    }
}
