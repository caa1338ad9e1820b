//! Choosing what each input of some layers is divided by, and their columns multiplied by.

use burn::tensor::Tensor;
use cubequant::Scheme;

use super::{statistics::Statistics, total, transform::Transform};
use crate::{Awq, Result};

/// A weight that takes the inputs, and how it is going to be quantized.
pub(crate) struct Reader<'a> {
    pub weight: Tensor<2>,
    pub scheme: &'a Scheme,
    pub transform: &'a Transform,
}

/// Normalizes scales to a geometric mean of 1, within a range that 16-bit activations survive.
fn centred(scales: Tensor<1>) -> Tensor<1> {
    let logarithms = scales.log();
    (logarithms.clone() - logarithms.mean()).clamp(-7.0, 7.0).exp()
}

/// AWQ (Lin et al., 2023): the power of the inputs' sizes that leaves the least error in the outputs.
pub(crate) fn activation_aware(
    readers: &[Reader<'_>],
    inputs: &Statistics,
    options: &Awq,
) -> Result<Tensor<1>> {
    let Some(hessian) = &inputs.hessian else { return Ok(inputs.squares.ones_like()) };
    let importance = inputs.importance();
    let scales = |power: f32| centred(importance.clone().powf_scalar(power / 2.0));
    let error = |reader: &Reader<'_>, power| {
        let transform = Transform { scales: Some(scales(power)), ..reader.transform.clone() };
        let errors = transform.errors(&reader.weight, reader.scheme)?;
        total(errors.clone().matmul(hessian.clone()) * errors)
    };
    // The error is near a parabola in the power, so each round looks either side of the best so far.
    let mut best = (f64::INFINITY, 0.0);
    let spacings = (1..=options.refinements).map(|round| 0.25 / (1 << round) as f32);
    let refinements = spacings.map(|spacing| vec![-spacing, spacing]);
    for round in [vec![0.0, 0.25, 0.5, 0.75]].into_iter().chain(refinements) {
        let centre = best.1;
        for power in round.iter().map(|step| centre + step).filter(|power| *power >= 0.0) {
            let error: f64 =
                readers.iter().map(|reader| error(reader, power)).sum::<Result<_>>()?;
            if error < best.0 {
                best = (error, power);
            }
        }
    }
    Ok(scales(best.1))
}

/// SmoothQuant (Xiao et al., 2022): moves this share of each input's range into the weights.
pub(crate) fn smooth(readers: &[Reader<'_>], inputs: &Statistics, strength: f32) -> Tensor<1> {
    let weights = Tensor::cat(readers.iter().map(|reader| reader.weight.clone()).collect(), 0);
    let peaks = inputs.peaks.clone().unwrap_or_else(|| inputs.importance().sqrt());
    let [peaks, weights] =
        [peaks, weights.abs().max_dim(0).flatten(0, 1)].map(|sizes: Tensor<1>| {
            (sizes.clone() / sizes.max().clamp_min(f32::MIN_POSITIVE)).clamp_min(1e-5)
        });
    centred(peaks.powf_scalar(strength) / weights.powf_scalar(1.0 - strength))
}
