//! The ways to quantize that the examples offer.

use burn_cubequant::{Descent, Gptq, prelude::*};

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
        match self {
            Self::Rtn => recipe,
            Self::Mse => recipe.step(Step::Mse),
            Self::Hqq => recipe.step(Step::Hqq),
            Self::Awq => recipe.step(Step::Awq).step(Step::Importance),
            Self::Gptq => recipe.step(Step::Importance).step(Step::Gptq),
            Self::Best => recipe
                .step(Step::Hadamard)
                .step(Step::Awq)
                .step(Step::Importance)
                .step(Step::Gptq(Gptq::default().correction(0.5)))
                .step(Step::Distill(Descent::default().steps(32).batches(2).rate(3.0))),
        }
    }
}
