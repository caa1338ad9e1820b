//! The stages of a run. Each reads what it needs from the work folder, and saves what it makes there.

use super::TextMethod;
use crate::llm::Config;

/// A budget's survey reads only some of the windows, and ends in costs where rounding ends in codes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    Survey,
    Round,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stage {
    Embed,
    /// Runs a block. GPTQ rounds it too.
    Forward(usize),
    /// Sums the head's Hessian, and starts the gradients.
    Head,
    Backward(Pass, usize),
    /// The embedding and the head.
    Ends(Pass),
}

impl Stage {
    pub fn all(blocks: usize, method: TextMethod, has_budget: bool) -> Vec<Self> {
        let mut stages = vec![Self::Embed];
        stages.extend((0..blocks).map(Self::Forward).chain([Self::Head]));
        for pass in has_budget.then_some(Pass::Survey).into_iter().chain([Pass::Round]) {
            let backward = (0..blocks).rev().filter(|_| method == TextMethod::Yaqa);
            stages.extend(backward.map(|at| Self::Backward(pass, at)).chain([Self::Ends(pass)]));
        }
        stages
    }

    pub fn describe(self, blocks: usize) -> String {
        match self {
            Self::Embed => "embedding the text".into(),
            Self::Forward(at) => format!("forward, block {} of {blocks}", at + 1),
            Self::Head => "the head".into(),
            Self::Backward(Pass::Survey, at) => format!("measuring block {} of {blocks}", at + 1),
            Self::Backward(Pass::Round, at) => format!("rounding block {} of {blocks}", at + 1),
            Self::Ends(Pass::Survey) => "measuring the embedding".into(),
            Self::Ends(Pass::Round) => "rounding the embedding".into(),
        }
    }

    /// Its time for one window, in forward passes of a block.
    pub fn work(self, config: &Config, method: TextMethod) -> usize {
        let head = config.vocabulary.div_ceil(2 * config.width + 3 * config.inner);
        match (self, method) {
            (Self::Embed, _) | (Self::Head, TextMethod::Gptq) => 0,
            (Self::Forward(_), TextMethod::Yaqa) => 1,
            (Self::Forward(_), TextMethod::Gptq) | (Self::Ends(_), _) => 3,
            (Self::Head, TextMethod::Yaqa) => 3 * head,
            (Self::Backward(..), _) => 5,
        }
    }
}

/// The names of the work folder's files. Block `n` has the states `n` before it, and `n + 1` after.
pub(super) mod files {
    use super::Pass;

    pub const HEAD: &str = "head";

    pub fn hidden(at: usize) -> String {
        format!("hidden-{at}")
    }

    /// Both passes start from the head's gradients.
    pub fn gradient(pass: Pass, at: usize, blocks: usize) -> String {
        let is_own = pass == Pass::Survey && at < blocks;
        format!("{}gradient-{at}", if is_own { "survey-" } else { "" })
    }

    /// The embedding and the head count as one more block.
    pub fn result(pass: Pass, at: usize) -> String {
        format!("{}-{at}", if pass == Pass::Survey { "costs" } else { "weights" })
    }
}
