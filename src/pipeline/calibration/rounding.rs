//! The steps that choose each weight's scales and codes.

use std::collections::HashSet;

use burn::module::Module;
use cubequant::Scheme;

use super::{
    job::Job,
    transforms::{scaling_needs, scaling_step},
};
use crate::{
    Error, Gptq, LayerKind, QuantizeTensor, Result, Step,
    algorithms::{
        gptq, search,
        statistics::{Needs, Statistics},
    },
};

fn has_origins(scheme: &Scheme) -> bool {
    scheme.has_offsets() || scheme.has_zero_points()
}

impl<M: Module> Job<'_, M> {
    pub(crate) fn check_origins(&self) -> Result<()> {
        if self.has(&Step::Hqq) && !self.layers.iter().any(|layer| has_origins(layer.scheme())) {
            let expected = "a scheme with offsets or zero points, such as `uint4-g64-offset`";
            return Err(Error::setting("hqq", expected, "none".into()));
        }
        Ok(())
    }

    pub(crate) fn round(&mut self) -> Result<()> {
        let scaled = HashSet::<_>::from_iter(self.scaled_at_run_time()?);
        let scaling = scaling_step(self.recipe).filter(|_| !scaled.is_empty());
        let weighs_inputs = self.gptq().is_some() || self.has(&Step::Importance);
        // A lookup has no inputs to weigh.
        let (calibrated, plain): (Vec<_>, Vec<_>) = (0..self.layers.len()).partition(|own| {
            scaled.contains(own)
                || (weighs_inputs && self.layers[*own].kind != LayerKind::Embedding)
        });
        for (&index, done) in plain.iter().zip(1..) {
            let rounded = self.round_layer(index, None);
            rounded.map_err(|error| error.of_weight(self.layers[index].name()))?;
            self.report("rounding", done, plain.len());
        }

        let is_rotated = self.layers.iter().any(|own| own.transform.rotation.is_some());
        let for_scaling = scaling.map(scaling_needs).unwrap_or_default();
        let needs = Needs {
            gram: for_scaling.gram || self.gptq().is_some() || (weighs_inputs && is_rotated),
            drift: self.gptq().is_some_and(|own| own.correction > 0.0),
            ..for_scaling
        };
        let stage = self.gptq().map_or(scaling.map_or("importance", Step::name), |_| "gptq");
        self.for_inputs(stage, &calibrated, needs, &mut |job, own, inputs| {
            if let Some(step) = scaling.filter(|_| scaled.contains(&own)) {
                job.layers[own].transform.scales = Some(job.input_scales(step, &[own], inputs)?);
            }
            let inputs = weighs_inputs.then(|| inputs.transformed(&job.layers[own].transform));
            job.round_layer(own, inputs.as_ref())
        })
    }

    fn round_layer(&mut self, index: usize, inputs: Option<&Statistics>) -> Result<()> {
        let layer = &self.layers[index];
        let weight = layer.transform.store(self.weight(layer), 1);
        let mut scales = None;
        let start =
            |own: Option<_>| own.map_or_else(|| weight.clone().fit_scales(layer.scheme()), Ok);
        let importance = inputs.filter(|_| self.has(&Step::Importance)).map(Statistics::importance);
        if self.has(&Step::Mse) || importance.is_some() {
            scales = Some(search::least_error(&weight, start(scales)?, importance)?);
        }
        if self.has(&Step::Hqq) && has_origins(layer.scheme()) {
            scales = Some(search::half_quadratic(&weight, start(scales)?)?);
        }
        let mut targets = weight.clone();
        if let Some((&Gptq { damping, act_order, correction }, inputs)) = self.gptq().zip(inputs) {
            let (own, options) =
                (start(scales)?, &gptq::Options { damping, act_order, correction });
            (targets, scales) = (gptq::targets(&weight, &own, inputs, options)?, Some(own));
        }
        let packed = match scales {
            Some(scales) => targets.clone().quantize_with(&scales)?,
            None => weight.quantize_to(layer.scheme())?,
        };
        let learns = self.recipe.steps().iter().any(|own| matches!(own, Step::LearnedRounding(_)));
        let layer = &mut self.layers[index];
        (layer.packed, layer.targets) = (Some(packed), learns.then_some(targets));
        Ok(())
    }

    pub(crate) fn gptq(&self) -> Option<&Gptq> {
        let mut steps = self.recipe.steps().iter();
        steps.find_map(|own| if let Step::Gptq(own) = own { Some(own) } else { None })
    }

    pub(crate) fn has(&self, step: &Step) -> bool {
        self.recipe.steps().contains(step)
    }
}
