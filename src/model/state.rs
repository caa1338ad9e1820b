//! All that this crate attaches to a layer, as one reparameterization of its weight, because those
//! do not nest.

use std::sync::Arc;

use burn::{
    module::{Devices, LoraAdapter, Module, ModuleMapper, ModuleVisitor, Reparameterization},
    tensor::{Device, Tensor},
};

use super::{Recipe, Role, faked::FakedWeight, watch::Watch, weight::PackedWeight};
use crate::{
    Error, Result, hook,
    quantizer::{Quantizer, Tied},
};

#[derive(Debug, Clone)]
pub(crate) struct LayerState {
    pub role: Role,
    /// What it was quantized by, for the file that it is saved in.
    pub recipe: Option<Arc<Recipe>>,
    pub parts: Parts,
    pub watch: Watch,
}

/// A weight is faked, or packed, or neither. Only one that is or was packed has an adapter.
#[derive(Module, Debug, Default)]
pub(crate) struct Parts {
    pub faked: Option<FakedWeight>,
    pub packed: Option<PackedWeight>,
    pub lora: Option<LoraAdapter>,
    pub input: Option<Tied<Quantizer>>,
    pub output: Option<Tied<Quantizer>>,
}

impl Parts {
    /// For floats in the place of the packed weight.
    pub fn unpacked(&self) -> Result<Self> {
        if self.input.is_some() && self.packed.as_ref().is_some_and(|own| !own.takes_bare_inputs())
        {
            let expected = "a packed weight, as its input's quantizer follows a transform";
            return Err(Error::setting("a layer", expected, "floats in its place".into()));
        }
        Ok(Self { packed: None, ..self.clone() })
    }
}

impl LayerState {
    pub fn new(role: Role, recipe: Option<Arc<Recipe>>, parts: Parts) -> Self {
        Self { role, recipe, parts, watch: Watch::default() }
    }

    /// Burn has just moved the parameter's own tensor to `device`.
    fn moved(mut self, device: &Device, parts: fn(Parts, &Device) -> Parts) -> Self {
        let plain = device.clone().without_autodiff();
        if let Some(weight) = self.parts.packed.as_ref().filter(|own| own.matrix.device() != plain)
        {
            self.watch.moves += 1;
            weight.site.placeholders.note_move(&plain, self.watch.moves);
        }
        self.with_parts(parts(self.parts.clone(), device))
    }
}

impl Reparameterization for LayerState {
    const NAME: &'static str = "quantized";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        self.note_read(&base);
        match self.parts_for(&base) {
            Parts { packed: Some(packed), lora: Some(adapter), .. } => {
                packed.adapted(adapter, base)
            }
            Parts { packed: Some(packed), .. } => packed.decoded(base, self.role.swapped),
            Parts { lora: Some(adapter), .. } => adapter.apply(base),
            Parts { faked: Some(faked), .. } => faked
                .apply(base, self.role.swapped)
                .unwrap_or_else(|error| panic!("prepared {}", error.of_weight(&self.watch.name))),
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
        self.check_mapper(mapper);
        let parts = self.parts.clone().map(mapper);
        let mut state = hook::offer(self.with_parts(parts), mapper);
        let parts = std::mem::take(&mut state.parts);
        state.with_parts(parts)
    }

    fn to_device(self, device: &Device) -> Self {
        self.moved(device, Parts::to_device)
    }

    fn fork(self, device: &Device) -> Self {
        self.moved(device, Parts::fork)
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn train(self) -> Self {
        self.with_parts(self.parts.clone().train())
    }

    fn valid(&self) -> Self {
        self.with_parts(self.parts.valid())
    }

    fn materialize(self) -> Self {
        self
    }
}
