//! Choosing what each input of some layers is divided by, and their columns multiplied by.

use burn::tensor::Tensor;
use cubequant::Scheme;

use super::{statistics::Statistics, total, transform::Transform};
use crate::Result;

/// A weight that takes the inputs, and how it is going to be quantized.
pub(crate) struct Reader<'a> {
    pub weight: Tensor<2>,
    pub scheme: &'a Scheme,
    pub transform: &'a Transform,
}

/// Within a range that 16-bit activations survive, about 1.
fn centred(scales: Tensor<1>) -> Tensor<1> {
    let logarithms = scales.log();
    (logarithms.clone() - logarithms.mean()).clamp(-7.0, 7.0).exp()
}

/// AWQ (Lin et al., 2023): the power of the inputs' sizes that leaves the least error in the outputs.
pub(crate) fn activation_aware(readers: &[Reader<'_>], inputs: &Statistics) -> Result<Tensor<1>> {
    const POWERS: u8 = 16;
    let (importance, mut best) = (inputs.importance(), (f64::INFINITY, inputs.squares.ones_like()));
    let Some(gram) = &inputs.gram else { return Ok(best.1) };
    for power in (0..POWERS).map(|at| f32::from(at) / f32::from(POWERS)) {
        let scales = centred(importance.clone().powf_scalar(power / 2.0));
        let error = |reader: &Reader<'_>| {
            let transform = Transform { scales: Some(scales.clone()), ..reader.transform.clone() };
            let errors = transform.errors(&reader.weight, reader.scheme)?;
            total(errors.clone().matmul(gram.clone()) * errors)
        };
        let error: f64 = readers.iter().map(error).sum::<Result<_>>()?;
        if error < best.0 {
            best = (error, scales);
        }
    }
    Ok(best.1)
}

/// SmoothQuant (Xiao et al., 2022): moves this share of each input's range into the weights.
pub(crate) fn smooth(readers: &[Reader<'_>], inputs: &Statistics, strength: f32) -> Tensor<1> {
    let weights = Tensor::cat(readers.iter().map(|own| own.weight.clone()).collect(), 0);
    let peaks = inputs.peaks.clone().unwrap_or_else(|| inputs.importance().sqrt());
    let [peaks, weights] = [peaks, weights.abs().max_dim(0).flatten(0, 1)].map(|own: Tensor<1>| {
        (own.clone() / own.max().clamp_min(f32::MIN_POSITIVE)).clamp_min(1e-5)
    });
    centred(peaks.powf_scalar(strength) / weights.powf_scalar(1.0 - strength))
}
