//! What each of some schemes would cost one weight, in bytes and in error.

use burn::tensor::Tensor;
use cubequant::{Layout, Scheme};

use crate::{
    Error, QuantizeTensor, Result,
    algorithms::{allocate::Offer, search, total, transform::Transform},
    pipeline::calibration::job::Sensitivity,
};

/// One weight's offers, and the cost of losing all of it.
pub(crate) type Measured = (Vec<Offer>, f64);

/// A weight, and how it is going to be rounded.
pub(crate) struct Rounding<'a> {
    pub weight: Tensor<2>,
    pub transform: &'a Transform,
    /// Whether its blocks are clipped to their least squared error.
    pub clips: bool,
}

impl Rounding<'_> {
    /// Each squared error counts by `costs`, or else as it is.
    pub fn measure(&self, costs: Option<&Tensor<2>>, schemes: &[Scheme]) -> Result<Measured> {
        let cost = |errors: Tensor<2>| match total(
            costs.into_iter().fold(errors.square(), |own, costs| own * costs.clone()),
        )? {
            cost if cost.is_nan() => Err(Error::NonFiniteActivations),
            cost => Ok(cost),
        };
        let offer = |scheme| {
            let layout = Layout::new(scheme, &self.weight.dims())?;
            Ok(Offer { bytes: layout.bytes(), cost: cost(self.errors(&layout)?)? })
        };
        Ok((schemes.iter().map(offer).collect::<Result<_>>()?, cost(self.weight.clone())?))
    }

    /// Each scheme is taken to gain as much by the recipe's steps as `tried` did.
    pub fn measure_beside(
        &self,
        tried: &Scheme,
        own: &Sensitivity,
        schemes: &[Scheme],
    ) -> Result<Measured> {
        let measure = |schemes| self.measure(Some(&own.of_values), schemes);
        let (mut offers, whole) = measure(schemes)?;
        if let Some(cost) = own.of_packed {
            let share = cost / measure(std::slice::from_ref(tried))?.0[0].cost;
            // A weight that `tried` holds exactly says nothing of the steps.
            if share.is_normal() {
                offers.iter_mut().for_each(|offer| offer.cost *= share);
            }
        }
        Ok((offers, whole))
    }

    fn errors(&self, layout: &Layout) -> Result<Tensor<2>> {
        let (scheme, has_scales) = (layout.scheme(), layout.param_floats().is_ok());
        if !(self.clips && has_scales) {
            return self.transform.errors(&self.weight, scheme);
        }
        let stored = self.transform.store(self.weight.clone(), 1);
        let scales = search::least_error(&stored, stored.clone().fit_scales(scheme)?, None)?;
        Ok(self.transform.restore(stored.clone().fake_quantize_with(&scales)? - stored, 1))
    }
}
