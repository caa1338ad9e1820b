//! A packed matrix in the place of a layer's float weight.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use burn::{
    backend::Dispatch,
    module::{Devices, Module, ModuleMapper, ModuleVisitor, Param, ParamId, Reparameterization},
    tensor::{DType, Device, Int, Tensor},
};

use crate::{
    PackedTensor,
    ops::{PackedOps, Site},
};

/// The container type under which a visitor is told the token of a weight's site.
pub(super) const SITE: &str = "PackedWeightSite";
/// No record has a tensor of this name, so loading floats into a packed weight, where they would
/// be ignored, ends in Burn's own error with this hint in it.
const LOAD_GUARD: &str = "load_the_floats_before_quantizing";

/// Every copy of one matrix that some model still holds, on whichever device.
#[derive(Debug, Default)]
struct Copies(Mutex<Vec<Weak<PackedTensor<2>>>>);

impl Copies {
    fn find(&self, wanted: impl Fn(&PackedTensor<2>) -> bool) -> Option<Arc<PackedTensor<2>>> {
        let copies = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        copies.iter().filter_map(Weak::upgrade).find(|copy| wanted(copy))
    }

    fn add(&self, matrix: PackedTensor<2>) -> Arc<PackedTensor<2>> {
        let matrix = Arc::new(matrix);
        let mut copies = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        copies.retain(|copy| copy.strong_count() > 0);
        copies.push(Arc::downgrade(&matrix));
        matrix
    }
}

#[derive(Debug, Clone)]
pub(super) struct PackedWeight {
    /// `[outputs, inputs]`.
    pub matrix: Arc<PackedTensor<2>>,
    /// Whether the parameter has its outputs on axis 1.
    pub swapped: bool,
    pub site: Arc<Site>,
    copies: Arc<Copies>,
}

impl PackedWeight {
    pub fn new(matrix: PackedTensor<2>) -> Self {
        let (site, copies) = (Site::new(matrix.layout().clone()), Arc::<Copies>::default());
        Self { matrix: copies.add(matrix), swapped: false, site, copies }
    }

    pub fn oriented(&self, swapped: bool) -> Self {
        Self { swapped, ..self.clone() }
    }

    /// Finds the weight again, if a model still has it, without keeping its memory in use.
    pub fn finder(&self) -> impl Fn() -> Option<Self> + Send + Sync + use<> {
        let Self { swapped, site, copies, .. } = self.clone();
        move || {
            let matrix = copies.find(|_| true)?;
            Some(Self { matrix, swapped, site: site.clone(), copies: copies.clone() })
        }
    }

    fn decode(&self, dtype: DType) -> Tensor<2> {
        let buffers = self.matrix.buffers();
        #[cfg(feature = "cube")]
        crate::ops::fusion::drain(&buffers.codes);
        Tensor::from_dispatch(Dispatch::packed_weight(buffers, self.site.clone(), dtype))
    }
}

/// Queues no operation, and makes no copy, where the shape stays the same.
pub(super) fn reshaped<const D: usize, const E: usize>(
    values: Tensor<D>,
    shape: [usize; E],
) -> Tensor<E> {
    if values.dims()[..] == shape[..] {
        return Tensor::from_dispatch(values.into_dispatch());
    }
    values.reshape(shape)
}

impl Reparameterization for PackedWeight {
    const NAME: &'static str = "packed";

    fn apply<const D: usize>(&self, placeholder: Tensor<D>) -> Tensor<D> {
        let (mut shape, dtype) = (placeholder.dims(), placeholder.dtype());
        drop(placeholder);
        if !self.swapped {
            return reshaped(self.decode(dtype), shape);
        }
        shape.swap(0, 1);
        reshaped(self.decode(dtype), shape).swap_dims(0, 1)
    }
}

impl Module for PackedWeight {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        let token = self.site.token.to_string();
        visitor.enter_module(&token, SITE);
        visitor.exit_module(&token, SITE);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let init = |device: &Device, _| Tensor::<1, Int>::zeros([1], device);
        let guard =
            Param::uninitialized(ParamId::new(), init, self.matrix.device(), false, [1].into());
        mapper.enter_module(LOAD_GUARD, SITE);
        mapper.map_int(guard);
        mapper.exit_module(LOAD_GUARD, SITE);
        self
    }

    fn to_device(self, device: &Device) -> Self {
        // Tied weights find the copy that the first of them made, and so stay one.
        let plain = device.clone().without_autodiff();
        let known = self.copies.find(|copy| copy.device() == plain);
        let moved = || self.copies.add(PackedTensor::clone(&self.matrix).moved(device));
        Self { matrix: known.unwrap_or_else(moved), ..self }
    }

    fn fork(self, device: &Device) -> Self {
        self.to_device(device)
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn train(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        self.clone()
    }

    fn materialize(self) -> Self {
        self
    }
}
