//! Where a file's tensor is quantized, and by which of the steps that need no data.

use burn::tensor::Device;
use cubequant::{Layout, Packed};

use crate::{
    ClipSearch, Hqq, QuantizeTensor, Recipe, Result,
    algorithms::{search, upload},
};

#[derive(Clone)]
pub struct Rounder {
    pub device: Device,
    mse: Option<ClipSearch>,
    hqq: Option<Hqq>,
}

impl From<&Device> for Rounder {
    fn from(device: &Device) -> Self {
        Self { device: device.clone().without_autodiff(), mse: None, hqq: None }
    }
}

impl From<&Rounder> for Rounder {
    fn from(rounder: &Rounder) -> Self {
        rounder.clone()
    }
}

impl Rounder {
    pub fn new(recipe: &Recipe, device: &Device) -> Self {
        Self { mse: recipe.mse().cloned(), hqq: recipe.hqq().cloned(), ..device.into() }
    }

    /// Whether any of its steps applies. 16-bit floats have no scales to choose.
    pub fn searches(&self, layout: &Layout) -> bool {
        layout.param_floats().is_ok() && (self.mse.is_some() || self.hqq(layout).is_some())
    }

    fn hqq(&self, layout: &Layout) -> Option<&Hqq> {
        self.hqq.as_ref().filter(|_| search::is_asymmetric(layout.scheme()))
    }

    /// `layout` is a matrix's.
    pub fn search(&self, values: &[f32], layout: &Layout) -> Result<Packed> {
        let shape = [layout.shape()[0], layout.shape()[1]];
        let weight = upload(values.to_vec(), shape, &self.device);
        let mut scales = weight.clone().fit_scales(layout.scheme())?;
        if let Some(options) = &self.mse {
            scales = search::least_error(&weight, scales, None, options)?;
        }
        if let Some(options) = self.hqq(layout) {
            scales = search::half_quadratic(&weight, scales, options)?;
        }
        weight.quantize_with(&scales)?.to_host()
    }
}
