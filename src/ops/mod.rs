//! The kernels as operations of Burn's backends.
//!
//! A lazy backend cannot return an error from an operation, so callers run [`check`] first.
#![cfg_attr(not(feature = "autodiff"), allow(dead_code, reason = "only training takes gradients"))]

mod attention;
#[cfg(feature = "autodiff")]
mod autodiff;
pub(crate) mod check;
#[cfg(feature = "cube")]
mod cube;
mod experts;
#[cfg(feature = "flex")]
mod flex;
mod fused;
#[cfg(feature = "cube")]
mod gptq;
#[cfg(feature = "cube")]
mod spec;

use std::sync::Arc;

use burn::{
    backend::{
        Backend, Dispatch, ExtensionType, TensorMetadata, backend_extension,
        tensor::{FloatTensor, IntTensor},
    },
    tensor::{DType, Tensor},
};
use cubequant::{Layout, W8A8Layer};

pub(crate) use self::attention::{Attended, AttentionOps, CacheBuffers};
#[cfg(feature = "flex")]
pub(crate) use self::flex::FlexOps;
#[cfg(feature = "cube")]
pub(crate) use self::gptq::GptqOps;
pub(crate) use self::{
    experts::ExpertsOps,
    fused::{FusedOps, Product},
};
use crate::burn_shims::weight_registry::RegisteredWeight;

const CHECKED: &str = "the operands were checked before the operation";

/// The two buffers of a packed tensor, as `i32` vectors of at least one word.
#[derive(Debug, Clone, ExtensionType)]
#[extension_type(fusion: cfg(feature = "cube"))]
pub(crate) struct Buffers<B: Backend> {
    pub codes: IntTensor<B>,
    pub params: IntTensor<B>,
}

/// Where an operation's scales and zero points come from.
#[derive(Debug, Clone, ExtensionType)]
#[extension_type(fusion: cfg(feature = "cube"))]
pub(crate) enum Qparams<B: Backend> {
    /// From the input's own values.
    Chosen,
    Given(IntTensor<B>),
}

impl<B: Backend> Qparams<B> {
    fn given(self) -> Option<IntTensor<B>> {
        match self {
            Self::Chosen => None,
            Self::Given(params) => Some(params),
        }
    }
}

#[derive(Debug, Clone, ExtensionType)]
#[extension_type(fusion: cfg(feature = "cube"))]
pub(crate) enum OptionalFloats<B: Backend> {
    None,
    Some(FloatTensor<B>),
}

impl OptionalFloats<Dispatch> {
    pub fn new<const D: usize>(values: Option<Tensor<D>>) -> Self {
        values.map_or(Self::None, |values| Self::Some(values.into_dispatch()))
    }
}

impl<B: Backend> OptionalFloats<B> {
    fn values(self) -> Option<FloatTensor<B>> {
        match self {
            Self::None => None,
            Self::Some(values) => Some(values),
        }
    }
}

/// The gradients of fake-quant's input, and of its learned qparams.
#[derive(Debug, Clone, ExtensionType)]
#[extension_type(fusion: cfg(feature = "cube"))]
pub(crate) struct Gradients<B: Backend> {
    pub input: FloatTensor<B>,
    pub floats: FloatTensor<B>,
}

#[backend_extension(
    Cube: cfg(feature = "cube"),
    Flex: cfg(feature = "flex"),
    Autodiff: cfg(feature = "autodiff"),
    Fusion: cfg(feature = "cube"),
)]
pub(crate) trait PackedOps: Backend {
    #[fusion(meta = |_, layout: &Layout| spec::words(layout.param_words()))]
    fn packed_choose_qparams(input: FloatTensor<Self>, layout: Layout) -> IntTensor<Self>;

    #[fusion(meta = |_, _, layout: &Layout| spec::words(layout.param_words()))]
    fn packed_qparams_from_range(
        min: FloatTensor<Self>,
        max: FloatTensor<Self>,
        layout: Layout,
    ) -> IntTensor<Self>;

    #[fusion(meta = |_, _, layout: &Layout| BuffersMetadata {
        codes: spec::words(layout.code_words()),
        params: spec::words(layout.param_words()),
    })]
    fn packed_quantize(
        input: FloatTensor<Self>,
        #[extension_type] qparams: Qparams<Self>,
        layout: Layout,
    ) -> Buffers<Self>;

    #[fusion(dtype = input, shape = input)]
    fn packed_fake_quantize(
        input: FloatTensor<Self>,
        #[extension_type] qparams: Qparams<Self>,
        layout: Layout,
    ) -> FloatTensor<Self>;

    #[fusion(dtype = input, shape = input)]
    fn packed_gradient(
        input: FloatTensor<Self>,
        upstream: FloatTensor<Self>,
        #[extension_type] qparams: Qparams<Self>,
        layout: Layout,
    ) -> FloatTensor<Self>;

    #[fusion(meta = |_, layout: &Layout| spec::words(layout.param_words()))]
    fn packed_from_floats(floats: FloatTensor<Self>, layout: Layout) -> IntTensor<Self>;

    #[fusion(meta = |_, layout: &Layout| spec::floats(layout))]
    fn packed_to_floats(params: IntTensor<Self>, layout: Layout) -> FloatTensor<Self>;

    /// `factor` multiplies the gradient of `floats`.
    #[fusion(dtype = input, shape = input)]
    fn packed_fake_quantize_learned(
        input: FloatTensor<Self>,
        floats: FloatTensor<Self>,
        layout: Layout,
        factor: f32,
    ) -> FloatTensor<Self> {
        _ = factor;
        let params = Self::packed_from_floats(floats, layout.clone());
        Self::packed_fake_quantize(input, Qparams::Given(params), layout)
    }

    #[fusion(meta = |input: &spec::TensorSpec, _, _, layout: &Layout, _| GradientsMetadata {
        input: input.clone(),
        floats: spec::floats(layout),
    })]
    fn packed_learned_gradients(
        input: FloatTensor<Self>,
        upstream: FloatTensor<Self>,
        params: IntTensor<Self>,
        layout: Layout,
        factor: f32,
    ) -> Gradients<Self>;

    #[fusion(dtype = DType::F32, shape = [2 * layout.grid().iter().product::<usize>()].into())]
    fn packed_ranges(input: FloatTensor<Self>, layout: Layout) -> FloatTensor<Self>;

    #[fusion(meta = |_, _| spec::words(cubequant::HISTOGRAM_BINS))]
    fn packed_histogram(input: FloatTensor<Self>, range: FloatTensor<Self>) -> IntTensor<Self>;

    #[fusion(dtype = *dtype, shape = layer.output_shape().into())]
    fn packed_w8a8(
        #[extension_type] input: Buffers<Self>,
        #[extension_type] weight: Buffers<Self>,
        #[extension_type] bias: OptionalFloats<Self>,
        layer: W8A8Layer,
        dtype: DType,
    ) -> FloatTensor<Self>;

    /// `weightᵀ + down · up`.
    #[fusion(dtype = down, shape = [layout.shape()[1], layout.shape()[0]].into())]
    fn packed_adapted(
        #[extension_type] weight: Buffers<Self>,
        down: FloatTensor<Self>,
        up: FloatTensor<Self>,
        layout: Layout,
    ) -> FloatTensor<Self> {
        let decoded = Self::float_transpose(Self::packed_dequantize(weight, layout, down.dtype()));
        Self::float_add(Self::float_matmul(down, up), decoded)
    }

    #[fusion(dtype = *dtype, shape = layout.shape().to_vec().into())]
    fn packed_dequantize(
        #[extension_type] packed: Buffers<Self>,
        layout: Layout,
        dtype: DType,
    ) -> FloatTensor<Self>;

    /// Dequantizes a model's weight, unless the fuser finds a way not to.
    #[fusion(dtype = *dtype, shape = weight.layout.shape().to_vec().into())]
    fn packed_weight(
        #[extension_type] packed: Buffers<Self>,
        #[fusion(scalar = weight.token)] weight: Arc<RegisteredWeight>,
        dtype: DType,
    ) -> FloatTensor<Self> {
        weight.count_decoded();
        Self::packed_dequantize(packed, weight.layout.clone(), dtype)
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
