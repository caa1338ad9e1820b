//! A model on its way through the steps.

use std::collections::HashMap;

use burn::{
    module::{Module, ParamId},
    tensor::Tensor,
};
use cubequant::{Layout, Scheme};

use super::{data::Calibration, gradients, sweep};
use crate::{
    Error, LayerKind, PackedTensor, Recipe, Result, Step,
    algorithms::{
        dense,
        statistics::{Needs, Statistics},
        transform::Transform,
    },
    layer::{FloatParam, float_params, matrix_shape},
    pipeline::plan::Plan,
};

/// A weight that is to be quantized.
pub(crate) struct Layer {
    /// Its row of the report.
    pub row: usize,
    /// The parameters that share it, and whether each has its axes swapped.
    pub holders: Vec<(String, bool)>,
    pub kind: LayerKind,
    pub layout: Layout,
    /// The id of a `Linear`'s weight, if no other parameter has it.
    pub own_id: Option<ParamId>,
    /// What is done to its inputs at run time.
    pub transform: Transform,
    pub packed: Option<PackedTensor<2>>,
    /// What was rounded to give that, if a later step is to move it.
    pub targets: Option<Tensor<2>>,
}

impl Layer {
    pub fn name(&self) -> &str {
        &self.holders[0].0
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
    /// In floats, with the folds so far.
    pub model: M,
    pub found: HashMap<String, FloatParam>,
    pub layers: Vec<Layer>,
    pub recipe: &'a Recipe,
    pub calibration: Option<&'a Calibration<'a, M>>,
}

/// Is given a layer's index and its inputs' statistics.
pub(crate) type Visit<'a, 'b, M> =
    &'b mut dyn FnMut(&mut Job<'a, M>, usize, &Statistics) -> Result<()>;

pub(crate) fn by_name(model: &impl Module) -> HashMap<String, FloatParam> {
    float_params(model).into_iter().map(|found| (found.name.clone(), found)).collect()
}

impl<'a, M: Module> Job<'a, M> {
    pub fn new(
        model: M,
        recipe: &'a Recipe,
        plan: &Plan,
        calibration: Option<&'a Calibration<'a, M>>,
    ) -> Result<Self> {
        Step::check_all(recipe.steps())?;
        calibration.map(Calibration::check).transpose()?;
        let found = by_name(&model);
        let mut uses = HashMap::<_, usize>::new();
        found.values().for_each(|own| *uses.entry(own.id).or_default() += 1);
        let mut layers = Vec::new();
        for (row, own) in plan.report.weights.iter().enumerate() {
            let Some(scheme) = own.scheme.as_ref().filter(|_| own.parameters > 0) else { continue };
            let names = [&own.name].into_iter().chain(&own.tied);
            let holders = Vec::from_iter(names.map(|own| (own.clone(), plan.holders[own].swapped)));
            let param = &found[&own.name];
            let layout = Layout::new(scheme, &matrix_shape(&param.shape, holders[0].1))?;
            let own_id =
                (own.kind == LayerKind::Linear && uses[&param.id] == 1).then_some(param.id);
            let (kind, transform) = (own.kind, Transform::default());
            // 16-bit floats have no scales to choose.
            if layout.param_floats().is_ok() {
                layers.push(Layer {
                    row,
                    holders,
                    kind,
                    layout,
                    own_id,
                    transform,
                    packed: None,
                    targets: None,
                });
            }
        }
        Ok(Self { model, found, layers, recipe, calibration })
    }

    /// The steps after the rotation.
    pub fn finish(mut self) -> Result<Self> {
        if !self.layers.is_empty() {
            self.fold_scales()?;
            self.round()?;
            self.train()?;
        }
        Ok(self)
    }

    pub fn weight(&self, layer: &Layer) -> Tensor<2> {
        dense((self.found[layer.name()].matrix)(layer.holders[0].1))
    }

    pub fn data(&self) -> Result<&'a Calibration<'a, M>> {
        self.calibration.ok_or_else(|| Error::setting("calibration", "batches", "none".into()))
    }

    pub fn report(&self, stage: &str, done: usize, total: usize) {
        self.calibration.iter().for_each(|own| own.report(stage, done, total));
    }

    /// Visits each of `layers` once. A layer that a visit packs then runs packed for the later ones.
    ///
    /// The statistics are of the inputs before a layer's transform.
    pub fn for_inputs(
        &mut self,
        stage: &str,
        layers: &[usize],
        needs: Needs,
        visit: Visit<'a, '_, M>,
    ) -> Result<()> {
        if layers.is_empty() {
            return Ok(());
        }
        let (mut done, total) = (0, layers.len());
        let mut visit = |job: &mut Self, layer: usize, inputs: &Statistics| {
            let visited = inputs.check_finite().and_then(|()| visit(job, layer, inputs));
            done += 1;
            job.report(stage, done, total);
            visited.map_err(|error| error.of_weight(job.layers[layer].name()))
        };
        let seen = sweep::order(self, layers)?;
        let unseen = Vec::from_iter(layers.iter().copied().filter(|own| !seen.contains(own)));
        gradients::for_inputs(self, &unseen, needs, &mut visit)?;
        sweep::for_inputs(self, &seen, needs, &mut visit)
    }
}

/// How far errors in a weight move the model's output.
#[cfg_attr(not(feature = "autodiff"), allow(dead_code, reason = "only gradients make one"))]
pub(crate) struct Sensitivity {
    /// The cost of each value's squared error, if the errors are independent.
    pub of_values: Tensor<2>,
    /// The cost of the errors that it has, if it is packed. Those of a row may cancel.
    pub of_packed: Option<f64>,
}
