//! Which values a scheme can hold.

use super::Scheme;
use crate::{
    Error, Result, ScaleType,
    format::{Scale, ZeroKind},
};

/// Half a unit in the last place of an `f16`, which rounds down to the largest.
const SLACK: f64 = 1.0 / 4096.0;

impl Scheme {
    /// Checks that its scales and codes reach a tensor's smallest and largest value.
    ///
    /// # Errors
    ///
    /// [`Error::Range`] if one of them would saturate.
    #[doc(hidden)]
    pub fn check_range(&self, least: f32, most: f32) -> Result<()> {
        let excess = self.excess(least, most);
        if excess <= 1.0 + SLACK {
            return Ok(());
        }
        let value = if most.max(0.0) > -least.min(0.0) { most } else { least };
        let limit = (f64::from(value.abs()) / excess) as f32;
        Err(Error::Range { scheme: self.to_string(), limit, value })
    }

    /// The largest magnitude that it holds, whatever else is in the block.
    pub(crate) fn largest_value(&self) -> f32 {
        (self.excess(-1.0, 1.0).recip() as f32).min(f32::MAX)
    }

    /// How many times wider this range is than the widest that it holds.
    fn excess(&self, least: f32, most: f32) -> f64 {
        let format = self.format;
        let largest_scale = f64::from(match format.scale {
            Scale::None => 1.0,
            Scale::Float(ScaleType::E4M3) => f32::MAX,
            Scale::Float(_) => f32::from_bits(format.limits.high),
            Scale::Multiple { .. } => {
                ScaleType::F16.max() * format.multiples().1.max(-format.multiples().0)
            }
        });
        let (low, high) = (f64::from(least.min(0.0)), f64::from(most.max(0.0)));
        let extent =
            if format.zero_point == ZeroKind::Implied { high.max(-low) } else { high - low };
        let mut excess = extent / (largest_scale * f64::from(format.steps()));
        if format.has_offset() {
            // Any block's minimum may be its offset, which has the type of a scale.
            let largest = format.scale_type().map_or(largest_scale, |kind| kind.max().into());
            excess = excess.max(high.max(-low) / largest);
        }
        excess
    }
}
