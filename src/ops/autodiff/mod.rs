//! The operations under autodiff. Codes and given scales are constants.

mod experts;
mod fake_quant;
mod weight;

use burn::{
    backend::tensor::{FloatTensor, IntTensor},
    tensor::DType,
};
use burn_autodiff::{Autodiff, checkpoint::strategy::CheckpointStrategy};
use cubequant::{Layout, W8A8Layer};

use super::{Buffers, Gradients, OptionalFloats, PackedOps, Qparams};

fn inner_qparams<B: PackedOps, C: CheckpointStrategy>(
    qparams: Qparams<Autodiff<B, C>>,
) -> Qparams<B> {
    qparams.given().map_or(Qparams::Chosen, Qparams::Given)
}

fn inner<B: PackedOps, C: CheckpointStrategy>(packed: Buffers<Autodiff<B, C>>) -> Buffers<B> {
    Buffers { codes: packed.codes, params: packed.params }
}

impl<B: PackedOps, C: CheckpointStrategy> PackedOps for Autodiff<B, C> {
    fn packed_choose_qparams(input: FloatTensor<Self>, layout: Layout) -> IntTensor<B> {
        B::packed_choose_qparams(input.into_primitive(), layout)
    }

    fn packed_qparams_from_range(
        min: FloatTensor<Self>,
        max: FloatTensor<Self>,
        layout: Layout,
    ) -> IntTensor<B> {
        B::packed_qparams_from_range(min.into_primitive(), max.into_primitive(), layout)
    }

    fn packed_quantize(
        input: FloatTensor<Self>,
        qparams: Qparams<Self>,
        layout: Layout,
    ) -> Buffers<Self> {
        let packed = B::packed_quantize(input.into_primitive(), inner_qparams(qparams), layout);
        Buffers { codes: packed.codes, params: packed.params }
    }

    fn packed_fake_quantize(
        input: FloatTensor<Self>,
        qparams: Qparams<Self>,
        layout: Layout,
    ) -> FloatTensor<Self> {
        fake_quant::straight_through::<B, C>(input, inner_qparams(qparams), layout)
    }

    fn packed_gradient(
        input: FloatTensor<Self>,
        upstream: FloatTensor<Self>,
        qparams: Qparams<Self>,
        layout: Layout,
    ) -> FloatTensor<Self> {
        let (input, upstream) = (input.into_primitive(), upstream.into_primitive());
        FloatTensor::<Self>::new(B::packed_gradient(
            input,
            upstream,
            inner_qparams(qparams),
            layout,
        ))
    }

    fn packed_from_floats(floats: FloatTensor<Self>, layout: Layout) -> IntTensor<B> {
        B::packed_from_floats(floats.into_primitive(), layout)
    }

    fn packed_to_floats(params: IntTensor<B>, layout: Layout) -> FloatTensor<Self> {
        FloatTensor::<Self>::new(B::packed_to_floats(params, layout))
    }

    fn packed_fake_quantize_learned(
        input: FloatTensor<Self>,
        floats: FloatTensor<Self>,
        layout: Layout,
        factor: f32,
    ) -> FloatTensor<Self> {
        fake_quant::learned::<B, C>([input, floats], layout, factor)
    }

    fn packed_learned_gradients(
        input: FloatTensor<Self>,
        upstream: FloatTensor<Self>,
        params: IntTensor<B>,
        layout: Layout,
        factor: f32,
    ) -> Gradients<Self> {
        let both = B::packed_learned_gradients(
            input.into_primitive(),
            upstream.into_primitive(),
            params,
            layout,
            factor,
        );
        let [input, floats] = [both.input, both.floats].map(FloatTensor::<Self>::new);
        Gradients { input, floats }
    }

    fn packed_ranges(input: FloatTensor<Self>, layout: Layout) -> FloatTensor<Self> {
        FloatTensor::<Self>::new(B::packed_ranges(input.into_primitive(), layout))
    }

    fn packed_histogram(input: FloatTensor<Self>, range: FloatTensor<Self>) -> IntTensor<B> {
        B::packed_histogram(input.into_primitive(), range.into_primitive())
    }

    fn packed_w8a8(
        input: Buffers<Self>,
        weight: Buffers<Self>,
        bias: OptionalFloats<Self>,
        layer: W8A8Layer,
        dtype: DType,
    ) -> FloatTensor<Self> {
        let bias = bias
            .values()
            .map_or(OptionalFloats::None, |bias| OptionalFloats::Some(bias.into_primitive()));
        FloatTensor::<Self>::new(B::packed_w8a8(inner(input), inner(weight), bias, layer, dtype))
    }

    fn packed_adapted(
        weight: Buffers<Self>,
        down: FloatTensor<Self>,
        up: FloatTensor<Self>,
        layout: Layout,
    ) -> FloatTensor<Self> {
        weight::adapted::<B, C>(inner(weight), [down, up], layout)
    }

    fn packed_dequantize(packed: Buffers<Self>, layout: Layout, dtype: DType) -> FloatTensor<Self> {
        FloatTensor::<Self>::new(B::packed_dequantize(inner(packed), layout, dtype))
    }

    fn packed_gather(
        packed: Buffers<Self>,
        indices: IntTensor<B>,
        layout: Layout,
        dtype: DType,
    ) -> FloatTensor<Self> {
        FloatTensor::<Self>::new(B::packed_gather(inner(packed), indices, layout, dtype))
    }

    fn packed_matmul(
        input: FloatTensor<Self>,
        weight: Buffers<Self>,
        layout: Layout,
    ) -> FloatTensor<Self> {
        weight::matmul::<B, C>(input, inner(weight), layout)
    }
}
