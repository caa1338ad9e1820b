//! What a user asks for and is told: recipes, their steps, and reports. This is data alone.

mod defaults;
mod report;
mod role;
mod selection;
mod serialization;
mod steps;
pub(crate) mod table;

use cubequant::Scheme;
use serde::{Deserialize, Serialize};

use self::serialization::read_steps;
pub(crate) use self::{
    defaults::{Candidate, Choice, choose_schemes, spared_notes},
    report::{bits_per_weight, short_block_note},
    role::WeightRole,
    serialization::scheme_or_none,
    steps::LARGEST_ROTATION,
};
pub use self::{
    report::{Calibrated, DataSource, FloatReport, Report, WeightReport},
    role::Role,
    selection::{LayerKind, Layers},
    steps::{Awq, ClipSearch, Descent, Fold, Gptq, Hadamard, Hqq, IntoStep, SmoothQuant, Step},
};
use crate::{ActivationQuant, Error, Learned, Result};

/// A default scheme, and rules that override it. The last rule that matches a weight wins.
///
/// The default spares the layers that it would ruin, and gives them 8 bits. A rule is followed as
/// it is. In both, a bare name under 8 bits has its usual groups, so `int4` is `int4-g32`, and
/// `int4-tensor` asks for one scale.
///
/// ```
/// use burn_cubequant::prelude::*;
///
/// let recipe = Recipe::new("uint4-g32".parse()?)
///     .with(LayerKind::Embedding, "int8-g32".parse()?)
///     .skip("layers.0");
/// let json = r#"{
///     "default": "uint4-g32",
///     "rules": [
///         { "kind": "embedding", "scheme": "int8-g32" },
///         { "pattern": "layers.0", "scheme": "none" }
///     ]
/// }"#;
/// assert_eq!(recipe, serde_json::from_str(json)?);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct Recipe {
    #[serde(with = "scheme_or_none")]
    default: Option<Scheme>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    uniform: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    weights: Vec<Declaration>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    rules: Vec<Rule>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    inputs: Vec<ActivationRule>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    outputs: Vec<ActivationRule>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    learn: Option<Learned>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    start_after: Option<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty", deserialize_with = "read_steps")]
    pub(crate) steps: Vec<Step>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) folds: Vec<Fold>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) folded_only: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Declaration {
    pattern: String,
    role: Role,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct ActivationRule {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pattern: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kind: Option<LayerKind>,
    quantization: Option<ActivationQuant>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pattern: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kind: Option<LayerKind>,
    #[serde(with = "scheme_or_none")]
    scheme: Option<Scheme>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Effect {
    Packs,
    Skips,
    Activations,
}

/// Declares a method for each variant, which gives its options if the recipe has that step.
macro_rules! step_options {
    ($($method:ident: $variant:ident($options:ty),)*) => {$(
        pub(crate) fn $method(&self) -> Option<&$options> {
            self.steps.iter().find_map(|step| match step {
                Step::$variant(options) => Some(options),
                _ => None,
            })
        }
    )*};
}

impl Recipe {
    /// Gives every layer this scheme, but for embeddings, output heads, routers and thin
    /// convolutions, which get 8-bit integers if it is coarser than those. The [`Report`](crate::Report) names them.
    pub fn new(default: Scheme) -> Self {
        Self { default: Some(default), ..Self::none() }
    }

    /// Gives every layer this scheme, whatever that does to the model.
    pub fn uniform(default: Scheme) -> Self {
        Self { uniform: true, ..Self::new(default) }
    }

    /// Leaves every layer as it is, for rules to pick from.
    pub fn none() -> Self {
        Self {
            default: None,
            uniform: false,
            weights: Vec::new(),
            rules: Vec::new(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            learn: None,
            start_after: None,
            steps: Vec::new(),
            folds: Vec::new(),
            folded_only: false,
        }
    }

    /// Declares bare parameters to be weights, so that the default and the rules apply to them.
    /// It takes those of two axes or more that match the [pattern](Layers) and have no role yet, from
    /// a layer of Burn's or a [`Weight`](crate::Weight). The last declaration that matches wins.
    ///
    /// ```
    /// # use burn::{module::Param, prelude::*};
    /// # use burn_cubequant::prelude::*;
    /// #[derive(Module, Debug)]
    /// struct Head {
    ///     classes: Param<Tensor<2>>,
    /// }
    ///
    /// let head = Head { classes: Param::from_tensor(Tensor::ones([10, 64], &Device::flex())) };
    /// let recipe = Recipe::new("int4-g32".parse()?).weight("classes", Role::OutputsFirst);
    /// assert_eq!(head.quantize(&recipe)?.1.bits_per_weight(), 4.5);
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    pub fn weight(mut self, pattern: impl Into<String>, role: Role) -> Self {
        self.weights.push(Declaration { pattern: pattern.into(), role });
        self
    }

    /// Gives these layers another scheme.
    pub fn with(self, layers: impl Into<Layers>, scheme: Scheme) -> Self {
        self.rule(layers.into(), Some(scheme))
    }

    /// Leaves these layers as they are.
    pub fn skip(self, layers: impl Into<Layers>) -> Self {
        self.rule(layers.into(), None)
    }

    /// Quantizes the inputs of these layers in `qforward` and the other explicit calls, or with
    /// `None` leaves them. An input is a matrix with a row for each token or each sample, so a
    /// `channel` scheme is per token.
    pub fn inputs(
        mut self,
        layers: impl Into<Layers>,
        quantization: impl Into<Option<ActivationQuant>>,
    ) -> Self {
        self.inputs.push(ActivationRule::new(layers.into(), quantization.into()));
        self
    }

    /// The same for their outputs, which are requantized after the bias is added.
    pub fn outputs(
        mut self,
        layers: impl Into<Layers>,
        quantization: impl Into<Option<ActivationQuant>>,
    ) -> Self {
        self.outputs.push(ActivationRule::new(layers.into(), quantization.into()));
        self
    }

    /// Leaves these parameters of each weight to the optimizer in training. Otherwise they are
    /// chosen afresh from the weight for each call.
    pub fn learn(self, learned: Learned) -> Self {
        Self { learn: Some(learned), ..self }
    }

    /// Starts fake-quant after this many training passes, for the weights and for any activations
    /// that have no start of their own.
    pub fn start_after(self, passes: u32) -> Self {
        Self { start_after: Some(passes), ..self }
    }

    /// Adds a step, for every weight that it suits.
    pub fn step<Marker>(mut self, step: impl IntoStep<Marker>) -> Self {
        self.steps.push(step.into_step());
        self
    }

    /// Folds the scales of [`Step::Awq`] or [`Step::SmoothQuant`] into a neighbour. A layer that no
    /// fold names scales its inputs at run time.
    pub fn fold(mut self, fold: Fold) -> Self {
        self.folds.push(fold);
        self
    }

    /// Transforms no layer at run time, so that a stock `forward` still runs packed.
    pub fn folded_only(self) -> Self {
        Self { folded_only: true, ..self }
    }

    step_options! {
        hadamard: Hadamard(Hadamard),
        mse: Mse(ClipSearch),
        importance: Importance(ClipSearch),
        hqq: Hqq(Hqq),
        gptq: Gptq(Gptq),
        learned_rounding: LearnedRounding(Descent),
        distill: Distill(Descent),
    }

    /// [`Step::Awq`] or [`Step::SmoothQuant`].
    pub(crate) fn scaling_step(&self) -> Option<&Step> {
        self.steps.iter().find(|step| step.scales_inputs())
    }

    pub(crate) fn with_steps(&self, steps: Vec<Step>) -> Self {
        Self { steps, ..self.clone() }
    }

    pub(crate) fn check_no_steps(&self, setting: &'static str) -> Result<()> {
        let error = |step: &Step| Error::setting(setting, "no steps", format!("`{}`", step.name()));
        self.steps.first().map(error).map_or(Ok(()), Err)
    }

    fn rule(mut self, Layers { pattern, kind }: Layers, scheme: Option<Scheme>) -> Self {
        self.rules.push(Rule { pattern, kind, scheme });
        self
    }

    /// The scheme of the last rule that matches, if one does.
    pub(crate) fn rule_for(&self, name: &str, kind: LayerKind) -> Option<Option<Scheme>> {
        let rule = self.rules.iter().rev().find(|rule| rule.layers().matches(name, kind))?;
        Some(rule.scheme.as_ref().map(Scheme::for_weights))
    }

    /// The role of the last declaration that matches.
    pub(crate) fn role_for(&self, name: &str) -> Option<Role> {
        let matches = |declared: &&Declaration| Layers::from(&declared.pattern[..]).names(name);
        self.weights.iter().rev().find(matches).map(|declared| declared.role)
    }

    /// A declaration that matches none of these parameters is probably mistyped.
    pub(crate) fn check_declarations<'a>(
        &self,
        names: impl Iterator<Item = &'a str> + Clone,
    ) -> Result<()> {
        let params = names.map(|name| (name, LayerKind::Linear));
        let check = |pattern: &str| Layers::from(pattern).check_matches(params.clone());
        self.weights.iter().try_for_each(|declared| check(&declared.pattern))
    }

    /// Whether it has a scheme for any weight.
    pub(crate) fn has_scheme(&self) -> bool {
        self.default.is_some() || self.rules.iter().any(|rule| rule.scheme.is_some())
    }

    pub(crate) fn default_scheme(&self) -> Option<Scheme> {
        self.default.as_ref().map(Scheme::for_weights)
    }

    pub(crate) fn spares(&self) -> bool {
        self.default.is_some() && !self.uniform
    }

    /// What a recipe in a file of version 1 meant: no layer was spared, and a bare name had one scale.
    pub(crate) fn of_version_1(mut self) -> Self {
        let schemes = self.rules.iter_mut().map(|rule| &mut rule.scheme).chain([&mut self.default]);
        schemes.flatten().for_each(|scheme| *scheme = scheme.literally());
        Self { uniform: self.default.is_some(), ..self }
    }

    /// A weight in training takes the same settings as activations do.
    pub(crate) fn for_weights(&self, scheme: &Scheme) -> ActivationQuant {
        let mut settings = ActivationQuant::dynamic(scheme.clone());
        // 16-bit floats have no scales to learn.
        settings.learn = self.learn.filter(|_| scheme.bits() < 16 || scheme.is_integer());
        settings.start_after = self.start_after;
        settings
    }

    /// The quantizers of a layer's input and of its output.
    pub(crate) fn for_activations(
        &self,
        name: &str,
        role: WeightRole,
    ) -> [Option<ActivationQuant>; 2] {
        [&self.inputs, &self.outputs].map(|rules| {
            let rule = rules
                .iter()
                .rev()
                .find(|rule| role.has_qforward && rule.layers().matches(name, role.kind))?;
            let mut settings = rule.quantization.clone()?;
            settings.start_after = settings.start_after.or(self.start_after);
            Some(settings)
        })
    }

    /// For the command too: refuses what needs layers to call or to train, which a file lacks.
    #[doc(hidden)]
    pub fn check_for_file(&self) -> Result<()> {
        Step::check_all(&self.steps)?;
        if let Some(step) = self.steps.iter().find(|step| step.needs_data()) {
            let actual = format!("`{}`, which needs a model and data", step.name());
            return Err(Error::setting("steps for a file", "`hadamard`, `mse` or `hqq`", actual));
        }
        let rotates_through = self.hadamard().is_some_and(|step| !step.folds.is_empty());
        let keys = [
            ("inputs", !self.inputs.is_empty()),
            ("outputs", !self.outputs.is_empty()),
            ("learn", self.learn.is_some()),
            ("start_after", self.start_after.is_some()),
            ("folds", !self.folds.is_empty() || rotates_through),
        ];
        keys.into_iter().find(|key| key.1).map_or(Ok(()), |(key, _)| {
            let actual = format!("`{key}`, which needs a model");
            Err(Error::setting("a recipe for a file", "schemes for weights alone", actual))
        })
    }

    /// The layers of each rule, and what it does to them.
    pub(crate) fn selections(&self) -> impl Iterator<Item = (Layers, Effect)> {
        let weights = self.rules.iter().map(|rule| {
            (rule.layers(), if rule.scheme.is_some() { Effect::Packs } else { Effect::Skips })
        });
        let activations = self.inputs.iter().chain(&self.outputs);
        weights.chain(activations.map(|rule| (rule.layers(), Effect::Activations)))
    }
}

impl Rule {
    fn layers(&self) -> Layers {
        Layers { pattern: self.pattern.clone(), kind: self.kind }
    }
}

impl ActivationRule {
    fn new(Layers { pattern, kind }: Layers, quantization: Option<ActivationQuant>) -> Self {
        Self { pattern, kind, quantization }
    }

    fn layers(&self) -> Layers {
        Layers { pattern: self.pattern.clone(), kind: self.kind }
    }
}
