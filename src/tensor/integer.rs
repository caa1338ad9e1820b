//! Products of two packed tensors.

use burn::{backend::Dispatch, tensor::Tensor};
use cubequant::{IntegerLayer, Window};

use crate::{
    PackedTensor, Result,
    ops::{OptionalFloats, PackedOps, check},
};

impl PackedTensor<2> {
    /// `self · weightᵀ + bias` for two tensors of 8-bit integers, each with one scale or one for
    /// each row. Their codes, less their zero points, are summed exactly in `i32`; the scales and
    /// the bias are then applied in `f32`. The result has the type that `self` was quantized from,
    /// and [`quantize_with`](crate::QuantizeTensor::quantize_with) requantizes it.
    ///
    /// # Errors
    ///
    /// Those of [`QuantizeTensor`](crate::QuantizeTensor). [`cubequant::Error::Scheme`] is for codes
    /// that are not 8-bit integers with a scale for each row at most, [`cubequant::Error::TooLarge`]
    /// for sums past 32 bits, [`cubequant::Error::Length`] for the bias, and
    /// [`Error::Setting`](crate::Error::Setting) for a transposed operand.
    pub fn matmul_integer(&self, weight: &Self, bias: Option<Tensor<1>>) -> Result<Tensor<2>> {
        self.integer_layer(weight, bias, &[], 1)
    }

    /// `D` is two more than the windows.
    pub(crate) fn integer_layer<const D: usize>(
        &self,
        weight: &Self,
        bias: Option<Tensor<1>>,
        windows: &[Window],
        groups: usize,
    ) -> Result<Tensor<D>> {
        if self.transposed || weight.transposed {
            return Err(crate::Error::setting(
                "an integer matmul",
                "operands as they were packed",
                "a transposed one".into(),
            ));
        }
        let layer = IntegerLayer::convolution(self.layout(), weight.layout(), windows, groups)?;
        check::same_device("weight", weight.device(), self.device())?;
        let target = self.target()?;
        target.integer_layer(&layer)?;
        target.floats("output", &layer.output_shape(), self.dtype)?;
        if let Some(bias) = &bias {
            check::same_device("bias", bias.device(), self.device())?;
            target.floats("bias", &bias.dims(), bias.dtype())?;
            check::length("bias", weight.dims()[0], bias.dims()[0])?;
        }
        let bias = bias.map_or(OptionalFloats::None, |bias| {
            OptionalFloats::Some(bias.without_autodiff().into_dispatch())
        });
        Ok(Tensor::from_dispatch(Dispatch::packed_integer(
            self.buffers(),
            weight.buffers(),
            bias,
            layer,
            self.dtype,
        )))
    }
}
