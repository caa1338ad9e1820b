//! A packed matrix in the place of a layer's float weight.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use burn::{
    backend::Dispatch,
    module::{
        Content, Devices, LoraAdapter, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
        ModuleVisitor, Param, ParamId,
    },
    tensor::{DType, Device, Int, Tensor},
};

use super::matrix::{beside, from_matrix};
use crate::{
    PackedTensor,
    ops::{PackedOps, Site},
};

const CONTAINER: &str = "Struct:PackedWeight";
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
    pub site: Arc<Site>,
    copies: Arc<Copies>,
}

impl PackedWeight {
    pub fn new(matrix: PackedTensor<2>) -> Self {
        let (site, copies) = (Site::new(matrix.layout().clone()), Arc::<Copies>::default());
        Self { matrix: copies.add(matrix), site, copies }
    }

    /// Finds the weight again, if a model still has it, without keeping its memory in use.
    pub fn finder(&self) -> impl Fn() -> Option<Self> + Send + Sync + use<> {
        let Self { site, copies, .. } = self.clone();
        move || {
            let matrix = copies.find(|_| true)?;
            Some(Self { matrix, site: site.clone(), copies: copies.clone() })
        }
    }

    /// The values of a parameter that has this placeholder, and its outputs on axis 1 if `swapped`.
    pub fn decoded<const D: usize>(&self, placeholder: Tensor<D>, swapped: bool) -> Tensor<D> {
        beside(
            from_matrix(self.decode(placeholder.dtype()), placeholder.dims(), swapped),
            &placeholder,
        )
    }

    /// The same for a `Linear`, with an adapter's product added.
    pub fn adapted<const D: usize>(
        &self,
        adapter: &LoraAdapter,
        placeholder: Tensor<D>,
    ) -> Tensor<D> {
        let factors = [adapter.a.val(), adapter.b.val() * adapter.scale];
        let [down, up] = factors.map(|factor| factor.cast(placeholder.dtype()).into_dispatch());
        self.site.count_decoded();
        Tensor::from_dispatch(Dispatch::packed_adapted(
            self.matrix.buffers(),
            down,
            up,
            self.site.layout.clone(),
        ))
    }

    fn decode(&self, dtype: DType) -> Tensor<2> {
        let buffers = self.matrix.buffers();
        #[cfg(feature = "cube")]
        crate::ops::fusion::drain(&buffers.codes);
        Tensor::from_dispatch(Dispatch::packed_weight(buffers, self.site.clone(), dtype))
    }
}

impl ModuleDisplayDefault for PackedWeight {
    fn content(&self, content: Content) -> Option<Content> {
        content.add_formatted(self.site.layout.scheme()).optional()
    }
}

impl ModuleDisplay for PackedWeight {}

impl Module for PackedWeight {
    fn visit<V: ModuleVisitor>(&self, _: &mut V) {}

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let init = |device: &Device, _| Tensor::<1, Int>::zeros([1], device);
        let guard =
            Param::uninitialized(ParamId::new(), init, self.matrix.device(), false, [1].into());
        mapper.enter_module(LOAD_GUARD, CONTAINER);
        mapper.map_int(guard);
        mapper.exit_module(LOAD_GUARD, CONTAINER);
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
