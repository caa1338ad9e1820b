//! Models with random weights, for timing.

use anyhow::Result;
use burn::{
    module::{ModuleMapper, Param},
    prelude::*,
    tensor::{DType, Distribution},
};

use super::model::{Llama, LlamaConfig};

pub fn random(config: &LlamaConfig, device: &Device, dtype: DType) -> Result<Llama> {
    Ok(Llama::new(config, device, dtype)?.map(&mut Randomizer { dtype, is_linear: false }))
}

/// Fills a model in the layout that a checkpoint gives: a `Linear` has a row for each output.
struct Randomizer {
    dtype: DType,
    is_linear: bool,
}

impl ModuleMapper for Randomizer {
    fn enter_module(&mut self, _: &str, container: &str) {
        self.is_linear = container == "Struct:Linear";
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let (mut shape, device) = (param.lazy_shape().dims(), &param.lazy_device());
        let normal = Distribution::Normal(if D == 1 { 1.0 } else { 0.0 }, 0.02);
        let random = |shape: [usize; D]| Tensor::<D>::random(shape, normal, (device, self.dtype));
        if !self.is_linear {
            return Param::from_tensor(random(shape));
        }
        shape.reverse();
        Param::from_tensor(random(shape).transpose())
    }
}
