//! The kernels as operations of Burn's backends.
//!
//! A lazy backend cannot return an error from an operation, so callers run [`check`] first.

#[cfg(feature = "autodiff")]
mod autodiff;
pub(crate) mod check;
#[cfg(feature = "cube")]
mod cube;
#[cfg(feature = "flex")]
mod flex;
#[cfg(feature = "cube")]
pub(crate) mod fusion;
mod site;

use std::sync::Arc;

use burn::{
    backend::{
        Backend, ExtensionType, backend_extension,
        tensor::{FloatTensor, IntTensor},
    },
    tensor::DType,
};
use cubequant::Layout;

pub(crate) use self::site::Site;
pub use self::site::Usage;

const CHECKED: &str = "the operands were checked before the operation";

/// The two buffers of a packed tensor, as `i32` vectors of at least one word.
#[derive(Debug, Clone, ExtensionType)]
#[extension_type(fusion: cfg(feature = "cube"))]
pub(crate) struct Buffers<B: Backend> {
    pub codes: IntTensor<B>,
    pub params: IntTensor<B>,
}

/// Where the scales and zero points of an operation come from.
#[derive(Debug, Clone, ExtensionType)]
#[extension_type(fusion: cfg(feature = "cube"))]
pub(crate) enum Source<B: Backend> {
    Fitted,
    Given(IntTensor<B>),
}

impl<B: Backend> Source<B> {
    fn given(self) -> Option<IntTensor<B>> {
        match self {
            Self::Fitted => None,
            Self::Given(params) => Some(params),
        }
    }
}

#[backend_extension(
    Cube: cfg(feature = "cube"),
    Flex: cfg(feature = "flex"),
    Autodiff: cfg(feature = "autodiff"),
    Fusion: cfg(feature = "cube"),
)]
pub(crate) trait PackedOps: Backend {
    #[fusion(meta = |_, layout: &Layout| fusion::words(layout.param_words()))]
    fn packed_fit(input: FloatTensor<Self>, layout: Layout) -> IntTensor<Self>;

    #[fusion(meta = |_, _, layout: &Layout| fusion::words(layout.param_words()))]
    fn packed_fit_range(
        min: FloatTensor<Self>,
        max: FloatTensor<Self>,
        layout: Layout,
    ) -> IntTensor<Self>;

    #[fusion(meta = |_, _, layout: &Layout| BuffersMetadata {
        codes: fusion::words(layout.code_words()),
        params: fusion::words(layout.param_words()),
    })]
    fn packed_quantize(
        input: FloatTensor<Self>,
        #[extension_type] source: Source<Self>,
        layout: Layout,
    ) -> Buffers<Self>;

    #[fusion(dtype = input, shape = input)]
    fn packed_fake_quantize(
        input: FloatTensor<Self>,
        #[extension_type] source: Source<Self>,
        layout: Layout,
    ) -> FloatTensor<Self>;

    /// 1 where the rounded code is out of range, else 0.
    #[fusion(dtype = input, shape = input)]
    fn packed_saturation(
        input: FloatTensor<Self>,
        #[extension_type] source: Source<Self>,
        layout: Layout,
    ) -> FloatTensor<Self>;

    #[fusion(dtype = *dtype, shape = layout.shape().to_vec().into())]
    fn packed_dequantize(
        #[extension_type] packed: Buffers<Self>,
        layout: Layout,
        dtype: DType,
    ) -> FloatTensor<Self>;

    /// Dequantizes a model's weight, unless the fuser finds a way not to.
    #[fusion(dtype = *dtype, shape = site.layout.shape().to_vec().into())]
    fn packed_weight(
        #[extension_type] packed: Buffers<Self>,
        #[fusion(scalar = site.token)] site: Arc<Site>,
        dtype: DType,
    ) -> FloatTensor<Self> {
        site.count_decoded();
        Self::packed_dequantize(packed, site.layout.clone(), dtype)
    }

    #[fusion(dtype = *dtype, shape = layout.gather_shape(indices).expect(CHECKED).into())]
    fn packed_gather(
        #[extension_type] packed: Buffers<Self>,
        indices: IntTensor<Self>,
        layout: Layout,
        dtype: DType,
    ) -> FloatTensor<Self>;

    #[fusion(dtype = input, shape = layout.matmul_shape(input).expect(CHECKED).into())]
    fn packed_matmul(
        input: FloatTensor<Self>,
        #[extension_type] weight: Buffers<Self>,
        layout: Layout,
    ) -> FloatTensor<Self>;
}
