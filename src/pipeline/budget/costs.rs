//! What each of some schemes would cost one weight, in bytes and in error.

use burn::tensor::Tensor;
use cubequant::{Layout, Scheme};

use crate::{
    ClipSearch, Error, QuantizeTensor, Result,
    algorithms::{allocate::Offer, search, total, transform::Transform},
    pipeline::calibration::job::Sensitivity,
};

pub(crate) struct Measured {
    /// One for each scheme.
    pub offers: Vec<Offer>,
    /// The cost of losing the whole weight.
    pub whole: f64,
}

/// A weight, and how it is going to be rounded.
pub(crate) struct Rounding<'a> {
    pub weight: Tensor<2>,
    pub transform: &'a Transform,
    /// How its blocks are clipped, if they are.
    pub clip_search: Option<&'a ClipSearch>,
}

impl Rounding<'_> {
    /// `costs` weights each squared error.
    pub fn measure(&self, costs: Option<&Tensor<2>>, schemes: &[Scheme]) -> Result<Measured> {
        let cost = |errors: Tensor<2>| match total(
            costs.into_iter().fold(errors.square(), |squares, costs| squares * costs.clone()),
        )? {
            cost if cost.is_nan() => Err(Error::NonFiniteActivations),
            cost => Ok(cost),
        };
        let offer = |scheme| {
            let layout = Layout::new(scheme, &self.weight.dims())?;
            Ok(Offer { bytes: layout.bytes(), cost: cost(self.errors(&layout)?)? })
        };
        Ok(Measured {
            offers: schemes.iter().map(offer).collect::<Result<_>>()?,
            whole: cost(self.weight.clone())?,
        })
    }

    /// Assumes that the recipe's steps lower each scheme's cost by the factor that they did for
    /// `tried`.
    pub fn measure_relative_to(
        &self,
        tried: &Scheme,
        sensitivity: &Sensitivity,
        schemes: &[Scheme],
    ) -> Result<Measured> {
        let measure = |schemes| self.measure(Some(&sensitivity.of_values), schemes);
        let mut measured = measure(schemes)?;
        if let Some(cost) = sensitivity.of_packed {
            let share = cost / measure(std::slice::from_ref(tried))?.offers[0].cost;
            // A weight that `tried` holds exactly says nothing of the steps.
            if share.is_normal() {
                measured.offers.iter_mut().for_each(|offer| offer.cost *= share);
            }
        }
        Ok(measured)
    }

    fn errors(&self, layout: &Layout) -> Result<Tensor<2>> {
        let (scheme, has_scales) = (layout.scheme(), layout.param_floats().is_ok());
        let Some(options) = self.clip_search.filter(|_| has_scales) else {
            return self.transform.errors(&self.weight, scheme);
        };
        let stored = self.transform.store(self.weight.clone(), 1);
        let scales =
            search::least_error(&stored, stored.clone().fit_scales(scheme)?, None, options)?;
        Ok(self.transform.restore(stored.clone().fake_quantize_with(&scales)? - stored, 1))
    }
}
