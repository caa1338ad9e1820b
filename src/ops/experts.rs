//! The gathered matmul of a mixture of experts, as one operation.

use burn::backend::{
    Backend, backend_extension,
    tensor::{FloatTensor, IntTensor},
};
use cubequant::ExpertsLayer;

use super::Buffers;

#[backend_extension(
    Cube: cfg(feature = "cube"),
    Flex: cfg(feature = "flex"),
    Autodiff: cfg(feature = "autodiff"),
    Fusion: cfg(feature = "cube"),
)]
pub(crate) trait ExpertsOps: Backend {
    /// Only Flex rounds its input to int8.
    #[fusion(dtype = input, shape = layer.output_shape().into())]
    fn packed_experts(
        input: FloatTensor<Self>,
        ids: IntTensor<Self>,
        #[extension_type] weight: Buffers<Self>,
        layer: ExpertsLayer,
        rounds_input: bool,
    ) -> FloatTensor<Self>;

    #[fusion(dtype = upstream, shape = layer.gradient_shape().into())]
    fn packed_experts_gradient(
        upstream: FloatTensor<Self>,
        ids: IntTensor<Self>,
        #[extension_type] weight: Buffers<Self>,
        layer: ExpertsLayer,
    ) -> FloatTensor<Self>;
}
