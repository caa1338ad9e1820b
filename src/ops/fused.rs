//! A packed matmul with the steps around it, as one operation of the backends that launch kernels.

use burn::backend::{Backend, backend_extension, tensor::FloatTensor};
use cubequant::{Fused, Layout};

use super::{Buffers, CHECKED, OptionalFloats};

#[backend_extension(Cube, Fusion)]
pub(crate) trait FusedOps: Backend {
    /// `fused_ops` says what is done with the optional tensors.
    #[fusion(dtype = input, shape = fused_ops.output_shape(layout, input).expect(CHECKED).into())]
    fn packed_fused(
        input: FloatTensor<Self>,
        #[extension_type] weight: Buffers<Self>,
        #[extension_type] gain: OptionalFloats<Self>,
        #[extension_type] bias: OptionalFloats<Self>,
        #[extension_type] residual: OptionalFloats<Self>,
        layout: Layout,
        fused_ops: Fused<()>,
    ) -> FloatTensor<Self>;
}
