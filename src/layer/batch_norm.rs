//! Folding a batch norm into the layer before it, and running one that was folded.

use burn::{
    module::{Module, Param},
    nn::{
        BatchNorm, Linear,
        conv::{Conv1d, Conv2d, Conv3d},
    },
    tensor::{DType, Tensor},
};

use super::{
    matrix::leaf_like,
    params::float_params,
    qforward::{PackedLinear, Sealed},
};
use crate::{Error, Rejected, Result, burn_shims::readback::ReadBack, ops::check};

/// A layer that can take in the batch norm that follows it. Fold before quantizing. For a whole
/// model, see [`fold_batch_norms`](crate::QuantizeModule::fold_batch_norms).
///
/// ```
/// # use burn::{nn::{BatchNormConfig, conv::Conv2dConfig}, prelude::*};
/// # use burn_cubequant::prelude::*;
/// let conv = Conv2dConfig::new([3, 8], [3, 3]).with_bias(false).init(&Device::flex());
/// let conv = conv.fold_batch_norm(&BatchNormConfig::new(8).init(&Device::flex()))?;
/// assert!(conv.bias.is_some());
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
pub trait FoldBatchNorm: Module + Sealed {
    /// One layer that gives what this one and then `norm` give in evaluation. It has a bias.
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::Length`] or [`Error::WrongDevice`] for a norm of another size or on
    /// another device, and [`Error::Reparameterized`] or [`Error::Setting`] for a quantized weight.
    ///
    /// # Panics
    ///
    /// Where the layers' `forward` would, for a bias or statistics of another size or device.
    fn fold_batch_norm(self, norm: &BatchNorm) -> Result<Self, Rejected<Self>>;
}

type Folded<const D: usize> = (Param<Tensor<D>>, Param<Tensor<1>>);

/// The weight has its outputs on `axis`.
fn fold<const D: usize>(
    weight: &Param<Tensor<D>>,
    bias: Option<&Param<Tensor<1>>>,
    axis: usize,
    norm: &BatchNorm,
) -> Result<Folded<D>> {
    if let Some(found) = float_params(weight).into_iter().find_map(|found| found.reparameterized) {
        return Err(Error::Reparameterized { found });
    }
    let (norm, values) = (norm.valid(), weight.val().without_autodiff());
    if !values.dtype().is_float() {
        return Err(Error::setting("folding", "a float weight", values.dtype().name().into()));
    }
    check::length("batch norm", values.dims()[axis], norm.gamma.dims()[0])?;
    check::same_device("batch norm", norm.gamma.device(), values.device())?;
    let [gamma, beta, mean, variance] =
        [norm.gamma.val(), norm.beta.val(), norm.running_mean.value(), norm.running_var.value()]
            .map(|values| values.cast(DType::F32));
    let gain = gamma / (variance + norm.epsilon).sqrt();
    let before = bias
        .map_or_else(|| mean.zeros_like(), |bias| bias.val().without_autodiff().cast(DType::F32));
    let shift = (before - mean) * gain.clone() + beta;

    let mut shape = [1; D];
    shape[axis] = gain.dims()[0];
    let scaled = values.cast(DType::F32) * gain.reshape(shape);
    let old = weight.val();
    let bias = match bias {
        Some(bias) => bias.clone().map(|old| leaf_like(shift, &old)),
        None => Param::from_tensor(leaf_like(shift, &old)),
    };
    Ok((weight.clone().map(|_| leaf_like(scaled, &old)), bias))
}

macro_rules! folds {
    ($($layer:ident: $axis:expr),*) => {$(
        impl FoldBatchNorm for $layer {
            fn fold_batch_norm(mut self, norm: &BatchNorm) -> Result<Self, Rejected<Self>> {
                match fold(&self.weight, self.bias.as_ref(), $axis, norm) {
                    Ok((weight, bias)) => {
                        (self.weight, self.bias) = (weight, Some(bias));
                        Ok(self)
                    }
                    Err(error) => Err(Rejected::new(error, self)),
                }
            }
        }
    )*};
}

folds!(Linear: 1, Conv1d: 0, Conv2d: 0, Conv3d: 0);

impl Sealed for BatchNorm {}

/// On Flex, a norm that [`fold_batch_norms`](crate::QuantizeModule::fold_batch_norms) has folded
/// does only what is left of it. Other backends fuse `forward` into one kernel anyway.
impl PackedLinear for BatchNorm {
    fn qforward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let [channels] = self.gamma.dims();
        let is_plain = check::is_host(&input.device()) && !input.is_autodiff();
        let fits = input.dims().get(1) == Some(&channels) && !input.dims().contains(&0);
        let Some([negates, shifts]) = (is_plain && fits).then(|| remainder(self)).flatten() else {
            return self.forward(input);
        };
        let shape: [_; D] = std::array::from_fn(|axis| if axis == 1 { channels } else { 1 });
        let output = if negates { input * self.gamma.val().sign().reshape(shape) } else { input };
        if shifts { output + self.beta.val().reshape(shape) } else { output }
    }
}

/// Whether a folded norm still negates a channel, and whether it adds to one. It is told by its
/// values, so that a loaded model needs no mark.
fn remainder(norm: &BatchNorm) -> Option<[bool; 2]> {
    let read = |values: Tensor<1>| values.read_vec::<f32>().ok();
    let is_all = |values, wanted| Some(read(values)?.iter().all(|&value| value == wanted));
    if !is_all(norm.running_mean.value(), 0.0)? || !is_all(norm.running_var.value(), 1.0)? {
        return None;
    }
    let precision = norm.gamma.dtype().finfo()?.epsilon.max(f32::EPSILON.into());
    let (gamma, unit) = (read(norm.gamma.val())?, (1.0 + norm.epsilon).sqrt());
    let is_folded = gamma.iter().all(|&gamma| (f64::from(gamma.abs()) - unit).abs() <= precision);
    is_folded.then_some([gamma.iter().any(|&gamma| gamma < 0.0), !is_all(norm.beta.val(), 0.0)?])
}
