//! A model while it goes through the steps.

use std::collections::HashMap;

use burn::{
    module::{Module, ParamId},
    tensor::Tensor,
};
use cubequant::{Layout, Scheme};

use super::{data::Calibration, progress::Progress};
use crate::{
    Calibrated, DataSource, Error, LayerKind, PackedTensor, Recipe, Result, Step,
    algorithms::{dense, statistics::Statistics, transform::Transform},
    layer::{FloatParam, declared_params},
    pipeline::plan::{Holder, Plan},
};

/// A weight that is to be quantized.
pub(crate) struct Layer {
    /// Its row of the report.
    pub row: usize,
    /// The parameters that share it.
    pub holders: Vec<Holder>,
    pub kind: LayerKind,
    pub layout: Layout,
    /// How many experts its rows are divided among, if it has any.
    pub experts: Option<usize>,
    /// The id of a `Linear`'s or some experts' weight, if no other parameter has it.
    pub linear_id: Option<ParamId>,
    /// What is done to its inputs at run time.
    pub transform: Transform,
    pub packed: Option<PackedTensor<2>>,
    /// The floats that were rounded to `packed`, if learned rounding is to move them.
    pub targets: Option<Tensor<2>>,
    /// The names of the steps that it has been through.
    pub steps: Vec<&'static str>,
    pub source: DataSource,
    /// The experts that no step's data has reached, once a step has used data.
    unreached: Option<Vec<usize>>,
}

impl Layer {
    pub fn note_unreached(&mut self, mut experts: Vec<usize>) {
        experts.retain(|expert| self.unreached.iter().all(|before| before.contains(expert)));
        self.unreached = Some(experts);
    }

    pub fn calibrated(&self, recipe: &Recipe) -> Calibrated {
        let skipped = recipe.steps.iter().map(Step::name).filter(|step| !self.steps.contains(step));
        Calibrated {
            steps: self.steps.iter().map(|&step| step.into()).collect(),
            skipped: skipped.map(String::from).collect(),
            source: self.source,
            unreached_experts: self.unreached.clone().unwrap_or_default(),
        }
    }

    pub fn name(&self) -> &str {
        &self.holders[0].name
    }

    pub fn scheme(&self) -> &Scheme {
        self.layout.scheme()
    }

    pub fn inputs(&self) -> usize {
        self.layout.shape()[1]
    }

    /// The weight that `packed` stands for.
    pub fn decoded(&self, packed: &PackedTensor<2>) -> Result<Tensor<2>> {
        Ok(self.transform.restore(packed.dequantize()?, 1))
    }
}

pub(crate) struct Job<'a, M> {
    /// The float model, with the folds so far.
    pub model: M,
    pub params: HashMap<String, FloatParam>,
    pub layers: Vec<Layer>,
    pub recipe: &'a Recipe,
    pub calibration: Option<&'a Calibration<'a, M>>,
    pub progress: &'a Progress<'a>,
}

/// Is given a layer's index and its inputs' statistics.
pub(crate) type Visit<'a, 'b, M> =
    &'b mut dyn FnMut(&mut Job<'a, M>, usize, &Statistics) -> Result<()>;

pub(crate) fn by_name(model: &impl Module, recipe: &Recipe) -> HashMap<String, FloatParam> {
    declared_params(model, recipe).into_iter().map(|found| (found.name.clone(), found)).collect()
}

impl<'a, M: Module> Job<'a, M> {
    pub fn new(
        model: M,
        recipe: &'a Recipe,
        plan: &Plan,
        calibration: Option<&'a Calibration<'a, M>>,
    ) -> Result<Self> {
        Step::check_all(&recipe.steps)?;
        calibration.map(Calibration::check).transpose()?;
        let params = by_name(&model, recipe);
        let mut uses = HashMap::<_, usize>::new();
        params.values().for_each(|param| *uses.entry(param.id).or_default() += 1);
        let mut layers = Vec::new();
        for (row, weight) in plan.report.weights.iter().enumerate() {
            let Some(scheme) = weight.scheme.as_ref().filter(|_| weight.parameters > 0) else {
                continue;
            };
            let names = [&weight.name].into_iter().chain(&weight.tied);
            let holders = Vec::from_iter(names.map(|name| plan.holders[name].clone()));
            let param = &params[&weight.name];
            let layout = Layout::new(scheme, &param.matrix_shape(holders[0].swapped))?;
            let experts = (weight.kind == LayerKind::Experts).then(|| param.shape[0]);
            let multiplies = weight.kind == LayerKind::Linear || experts.is_some();
            let linear_id = (multiplies && uses[&param.id] == 1).then_some(param.id);
            // 16-bit floats have no scales to choose.
            if layout.param_floats().is_ok() {
                layers.push(Layer {
                    row,
                    holders,
                    kind: weight.kind,
                    layout,
                    experts,
                    linear_id,
                    transform: Transform::default(),
                    packed: None,
                    targets: None,
                    steps: Vec::new(),
                    source: DataSource::NoData,
                    unreached: None,
                });
            }
        }
        let progress = calibration.map_or(&Progress::Terminal, |data| &data.progress);
        Ok(Self { model, params, layers, recipe, calibration, progress })
    }

    pub fn weight(&self, layer: &Layer) -> Tensor<2> {
        dense(self.params[layer.name()].matrix(layer.holders[0].swapped))
    }

    pub fn data(&self) -> Result<&'a Calibration<'a, M>> {
        self.calibration.ok_or_else(|| Error::setting("calibration", "batches", "none".into()))
    }
}

/// How far errors in a weight move the model's output.
#[cfg_attr(not(feature = "autodiff"), allow(dead_code, reason = "only gradients make one"))]
pub(crate) struct Sensitivity {
    /// The diagonal of the Fisher information: the cost of each value's squared error.
    pub of_values: Tensor<2>,
    /// The cost of its present errors, if it is packed. Those within a row may cancel.
    pub of_packed: Option<f64>,
}
