//! Quantizing whole models.

mod layers;
mod pack;
mod placeholder;
mod plan;
mod recipe;
mod report;
mod survey;
mod weight;

use std::collections::BTreeMap;

use burn::{module::Module, tensor::Device};

pub use self::{
    layers::{PackedEmbedding, PackedLinear},
    recipe::{LayerKind, Layers, Recipe},
    report::{Report, WeightReport},
};
use self::{pack::Packer, plan::Plan, survey::survey};
use crate::{Rejected, Usage};

/// Quantization as methods of every Burn module.
pub trait QuantizeModule: Module {
    /// Packs the weights of the model's `Linear`, `Embedding` and convolution layers, and frees
    /// their floats one by one. The result has the same type and the same `forward`.
    ///
    /// # Errors
    ///
    /// The whole model is checked before anything is changed, and comes back in the error:
    /// [`Error::UnmatchedRule`](crate::Error::UnmatchedRule), or
    /// [`Error::Weight`](crate::Error::Weight) for a weight that is not finite, is packed already,
    /// is tied to one with another scheme, or does not suit its scheme or device.
    fn quantize(self, recipe: &Recipe) -> Result<(Self, Report), Rejected<Self>> {
        let plan = match Plan::new(survey(&self), recipe) {
            Ok(plan) => plan,
            Err(error) => return Err(Rejected { error, model: Box::new(self) }),
        };
        let mut packer = Packer::new(plan);
        let model = self.apply_reparameterization(&mut packer);
        model.devices().iter().for_each(Device::memory_cleanup);
        match packer.finish() {
            Ok(report) => Ok((model, report)),
            Err(error) => Err(Rejected { error, model: Box::new(model) }),
        }
    }

    /// How each packed weight has been used, by name. Tied weights count together, under the first
    /// name, and so do a model's clones. Work that is still queued is not counted yet.
    fn packed_usage(&self) -> BTreeMap<String, Usage> {
        let mut by_site = BTreeMap::new();
        for found in survey(self) {
            if let Some(site) = found.site {
                by_site.entry(site.token).or_insert((found.name, site.usage()));
            }
        }
        by_site.into_values().collect()
    }

    /// Burn's `to_device` for a quantized model. That one works too, but takes as much memory on
    /// the new device as the float weights would.
    #[must_use]
    fn move_to(self, device: &Device) -> Self {
        placeholder::while_shrunk(self, |model| model.to_device(device))
    }
}

impl<M: Module> QuantizeModule for M {}
