//! Folding all of a model's batch norms into the layers before them.

mod packed;
pub(super) mod pairs;

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
};

use burn::module::Module;

use self::{
    packed::Replace,
    pairs::{Norm, Producer, Trials, Update, Vectors, change},
};
use super::calibration::{folds::is_narrow, updates::changed};
use crate::{
    Calibration, Error, Result,
    burn_shims::norm_epsilon::epsilons,
    error::listed,
    layer::{FloatParam, PackedWeight, edit_layers, float_params},
};

/// What [`fold_batch_norms`](crate::QuantizeModule::fold_batch_norms) did with each norm, by name.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct NormReport {
    /// The weight that each was folded into.
    pub folded: BTreeMap<String, String>,
    /// Why each of the others was left as it was.
    pub left: BTreeMap<String, &'static str>,
}

impl fmt::Display for NormReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let folded = self.folded.len();
        writeln!(f, "Folded {folded} of {} batch norms.", folded + self.left.len())?;
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for (norm, reason) in &self.left {
            by_reason.entry(reason).or_default().push(norm.clone());
        }
        by_reason
            .iter()
            .try_for_each(|(reason, norms)| writeln!(f, "{}: {reason}.", listed("Left", norms)))
    }
}

pub(super) fn fold<M: Module>(model: &M, data: &Calibration<'_, M>) -> Result<(M, NormReport)> {
    data.check()?;
    let model = model.valid();
    let params = float_params(&model);
    let is_prepared =
        |param: &&FloatParam| param.state.iter().any(|state| state.parts.faked.is_some());
    if let Some(param) = params.iter().find(is_prepared) {
        let actual = "one that is prepared; `convert` the model first".into();
        let error = Error::setting("folding", "a packed or a float weight", actual);
        return Err(error.of_weight(&param.name));
    }
    // So that a layer that quantizes activations has had its `qforward` before its weight is read.
    data.run.output(&model, 0)?;
    // Trials need floats that they can scale, and no activations that round another way.
    let in_floats = model.valid().materialize();
    let (trials, norms) = (Trials::new(&in_floats, data)?, Vectors::of(&model).norms());
    let (epsilons, mut folds, mut report) =
        (epsilons(&model), Folds::default(), NormReport::default());
    for (norm, layer) in norms.iter().zip(trials.producers(&norms, &params)?) {
        let param =
            params.iter().find(|param| layer.iter().any(|layer| layer.weight == param.name));
        let folded = match (layer.zip(param), epsilons.get(&norm.gamma_id.to_string())) {
            (None, _) => {
                Err("on the first batch, its input is no layer's output, or has other readers")
            }
            (_, None) => Err("its epsilon is not in the model's `Debug` text"),
            (Some((layer, param)), Some(&epsilon)) => {
                let takes_shift = trials.takes_shift(norm, &layer)?;
                let added = folds.add(norm, epsilon, &layer, param, takes_shift);
                added.map_err(|error| error.of_weight(&param.name))?.map(|()| layer.weight)
            }
        };
        match folded {
            Ok(weight) => _ = report.folded.insert(norm.name.clone(), weight),
            Err(reason) => _ = report.left.insert(norm.name.clone(), reason),
        }
    }
    let is_rounded = !folds.packed.is_empty() || params.iter().any(is_narrow);
    let folded = edit_layers(changed(model, folds.floats), &mut Replace(folds.packed))?;
    check_output(
        &in_floats,
        &folded.valid().materialize(),
        data,
        if is_rounded { 0.1 } else { 0.01 },
    )?;
    Ok((folded, report))
}

/// The new values of the parameters, by name.
#[derive(Default)]
struct Folds {
    floats: HashMap<String, Update>,
    packed: HashMap<String, PackedWeight>,
}

impl Folds {
    /// The inner error is the reason why this pair is left alone.
    fn add(
        &mut self,
        norm: &Norm,
        epsilon: f64,
        layer: &Producer,
        param: &FloatParam,
        takes_shift: bool,
    ) -> Result<Result<(), &'static str>> {
        match param.state.as_ref().map(|state| &state.parts) {
            Some(parts) if parts.output.is_some() => {
                return Ok(Err("its layer's output is quantized"));
            }
            Some(parts) if parts.lora.is_none() => {}
            None if param.reparameterized.is_none() => {}
            _ => return Ok(Err("its layer has an adapter, or another reparameterization")),
        }
        let gains = norm.gamma.clone() / (norm.variance.clone() + epsilon).sqrt();
        let taken = match param.packed() {
            Some(weight) => {
                let Some((matrix, taken)) = packed::scaled(&weight.matrix, &gains)? else {
                    return Ok(Err(
                        "its layer's scheme has no scales that can take a gain for each channel",
                    ));
                };
                self.packed.insert(layer.weight.clone(), weight.with_matrix(matrix));
                taken
            }
            None => {
                self.floats.insert(layer.weight.clone(), Update::Scale(layer.axis, gains.clone()));
                gains.clone()
            }
        };
        // The norm keeps each sign that the weight could not take.
        let signs = gains.ones_like().mask_fill(gains.clone().not_equal(taken.clone()), -1.0);
        let mut shifts = norm.beta.clone() - norm.mean.clone() * gains;
        if let Some((name, bias)) = layer.bias.clone() {
            let mut bias = bias * taken;
            if takes_shift {
                (bias, shifts) = (bias + shifts.clone() * signs.clone(), shifts.zeros_like());
            }
            self.floats.insert(name, Update::Set(bias));
        }
        let (mean, variance) = (signs.zeros_like(), signs.ones_like());
        let values = [signs * (1.0 + epsilon).sqrt(), shifts, mean, variance];
        self.floats.extend(norm.names().into_iter().zip(values.map(Update::Set)));
        Ok(Ok(()))
    }
}

/// The pairs were found on the first batch, and another may take another path through the model.
fn check_output<M: Module>(
    before: &M,
    after: &M,
    data: &Calibration<'_, M>,
    most: f64,
) -> Result<()> {
    let mut stage = data.progress.stage("checking folds", data.batches);
    for batch in 0..data.batches {
        let moved = change(&data.run.output(before, batch)?, data.run.output(after, batch)?)?;
        if moved.is_nan() {
            return Err(Error::NonFiniteActivations);
        }
        if moved > most {
            let actual = format!("one that moves by {:.0}% in batch {batch}", 100.0 * moved);
            return Err(Error::setting("folding", "an output that stays the same", actual));
        }
        stage.advance();
    }
    Ok(())
}
