//! Between Burn's queued tensors and the device's buffers, which are what a graph records.

use burn::backend::{
    BackendTensor, DispatchTensor, DispatchTensorKind, TensorMetadata,
    cubecl::dtype_to_storage_type,
};
use burn_cubecl::{
    CubeBackend, fusion::FusionCubeRuntime, ops::numeric::empty_device_dtype, tensor::CubeTensor,
};
use burn_fusion::{FusionTensor, NoOp, custom::StreamId};
use burn_ir::{InitOperationIr, OperationIr, OperationOutput};
use cubecl::std::tensor::copy_into;

use super::{Walk, Walker};

pub(super) type Queued = FusionTensor<FusionCubeRuntime>;

/// `None` on Flex, and for Burn's own quantized tensors.
pub(super) fn queued(tensor: &mut DispatchTensor) -> Option<&mut Queued> {
    match &mut tensor.kind {
        DispatchTensorKind::Cube(
            BackendTensor::Float(tensor) | BackendTensor::Int(tensor) | BackendTensor::Bool(tensor),
        ) => Some(tensor),
        _ => None,
    }
}

/// Launches all that is queued, and gives the buffer of each tensor. `None` if one has none.
pub(super) fn resolved<T: Walk>(value: T) -> (T, Option<Vec<CubeTensor>>) {
    let mut buffers = Vec::new();
    let mut resolve = |mut tensor| {
        buffers.push(queued(&mut tensor).map(|tensor| {
            let (client, dtype) = (&tensor.client, tensor.dtype);
            if dtype.is_float() {
                client.resolve_tensor_float::<CubeBackend>(tensor.clone())
            } else if dtype.is_bool() {
                client.resolve_tensor_bool::<CubeBackend>(tensor.clone())
            } else {
                client.resolve_tensor_int::<CubeBackend>(tensor.clone())
            }
        }));
        tensor
    };
    let mut walker = Walker::new(&mut resolve);
    let value = value.walk(&mut walker);
    let is_plain = walker.is_plain;
    (value, buffers.into_iter().collect::<Option<_>>().filter(|_| !is_plain))
}

/// `value` with these buffers in the places of its tensors.
pub(super) fn with_buffers<T: Walk>(value: T, buffers: impl IntoIterator<Item = CubeTensor>) -> T {
    let mut buffers = buffers.into_iter();
    value.walk(&mut Walker::new(&mut |mut tensor| {
        if let Some((old, buffer)) = queued(&mut tensor).zip(buffers.next()) {
            let (client, shape, dtype) = (old.client.clone(), buffer.shape(), buffer.dtype);
            let init = InitOperationIr::create(shape, dtype, || {
                client.register_tensor_handle(buffer.into())
            });
            let nothing = NoOp::<CubeBackend>::new();
            *old = client.register(StreamId::current(), OperationIr::Init(init), nothing).output();
        }
        tensor
    }))
}

pub(super) fn overwrite(target: &CubeTensor, source: &CubeTensor) {
    if source.shape().num_elements() > 0 {
        let (from, to) = (source.clone().binding(), target.clone().binding());
        copy_into(&source.client, from, to, dtype_to_storage_type(source.dtype));
    }
}

pub(super) fn copied(source: &CubeTensor) -> CubeTensor {
    let (client, device) = (source.client.clone(), source.device.clone());
    let copy = empty_device_dtype(client, device, source.shape(), source.dtype);
    overwrite(&copy, source);
    copy
}
