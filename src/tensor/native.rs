//! Packed tensors to and from Burn's own quantized tensors, through the host.

use burn::tensor::{DType, Tensor, TensorData, quantization::QuantStore};
use cubequant::Packed;

use crate::{PackedTensor, Result, burn_shims::readback::ReadBack};

impl<const D: usize> PackedTensor<D> {
    /// The codes and scales of a tensor from Burn's `quantize`, on the same device.
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::UnsupportedType`] for a tensor that is not quantized,
    /// [`cubequant::Error::Scheme`] for a lookup scheme, [`cubequant::Error::Scale`] for a scale that
    /// is not finite, and [`cubequant::Error::Device`].
    pub fn from_burn_quantized(tensor: Tensor<D>) -> Result<Self> {
        let (device, data) = (tensor.device(), tensor.read_data()?);
        let DType::QFloat(native) = data.dtype() else {
            let actual = data.dtype().name();
            return Err(
                cubequant::Error::unsupported_type("tensor", "a quantized tensor", actual).into()
            );
        };
        Self::from_host(Packed::from_native(&native, data.shape(), data.as_bytes())?, &device)
    }

    /// The same codes and scales as one of Burn's own quantized tensors.
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::Scheme`], with what Burn or this device lacks.
    pub fn to_burn_quantized(&self) -> Result<Tensor<D>> {
        let (device, packed) = (self.device(), self.to_host()?);
        let is_flex = crate::ops::check::is_host(&device);
        let store = if is_flex { QuantStore::Native } else { QuantStore::PackedU32(0) };
        let (native, bytes) = packed.to_native(store)?;
        let dtype = DType::QFloat(native);
        if !is_flex && !device.supports_dtype(dtype) {
            let reason = format!("Burn cannot hold it, as {device:?} lacks its type of scale");
            let name = packed.layout().scheme().to_string();
            return Err(cubequant::Error::scheme(name, reason).into());
        }
        let data = TensorData::from_bytes_vec(bytes, self.dims(), dtype);
        Ok(Tensor::from_data(data, (&device, dtype)))
    }
}
