//! A quantizer's settings.

use cubequant::{Granularity, Scheme};
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// How the values seen so far give a range. Each works on the device, with no read-back.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Observer {
    /// The smallest and the largest.
    MinMax,
    /// An exponential moving average of each batch's range, at this rate: above 0 and up to 1.
    MovingAverage(f32),
    /// Each end keeps this percentage of the values on its inner side; above 50 and up to 100.
    Percentile(f32),
    /// The clipping with the least squared error.
    Mse,
    /// The clipping whose rounded values have the least KL divergence from the true ones.
    Kl,
}

impl Observer {
    pub(super) fn has_histogram(self) -> bool {
        matches!(self, Self::Percentile(_) | Self::Mse | Self::Kl)
    }
}

/// Which of a quantizer's parameters the optimizer moves.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Learned {
    /// The scales, as in LSQ.
    Scale,
    /// The scales and any zero points or offsets, as in LSQ+.
    // Records hash this variant's serialized name, so that cannot change.
    #[serde(rename = "scale_and_origin", alias = "scale_and_zero_point")]
    ScaleAndZeroPoint,
    /// The ends of the range. Each moves by a share of itself, so one learning rate suits every
    /// layer and bit width.
    Clipping,
}

/// How activations are quantized: a scheme, and where its scales come from. It goes to
/// [`Recipe::inputs`](crate::Recipe::inputs) or `outputs`, or makes a
/// [`FakeQuant`](crate::FakeQuant) layer.
///
/// ```
/// use burn_cubequant::prelude::*;
///
/// let per_token = ActivationQuant::dynamic("int8-channel".parse()?);
/// let trained = ActivationQuant::observed("uint4".parse()?, Observer::Mse).learn(Learned::Clipping);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[must_use]
pub struct ActivationQuant {
    pub(crate) scheme: Scheme,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) observer: Option<Observer>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) learn: Option<Learned>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) start_after: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) freeze_after: Option<u32>,
}

impl ActivationQuant {
    /// Chooses scales from each tensor that comes.
    pub fn dynamic(scheme: Scheme) -> Self {
        Self { scheme, observer: None, learn: None, start_after: None, freeze_after: None }
    }

    /// Takes scales from the range that an observer saw in training or calibration. The scheme has
    /// one scale, or with `MinMax` and `MovingAverage` one for each index of an axis.
    pub fn observed(scheme: Scheme, observer: Observer) -> Self {
        Self { observer: Some(observer), ..Self::dynamic(scheme) }
    }

    /// Leaves these parameters to the optimizer, from the values that they have when fake-quant
    /// starts in training.
    pub fn learn(self, learned: Learned) -> Self {
        Self { learn: Some(learned), ..self }
    }

    /// Passes values through as they are for this many training passes. An observer sees them.
    pub fn start_after(self, passes: u32) -> Self {
        Self { start_after: Some(passes), ..self }
    }

    /// Stops the observer after this many training passes.
    pub fn freeze_after(self, passes: u32) -> Self {
        Self { freeze_after: Some(passes), ..self }
    }

    /// Whether its scales outlast a call.
    pub(crate) fn is_static(&self) -> bool {
        self.observer.is_some() || self.learn.is_some()
    }

    pub(super) fn check(&self) -> Result<()> {
        let Some(observer) = self.observer else { return Ok(()) };
        self.scheme.check_range_suffices()?;
        let expected = match (observer, self.scheme.granularity()) {
            (Observer::MovingAverage(rate), _) if !(rate > 0.0 && rate <= 1.0) => {
                "a rate above 0 and up to 1"
            }
            (Observer::Percentile(kept), _) if !(kept > 50.0 && kept <= 100.0) => {
                "a percentile above 50 and up to 100"
            }
            (_, Granularity::Tensor) => return Ok(()),
            _ if observer.has_histogram() => "a scheme with one scale",
            (_, Granularity::Axis(_)) => return Ok(()),
            _ => "a scheme with one scale, or one for each index of an axis",
        };
        Err(Error::setting("observer", expected, format!("{observer:?} for `{}`", self.scheme)))
    }
}
