//! The tensor that Burn holds for a packed weight, and gives to visitors and mappers.
//!
//! It takes no memory. On Flex it decodes the weight if anything reads it. The other backends have
//! no hook for that, so there a read of it, or of anything made from it, fails and says why.

#[cfg(feature = "cube")]
mod cube;
#[cfg(feature = "flex")]
mod flex;

use std::sync::{Mutex, MutexGuard, PoisonError};

use burn::{
    backend::{
        BackendTensor, DispatchAutodiffContext, DispatchDevice, DispatchTensor, DispatchTensorKind,
    },
    tensor::{DType, Device, Tensor},
};

/// What the tensor under a packed weight's reparameterization turns out to be.
#[derive(Debug, PartialEq)]
pub(crate) enum Base {
    Placeholder,
    /// Floats that a record or a mapper put in its place.
    Values,
    /// It was computed from a placeholder that cannot be read, for this reason.
    #[cfg_attr(not(feature = "cube"), expect(dead_code))]
    Unreadable(String),
}

/// The placeholders that were made for one weight.
#[derive(Debug, Default)]
pub(crate) struct Placeholders(Mutex<Made>);

#[derive(Debug, Default)]
struct Made {
    count: usize,
    #[cfg(feature = "flex")]
    flex: flex::Made,
    #[cfg(feature = "cube")]
    cube: cube::Made,
}

impl Placeholders {
    fn made(&self) -> MutexGuard<'_, Made> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_empty(&self) -> bool {
        self.made().count == 0
    }

    /// One with the shape and type of `like`. `device` has our kernels, and no autodiff.
    #[cfg_attr(not(all(feature = "cube", feature = "flex")), expect(unused_variables))]
    pub fn make<const D: usize>(
        &self,
        name: &str,
        like: &Tensor<D>,
        device: &Device,
        decode: impl Fn() -> Tensor<D> + Send + Sync + 'static,
    ) -> Tensor<D> {
        let (shape, dtype, mut made) = (like.dims(), like.dtype(), self.made());
        made.count += 1;
        let kind = match device.as_dispatch() {
            #[cfg(feature = "cube")]
            DispatchDevice::Cube(device) => DispatchTensorKind::Cube(BackendTensor::Float(
                made.cube.add(name, shape.into(), dtype, device),
            )),
            #[cfg(feature = "flex")]
            DispatchDevice::Flex(_) => {
                let decode = Box::new(move || decode().into_data().into_bytes());
                let tensor = made.flex.add(shape.into(), dtype, decode);
                DispatchTensorKind::Flex(BackendTensor::Float(tensor))
            }
            #[allow(unreachable_patterns, reason = "it depends on Burn's features")]
            _ => unreachable!("a packed weight is on a device with our kernels"),
        };
        Tensor::from_dispatch(DispatchTensor { kind, autodiff: DispatchAutodiffContext::Disabled })
    }

    /// Notes that Burn has brought one to `device`, in this many moves since it was made.
    #[cfg_attr(not(feature = "cube"), expect(unused_variables))]
    pub fn note_move(&self, device: &Device, moves: u32) {
        #[cfg(feature = "cube")]
        #[allow(irrefutable_let_patterns, reason = "it depends on the features")]
        if let DispatchDevice::Cube(device) = device.as_dispatch() {
            self.made().cube.note_move(device, moves);
        }
    }

    /// Tells a placeholder from other tensors, without reading any values.
    pub fn inspect<const D: usize>(&self, base: &Tensor<D>) -> Base {
        match base.clone().without_autodiff().into_dispatch().kind {
            #[cfg(feature = "cube")]
            DispatchTensorKind::Cube(BackendTensor::Float(tensor)) => {
                self.made().cube.inspect(&tensor)
            }
            #[cfg(feature = "flex")]
            DispatchTensorKind::Flex(BackendTensor::Float(tensor))
                if self.made().flex.has(&tensor) =>
            {
                Base::Placeholder
            }
            _ => Base::Values,
        }
    }
}

/// One NaN, repeated by a stride of 0, for code that reads only a shape, a type and a device.
pub(crate) fn shape_only<const D: usize>(
    shape: &[usize],
    device: &Device,
    dtype: DType,
) -> Tensor<D> {
    let shape: [usize; D] = std::array::from_fn(|axis| shape[axis]);
    Tensor::<D>::full([1; D], f32::NAN, (device, dtype)).expand(shape)
}
