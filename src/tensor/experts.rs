//! The gathered matmul of a mixture of experts.

use burn::{
    backend::Dispatch,
    tensor::{Int, Tensor},
};
use cubequant::ExpertsLayer;

use super::PackedTensor;
use crate::{
    Error, Result,
    ops::{
        ExpertsOps,
        check::{self, Target},
    },
};

impl PackedTensor<2> {
    /// Multiplies each token by the experts that were chosen for it. This matrix holds the weights
    /// of `experts` experts one below the other, as `[experts * outputs, inputs]`.
    ///
    /// `ids` is `[tokens, chosen]`, and is never read back from the device. The input is
    /// `[tokens, chosen, inputs]`, or `[tokens, 1, inputs]` if a token's experts share it. The result is
    /// `[tokens, chosen, outputs]`, and its gradient flows to the input.
    ///
    /// ```
    /// # use burn::prelude::*;
    /// # use burn_cubequant::prelude::*;
    /// let device = Device::flex();
    /// let weights = Tensor::<2>::from_data([[1.0, 2.0], [3.0, 4.0], [5.0, 7.0]], &device);
    /// let packed = weights.quantize_to(&"int4".parse()?)?;
    /// let ids = Tensor::from_data([[2, 0]], &device);
    /// let output = packed.matmul_experts(3, Tensor::ones([1, 1, 2], &device), ids)?;
    /// assert_eq!(output.try_into_vec_as::<f32>()?, [12.0, 3.0]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`QuantizeTensor`](crate::QuantizeTensor), and [`Error::Setting`] if this matrix is
    /// transposed. An id out of range is treated as in [`gather`](Self::gather).
    pub fn matmul_experts(
        &self,
        experts: usize,
        input: Tensor<3>,
        ids: Tensor<2, Int>,
    ) -> Result<Tensor<3>> {
        self.multiply_experts(experts, input, ids, false)
    }

    /// The same, on Flex with the input rounded to int8 if `rounds_input` and no gradient is wanted.
    pub(crate) fn multiply_experts(
        &self,
        experts: usize,
        input: Tensor<3>,
        ids: Tensor<2, Int>,
        rounds_input: bool,
    ) -> Result<Tensor<3>> {
        if self.is_transposed() {
            let expected = "experts as they were packed";
            return Err(Error::setting(
                "a gathered matmul",
                expected,
                "a transposed matrix".into(),
            ));
        }
        let layer = ExpertsLayer::new(self.layout(), experts, &input.dims(), &ids.dims())?;
        check::same_device("input", input.device(), self.device())?;
        check::same_device("ids", ids.device(), self.device())?;
        let target = Target::new(&self.device(), self.layout())?;
        target.floats("input", &layer.gradient_shape(), input.dtype())?;
        target.floats("output", &layer.output_shape(), input.dtype())?;
        target.indices(&ids, experts)?;
        let (input, ids) = (input.into_dispatch(), ids.into_dispatch());
        Ok(Tensor::from_dispatch(Dispatch::packed_experts(
            input,
            ids,
            self.buffers(),
            layer,
            rounds_input,
        )))
    }
}
