//! A packed matmul with the steps around it, as one operation. It has no gradient.

use burn::backend::{Backend, backend_extension, tensor::FloatTensor};
use cubequant::{Fused, Layout, Scheme};

use super::{Buffers, OptionalFloats};

#[derive(Debug, Clone)]
pub(crate) struct Product {
    pub layout: Layout,
    /// What is done with the operation's optional tensors.
    pub fused_ops: Fused<()>,
    /// Whether the input may be rounded to int8. Only Flex does so.
    #[cfg_attr(not(feature = "flex"), expect(dead_code))]
    pub rounds_input: bool,
    /// What each row of the input must be rounded to. Only a GPU is given one.
    #[cfg_attr(not(feature = "cube"), expect(dead_code))]
    pub input_scheme: Option<Scheme>,
}

impl Product {
    pub fn with<T>(&self, gain: Option<T>, bias: Option<T>, residual: Option<T>) -> Fused<T> {
        let Fused { norm, activation, is_gated, .. } = self.fused_ops;
        let norm = gain.zip(norm.map(|((), epsilon)| epsilon));
        Fused { norm, bias, activation, is_gated, residual }
    }
}

#[backend_extension(Cube: cfg(feature = "cube"), Flex: cfg(feature = "flex"), Fusion: cfg(feature = "cube"))]
pub(crate) trait FusedOps: Backend {
    #[fusion(dtype = input, shape = product.fused_ops.output_shape(&product.layout, input).expect(super::CHECKED).into())]
    fn packed_fused(
        input: FloatTensor<Self>,
        #[extension_type] weight: Buffers<Self>,
        #[extension_type] gain: OptionalFloats<Self>,
        #[extension_type] bias: OptionalFloats<Self>,
        #[extension_type] residual: OptionalFloats<Self>,
        product: Product,
    ) -> FloatTensor<Self>;
}
