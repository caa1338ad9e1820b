//! Comparing a quantized model's output with its float model's, as a whole and layer by layer.

mod layers;
mod report;
mod sums;

use burn::module::Module;

pub use self::report::{Comparison, LayerCost};
use self::{
    layers::{QuantizedLayer, quantized_layers},
    sums::Sums,
};
use crate::{Calibration, Error, Result, layer::float_params};

const LISTED_LAYERS: usize = 10;
/// The most batches that a single layer is measured on.
const LAYER_BATCHES: usize = 8;

pub(super) fn compare<M: Module>(
    quantized: &M,
    float: &M,
    data: &Calibration<'_, M>,
) -> Result<Comparison> {
    data.check()?;
    let is_quantized = |model: &M| float_params(model).iter().any(|param| param.state.is_some());
    if is_quantized(float) && !is_quantized(quantized) {
        let expected = "`quantized.compare(&float, ..)`";
        return Err(Error::setting("comparing", expected, "the two the other way round".into()));
    }
    let (quantized, float) = (quantized.valid(), float.valid());
    // A parameter that has a state cannot take another.
    let plain = float.valid().materialize();
    let layers = quantized_layers(&quantized, &plain, data)?;

    let (mut all, mut losses) = (Sums::default(), Vec::new());
    let mut stage = data.progress.stage("comparing", data.batches);
    for batch in 0..data.batches {
        let expected = data.run.output(&float, batch)?;
        let sums = Sums::of(&expected, data.run.output(&quantized, batch)?, data.has_logits)?;
        all.add(&sums);
        losses.push(sums.loss());
        stage.advance();
    }
    drop(stage);
    let comparison = all.comparison()?;
    Ok(Comparison { costliest: costliest(&plain, layers, &spread(&losses), data)?, ..comparison })
}

/// The batch that lost most, and then others at even ranks down to the one that lost least.
fn spread(losses: &[f64]) -> Vec<usize> {
    let mut batches = Vec::from_iter(0..losses.len());
    batches.sort_by(|&a, &b| losses[b].total_cmp(&losses[a]));
    let count = batches.len().min(LAYER_BATCHES);
    (0..count).map(|rank| batches[rank * (batches.len() - 1) / (count - 1).max(1)]).collect()
}

/// Every layer runs on the first of `batches`. Only the costliest go on to the others, and those
/// that no batch has reached yet, so the work is about one forward pass a layer.
fn costliest<M: Module>(
    float: &M,
    layers: Vec<QuantizedLayer>,
    batches: &[usize],
    data: &Calibration<'_, M>,
) -> Result<Vec<LayerCost>> {
    let mut layers = Vec::from_iter(layers.into_iter().map(|layer| (layer, Sums::default())));
    for &batch in batches {
        let expected = data.run.output(float, batch)?;
        let mut stage = data.progress.stage("layer costs", layers.len());
        for (layer, sums) in &mut layers {
            let actual = data.run.output(&layer.put_into(float), batch)?;
            sums.add(&Sums::of(&expected, actual, data.has_logits)?);
            stage.advance();
        }
        layers.sort_by(|(_, a), (_, b)| b.loss().total_cmp(&a.loss()));
        let others = layers.split_off(layers.len().min(LISTED_LAYERS));
        layers.extend(others.into_iter().filter(|(_, sums)| sums.is_exact()));
    }
    let cost = |(layer, sums): (QuantizedLayer, Sums)| LayerCost {
        scheme: layer.states[0].1.parts.summary(),
        weights: layer.states.into_iter().map(|(name, _)| name).collect(),
        loss: sums.loss(),
    };
    Ok(layers.into_iter().filter(|(_, sums)| !sums.is_exact()).map(cost).collect())
}
