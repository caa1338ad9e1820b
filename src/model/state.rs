//! All that this crate attaches to a layer, as one reparameterization of its weight, because those
//! do not nest.

use std::sync::Arc;

use burn::{
    module::{Devices, LoraAdapter, Module, ModuleMapper, ModuleVisitor, Reparameterization},
    tensor::{Device, Tensor},
};

use super::{Recipe, Role, faked::FakedWeight, weight::PackedWeight};
use crate::{
    hook,
    quantizer::{Quantizer, Tied},
};

#[derive(Debug, Clone)]
pub(crate) struct LayerState {
    pub role: Role,
    /// What it was quantized by, for the file that it is saved in.
    pub recipe: Option<Arc<Recipe>>,
    pub parts: Parts,
}

/// A weight is faked, or packed, or neither. Only a packed one has an adapter.
#[derive(Module, Debug, Default)]
pub(crate) struct Parts {
    pub faked: Option<FakedWeight>,
    pub packed: Option<PackedWeight>,
    pub lora: Option<LoraAdapter>,
    pub input: Option<Tied<Quantizer>>,
    pub output: Option<Tied<Quantizer>>,
}

impl Reparameterization for LayerState {
    const NAME: &'static str = "quantized";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        match &self.parts {
            Parts { packed: Some(packed), lora: Some(adapter), .. } => {
                packed.adapted(adapter, base)
            }
            Parts { packed: Some(packed), .. } => packed.decoded(base, self.role.swapped),
            Parts { faked: Some(faked), .. } => faked.apply(base, self.role.swapped),
            _ => base,
        }
    }
}

impl Module for LayerState {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        hook::show(self, visitor);
        self.parts.visit(visitor);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        hook::offer(Self { parts: self.parts.map(mapper), ..self }, mapper)
    }

    fn to_device(self, device: &Device) -> Self {
        Self { parts: self.parts.to_device(device), ..self }
    }

    fn fork(self, device: &Device) -> Self {
        Self { parts: self.parts.fork(device), ..self }
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn train(self) -> Self {
        Self { parts: self.parts.train(), ..self }
    }

    fn valid(&self) -> Self {
        Self { role: self.role, recipe: self.recipe.clone(), parts: self.parts.valid() }
    }

    fn materialize(self) -> Self {
        self
    }
}
