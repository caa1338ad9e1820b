//! The steps that a recipe can have, and their options.

use serde::{Deserialize, Serialize};

use super::steps::Descent;
use crate::{Error, Result, algorithms::transform::LARGEST_ROTATION};

/// A way to lose less than rounding to nearest does. However a recipe lists them, they run in the
/// order of these variants.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Step {
    /// Rotates each `Linear`'s inputs in blocks, which spreads their outliers. It needs no data.
    Hadamard(Hadamard),
    /// Scales each `Linear`'s inputs so that those that matter most are rounded finest.
    Awq,
    /// Scales them so that they are easier to quantize themselves.
    SmoothQuant(SmoothQuant),
    /// Clips each block to its least squared error. It needs no data.
    Mse,
    /// The same, with each input's error weighed by how large that input gets.
    Importance,
    /// Half-quadratic quantization, which moves offsets and zero points. It needs no data.
    Hqq,
    /// Makes up for each input's rounding error in the others, layer after layer.
    Gptq(Gptq),
    /// Trains the rounding and the scales toward the float model's output.
    LearnedRounding(Descent),
    /// Trains the scales alone toward it.
    Distill(Descent),
}

/// Declares options that have defaults, in serde too, and a method to set each.
macro_rules! options {
    ($(#[$doc:meta])* $name:ident { $($(#[$own:meta])* $field:ident: $kind:ty = $default:expr,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[must_use]
        pub struct $name {
            $(pub(crate) $field: $kind,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        impl $name {
            $(
                $(#[$own])*
                pub fn $field(mut self, $field: $kind) -> Self {
                    self.$field = $field;
                    self
                }
            )*
        }
    };
}

options! {
    /// The options of [`Step::Hadamard`].
    Hadamard {
        /// The largest block: a power of two from 2 to 1,024, by default 128. A layer gets the
        /// largest that divides its inputs.
        side: usize = 128,
        /// The layers that are rotated through the `Linear` before them, and not at run time.
        folds: Vec<Fold> = Vec::new(),
    }
}

options! {
    /// The options of [`Step::SmoothQuant`].
    SmoothQuant {
        /// The share of the inputs' range that moves into the weights, by default 0.5.
        strength: f32 = 0.5,
    }
}

options! {
    /// The options of [`Step::Gptq`]. A weight whose input was always zero is rounded to nearest.
    Gptq {
        /// What is added to the Hessian's diagonal, as a share of its mean, by default 0.01. It is
        /// raised until the Hessian can be factored.
        damping: f32 = 0.01,
        /// Whether the largest inputs are rounded first, as they are by default. The groups stay as
        /// they are, so it costs nothing at run time.
        act_order: bool = true,
        /// The share of the error of the layers before that each layer makes up for too, by default
        /// 0. Any more runs the float model alongside, in twice the time and memory.
        correction: f32 = 0.0,
    }
}

options! {
    /// The options of [`Step::LearnedRounding`] and [`Step::Distill`].
    Descent {
        /// How many steps are taken, by default 128.
        steps: usize = 128,
        /// How many batches a step runs side by side, from 1, the default, to 64. On Flex, two
        /// keep more cores busy, in twice the memory.
        batches: usize = 1,
        /// What the learning rates are multiplied by. They fall to zero in a line.
        rate: f32 = 1.0,
    }
}

/// Names the neighbour that gives some `Linear` layers their input, so that a transform of that
/// input costs nothing at run time.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fold {
    pub(crate) into: String,
    pub(crate) layers: Vec<String>,
}

impl Fold {
    /// Both are [patterns](crate::Layers), so one fold serves every block of a model: each layer
    /// goes with the nearest match of `into`, which is a norm or a `Linear`. `layers` must name all
    /// that read its output.
    pub fn new(into: &str, layers: &[&str]) -> Self {
        Self { into: into.into(), layers: layers.iter().map(|&own| own.into()).collect() }
    }
}

impl Step {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Hadamard(_) => "hadamard",
            Self::Awq => "awq",
            Self::SmoothQuant(_) => "smooth_quant",
            Self::Mse => "mse",
            Self::Importance => "importance",
            Self::Hqq => "hqq",
            Self::Gptq(_) => "gptq",
            Self::LearnedRounding(_) => "learned_rounding",
            Self::Distill(_) => "distill",
        }
    }

    pub(crate) fn needs_data(&self) -> bool {
        !matches!(self, Self::Hadamard(_) | Self::Mse | Self::Hqq)
    }

    /// Whether it compares what the packed layers give with what the float ones do.
    pub(crate) fn heeds_floats(&self) -> bool {
        matches!(self, Self::LearnedRounding(_) | Self::Distill(_))
            || matches!(self, Self::Gptq(own) if own.correction > 0.0)
    }

    pub(crate) fn scales_inputs(&self) -> bool {
        matches!(self, Self::Awq | Self::SmoothQuant(_))
    }

    fn check(&self) -> Result<()> {
        let share = |setting, value: f32| match (0.0..=1.0).contains(&value) {
            true => Ok(()),
            false => Err(Error::setting(setting, "a number from 0 to 1", value.to_string())),
        };
        match self {
            Self::Hadamard(Hadamard { side, .. })
                if !side.is_power_of_two() || !(2..=LARGEST_ROTATION).contains(side) =>
            {
                Err(Error::setting("side", "a power of two from 2 to 1024", side.to_string()))
            }
            Self::SmoothQuant(own) => share("strength", own.strength),
            Self::Gptq(own) => {
                share("damping", own.damping).and(share("correction", own.correction))
            }
            Self::LearnedRounding(own) | Self::Distill(own)
                if !(0.0..=20.0).contains(&own.rate) =>
            {
                Err(Error::setting("rate", "a number from 0 to 20", own.rate.to_string()))
            }
            Self::LearnedRounding(own) | Self::Distill(own) if !(1..=64).contains(&own.batches) => {
                Err(Error::setting("batches", "from 1 to 64 a step", own.batches.to_string()))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn check_all(steps: &[Self]) -> Result<()> {
        for (at, step) in steps.iter().enumerate() {
            step.check()?;
            let clashes = |other: &&Self| {
                other.name() == step.name() || (other.scales_inputs() && step.scales_inputs())
            };
            if let Some(other) = steps[..at].iter().find(clashes) {
                let actual = format!("`{}` and `{}`", other.name(), step.name());
                return Err(Error::setting(
                    "steps",
                    "each once, and one that scales inputs",
                    actual,
                ));
            }
        }
        Ok(())
    }
}
