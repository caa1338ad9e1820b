//! The steps that a recipe can have, and their options.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The largest block size of a Hadamard rotation.
pub(crate) const LARGEST_ROTATION: usize = 1024;

/// A way to lose less than rounding to nearest does. However a recipe lists them, they run in the
/// order of these variants.
///
/// ```
/// use burn_cubequant::{Gptq, prelude::*};
///
/// let recipe = Recipe::new("uint4-g32".parse()?)
///     .step(Step::Importance) // with its default options
///     .step(Step::Gptq(Gptq::default().damping(0.1)));
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Step {
    /// Rotates each `Linear`'s inputs in blocks, which spreads their outliers. It needs no data.
    Hadamard(Hadamard),
    /// AWQ: scales each `Linear`'s inputs so that the weights of the largest are rounded finest.
    Awq(Awq),
    /// SmoothQuant: scales each `Linear`'s inputs so that they are easier to quantize themselves.
    SmoothQuant(SmoothQuant),
    /// Clips each block to its least squared error. It needs no data.
    Mse(ClipSearch),
    /// The same, with each error weighted by its input's mean square: llama.cpp's importance matrix.
    Importance(ClipSearch),
    /// Half-quadratic quantization, which moves offsets and zero points. It needs no data.
    Hqq(Hqq),
    /// GPTQ: corrects each column's rounding error in the others, by the Hessian of the layer's inputs.
    Gptq(Gptq),
    /// Trains the rounding and the scales toward the float model's output.
    LearnedRounding(Descent),
    /// Trains the scales alone toward it.
    Distill(Descent),
}

/// What [`Recipe::step`](crate::Recipe::step) takes: a [`Step`], or a variant's name alone, such as
/// `Step::Mse`, for its default options.
pub trait IntoStep<Marker> {
    /// The step that it stands for.
    fn into_step(self) -> Step;
}

impl IntoStep<()> for Step {
    fn into_step(self) -> Step {
        self
    }
}

impl<Options: Default, F: FnOnce(Options) -> Step> IntoStep<(Options,)> for F {
    fn into_step(self) -> Step {
        self(Options::default())
    }
}

/// Declares options that have defaults, in serde too, and a method to set each. `or` gives the key
/// that an option has in older files.
macro_rules! options {
    ($(#[$doc:meta])* $name:ident {
        $($(#[$field_doc:meta])* $field:ident $(or $old_key:literal)?: $kind:ty = $default:expr,)*
    }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[must_use]
        pub struct $name {
            $($(#[serde(alias = $old_key)])? pub(crate) $field: $kind,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        impl $name {
            $(
                $(#[$field_doc])*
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
        block_size or "side": usize = 128,
        /// The layers that are rotated through the `Linear` before them, and not at run time.
        folds: Vec<Fold> = Vec::new(),
    }
}

options! {
    /// The options of [`Step::Awq`].
    Awq {
        /// The search tries 4 exponents for the inputs' sizes, and then halves their spacing around
        /// the best this many times: up to 8, by default 2.
        refinements: usize = 2,
    }
}

options! {
    /// The options of [`Step::Mse`] and [`Step::Importance`]. With both steps, the latter's count.
    ClipSearch {
        /// How many narrower ranges are tried: up to 1,024, by default 16.
        candidates: usize = 16,
        /// The share of the range that the narrowest clips, by default 0.8.
        max_shrink: f32 = 0.8,
    }
}

options! {
    /// The options of [`Step::Hqq`].
    Hqq {
        /// The order of the norm of the error that is minimized: up to 1, by default 0.7.
        norm: f32 = 0.7,
        /// The most iterations: up to 1,024, by default 20. It stops once the error grows.
        iterations: usize = 20,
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
        /// Whether columns are rounded in order of the Hessian's diagonal, as they are by default.
        /// The groups stay as they are, so it costs nothing at run time.
        act_order: bool = true,
        /// How much of the earlier layers' output error each layer corrects too, by default 0.
        /// Above 0 the float model runs alongside, in twice the time and memory.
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
        /// Multiplies the learning rates, which decay linearly to zero.
        rate: f32 = 1.0,
    }
}

/// Names the norm or `Linear` whose output some `Linear` layers read. A transform of that value is
/// then folded into its parameters, and costs nothing at run time.
///
/// ```
/// use burn_cubequant::{Fold, prelude::*};
/// let fold = Fold::new("mlp_norm", &["gate", "up"]);
/// let recipe = Recipe::new("uint4-g64".parse()?).step(Step::Awq).fold(fold);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fold {
    pub(crate) into: String,
    pub(crate) layers: Vec<String>,
}

impl Hadamard {
    /// The largest block that divides a layer's inputs, unless they are odd.
    pub(crate) fn block_size_for(&self, inputs: usize) -> Option<usize> {
        Some(1 << (inputs | self.block_size).trailing_zeros()).filter(|&size| size > 1)
    }
}

impl Fold {
    /// Both are [patterns](crate::Layers), so one fold serves every block of a model: each layer
    /// goes with the nearest match of `into`, which is a norm or a `Linear`. `layers` must name all
    /// that read its output.
    pub fn new(into: &str, layers: &[&str]) -> Self {
        Self { into: into.into(), layers: layers.iter().map(|&layer| layer.into()).collect() }
    }
}

impl Step {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Hadamard(_) => "hadamard",
            Self::Awq(_) => "awq",
            Self::SmoothQuant(_) => "smooth_quant",
            Self::Mse(_) => "mse",
            Self::Importance(_) => "importance",
            Self::Hqq(_) => "hqq",
            Self::Gptq(_) => "gptq",
            Self::LearnedRounding(_) => "learned_rounding",
            Self::Distill(_) => "distill",
        }
    }

    pub(crate) fn needs_data(&self) -> bool {
        !matches!(self, Self::Hadamard(_) | Self::Mse(_) | Self::Hqq(_))
    }

    /// Whether it compares what the packed layers give with what the float ones do.
    pub(crate) fn needs_float_model(&self) -> bool {
        matches!(self, Self::LearnedRounding(_) | Self::Distill(_))
            || matches!(self, Self::Gptq(gptq) if gptq.correction > 0.0)
    }

    pub(super) fn scales_inputs(&self) -> bool {
        matches!(self, Self::Awq(_) | Self::SmoothQuant(_))
    }

    fn check(&self) -> Result<()> {
        fn within<T: PartialOrd + ToString>(
            option: &'static str,
            value: T,
            range: RangeInclusive<T>,
            expected: &'static str,
        ) -> Result<()> {
            let error = || Error::setting(option, expected, value.to_string());
            range.contains(&value).then_some(()).ok_or_else(error)
        }
        let share = |option, value: f32| within(option, value, 0.0..=1.0, "a number from 0 to 1");
        let count = |option, value: usize| within(option, value, 0..=1024, "at most 1024");
        match *self {
            Self::Hadamard(Hadamard { block_size: size, .. }) => {
                let is_valid = size.is_power_of_two() && (2..=LARGEST_ROTATION).contains(&size);
                let error =
                    Error::setting("block_size", "a power of two from 2 to 1024", size.to_string());
                is_valid.then_some(()).ok_or(error)
            }
            Self::Awq(Awq { refinements }) => {
                within("refinements", refinements, 0..=8, "at most 8")
            }
            Self::SmoothQuant(SmoothQuant { strength }) => share("strength", strength),
            Self::Mse(ClipSearch { candidates, max_shrink })
            | Self::Importance(ClipSearch { candidates, max_shrink }) => {
                count("candidates", candidates).and(share("max_shrink", max_shrink))
            }
            Self::Hqq(Hqq { norm, iterations }) => {
                share("norm", norm).and(count("iterations", iterations))
            }
            Self::Gptq(Gptq { damping, correction, .. }) => {
                share("damping", damping).and(share("correction", correction))
            }
            Self::LearnedRounding(Descent { rate, batches, .. })
            | Self::Distill(Descent { rate, batches, .. }) => {
                within("rate", rate, 0.0..=20.0, "a number from 0 to 20")?;
                within("batches", batches, 1..=64, "from 1 to 64 a step")
            }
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
                let expected = "each once, and one that scales inputs";
                return Err(Error::setting("steps", expected, actual));
            }
        }
        Ok(())
    }
}
