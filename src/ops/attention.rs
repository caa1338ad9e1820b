//! Attention over a packed cache, as an operation of Burn's backends.

use burn::backend::{
    Backend, ExtensionType, backend_extension,
    tensor::{FloatTensor, IntTensor},
};
use cubequant::AttentionLayer;

use super::{Buffers, OptionalFloats};

/// One layer's keys and values.
#[derive(Debug, Clone, ExtensionType)]
#[extension_type(fusion: cfg(feature = "cube"))]
pub(crate) struct CacheBuffers<B: Backend> {
    #[extension_type]
    pub keys: Buffers<B>,
    #[extension_type]
    pub values: Buffers<B>,
}

#[derive(Debug, Clone, ExtensionType)]
#[extension_type(fusion: cfg(feature = "cube"))]
pub(crate) struct Attended<B: Backend> {
    pub output: FloatTensor<B>,
    #[extension_type]
    pub cache: CacheBuffers<B>,
}

#[backend_extension(
    Cube: cfg(feature = "cube"),
    Flex: cfg(feature = "flex"),
    Fusion: cfg(feature = "cube"),
)]
pub(crate) trait AttentionOps: Backend {
    /// Writes to the cache in place. It is handed back, so that a lazy backend keeps the order of
    /// its writes.
    #[fusion(meta = |projected: &super::spec::TensorSpec, _, _, cache: &CacheBuffersMetadata, layer: &AttentionLayer| {
        let output = super::spec::TensorSpec::new(layer.output_shape().into(), projected.dtype);
        AttendedMetadata { output, cache: cache.clone() }
    })]
    fn packed_attend(
        projected: FloatTensor<Self>,
        positions: IntTensor<Self>,
        #[extension_type] rotary_table: OptionalFloats<Self>,
        #[extension_type] cache: CacheBuffers<Self>,
        layer: AttentionLayer,
    ) -> Attended<Self>;
}
