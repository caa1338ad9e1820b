//! The steps that choose each weight's scales and codes.

use burn::module::Module;

use super::{Step, job::Job};
use crate::{
    Error, LayerKind, QuantizeTensor, Result,
    algorithms::{
        gptq, search,
        statistics::{Needs, Statistics},
    },
};

impl<M: Module> Job<'_, M> {
    pub(super) fn round(&mut self) -> Result<()> {
        let has_origins = |own: &cubequant::Scheme| own.has_offsets() || own.has_zero_points();
        if self.has(&Step::Hqq) && !self.layers.iter().any(|layer| has_origins(layer.scheme())) {
            let expected = "a scheme with offsets or zero points, such as `uint4-g64-offset`";
            return Err(Error::setting("hqq", expected, "none".into()));
        }
        let gptq = self
            .recipe
            .steps()
            .iter()
            .find_map(|own| if let Step::Gptq(own) = own { Some(own) } else { None });
        let learns = self.recipe.steps().iter().any(|own| matches!(own, Step::LearnedRounding(_)));
        let round = |job: &mut Self, index: usize, inputs: Option<&Statistics>| {
            let layer = &job.layers[index];
            let weight = layer.transform.store(job.weight(layer), 1);
            let mut scales = None;
            let start =
                |own: Option<_>| own.map_or_else(|| weight.clone().fit_scales(layer.scheme()), Ok);
            let importance =
                inputs.filter(|_| job.has(&Step::Importance)).map(Statistics::importance);
            if job.has(&Step::Mse) || job.has(&Step::Importance) {
                scales = Some(search::least_error(&weight, start(scales)?, importance)?);
            }
            if job.has(&Step::Hqq) && has_origins(layer.scheme()) {
                scales = Some(search::half_quadratic(&weight, start(scales)?)?);
            }
            let mut targets = weight.clone();
            if let Some((options, inputs)) = gptq.zip(inputs) {
                let own = start(scales)?;
                (targets, scales) = (gptq::targets(&weight, &own, inputs, options)?, Some(own));
            }
            let packed = match scales {
                Some(scales) => targets.clone().quantize_with(&scales)?,
                None => weight.quantize_to(layer.scheme())?,
            };
            let layer = &mut job.layers[index];
            (layer.packed, layer.targets) = (Some(packed), learns.then_some(targets));
            Ok::<_, Error>(())
        };

        // A lookup has no inputs to weigh.
        let uses_inputs = gptq.is_some() || self.has(&Step::Importance);
        let (calibrated, plain): (Vec<_>, Vec<_>) = (0..self.layers.len())
            .partition(|&own| uses_inputs && self.layers[own].kind != LayerKind::Embedding);
        for (&index, done) in plain.iter().zip(1..) {
            round(self, index, None).map_err(|error| error.of_weight(self.layers[index].name()))?;
            self.report("rounding", done, plain.len());
        }
        if calibrated.is_empty() {
            return Ok(());
        }
        let drift = gptq.is_some_and(|own| own.correction > 0.0);
        let needs = Needs { peaks: false, gram: gptq.is_some(), drift };
        let stage = if gptq.is_some() { "gptq" } else { "importance" };
        self.for_inputs(stage, &calibrated, (needs, true), &mut |job, own, inputs| {
            round(job, own, Some(inputs))
        })
    }

    fn has(&self, step: &Step) -> bool {
        self.recipe.steps().contains(step)
    }
}
