//! The gradients of fake-quant and of the packed matmul. Codes and scales are constants.

use burn::{
    backend::{
        TensorMetadata, get_or_init_device_settings,
        tensor::{FloatTensor, IntTensor},
    },
    tensor::DType,
};
use burn_autodiff::{
    Autodiff,
    checkpoint::{base::Checkpointer, strategy::CheckpointStrategy},
    grads::Gradients,
    ops::{Backward, Ops, OpsKind, unary},
};
use cubequant::Layout;

use super::{Buffers, PackedOps, Source};

/// Passes the gradient wherever the rounded code is in range.
#[derive(Debug)]
struct StraightThrough;

impl<B: PackedOps> Backward<B, 1> for StraightThrough {
    type State = (FloatTensor<B>, Source<B>, Layout);

    fn backward(self, ops: Ops<Self::State, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let (input, source, layout) = ops.state;
        unary::<B, _>(ops.parents, ops.node, grads, |grad| {
            let bool_dtype = get_or_init_device_settings::<B>(&grad.device()).bool_dtype;
            let saturation = B::packed_saturation(input, source, layout);
            let saturated = B::float_greater_elem(saturation, 0.into(), bool_dtype);
            B::float_mask_fill(grad, saturated, 0.into())
        });
    }
}

/// Keeps the weight packed until its turn in the backward pass.
#[derive(Debug)]
struct Matmul;

impl<B: PackedOps> Backward<B, 1> for Matmul {
    type State = (Buffers<B>, Layout);

    fn backward(self, ops: Ops<Self::State, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let (weight, layout) = ops.state;
        unary::<B, _>(ops.parents, ops.node, grads, |grad| {
            let (outputs, inputs) = (layout.shape()[0], layout.shape()[1]);
            let leading = grad.shape()[..grad.rank() - 1].to_vec();
            let weight = B::packed_dequantize(weight, layout, grad.dtype());
            let rows = B::float_reshape(grad, [leading.iter().product(), outputs].into());
            B::float_reshape(B::float_matmul(rows, weight), [leading, vec![inputs]].concat().into())
        });
    }
}

fn inner_source<B: PackedOps, C: CheckpointStrategy>(source: Source<Autodiff<B, C>>) -> Source<B> {
    source.given().map_or(Source::Fitted, Source::Given)
}

fn inner<B: PackedOps, C: CheckpointStrategy>(packed: Buffers<Autodiff<B, C>>) -> Buffers<B> {
    Buffers { codes: packed.codes, params: packed.params }
}

impl<B: PackedOps, C: CheckpointStrategy> PackedOps for Autodiff<B, C> {
    fn packed_fit(input: FloatTensor<Self>, layout: Layout) -> IntTensor<B> {
        B::packed_fit(input.into_primitive(), layout)
    }

    fn packed_fit_range(
        min: FloatTensor<Self>,
        max: FloatTensor<Self>,
        layout: Layout,
    ) -> IntTensor<B> {
        B::packed_fit_range(min.into_primitive(), max.into_primitive(), layout)
    }

    fn packed_quantize(
        input: FloatTensor<Self>,
        source: Source<Self>,
        layout: Layout,
    ) -> Buffers<Self> {
        let packed = B::packed_quantize(input.into_primitive(), inner_source(source), layout);
        Buffers { codes: packed.codes, params: packed.params }
    }

    fn packed_fake_quantize(
        input: FloatTensor<Self>,
        source: Source<Self>,
        layout: Layout,
    ) -> FloatTensor<Self> {
        let ((input, node), source) = (input.into_parts(), inner_source(source));
        match StraightThrough.prepare::<C>([node]).compute_bound().stateful() {
            OpsKind::Tracked(prep) => {
                let state = (input.clone(), source.clone(), layout.clone());
                prep.finish(state, B::packed_fake_quantize(input, source, layout))
            }
            OpsKind::UnTracked(prep) => prep.finish(B::packed_fake_quantize(input, source, layout)),
        }
    }

    fn packed_saturation(
        input: FloatTensor<Self>,
        source: Source<Self>,
        layout: Layout,
    ) -> FloatTensor<Self> {
        let saturation = B::packed_saturation(input.into_primitive(), inner_source(source), layout);
        FloatTensor::<Self>::new(saturation)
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
        let ((input, node), weight) = (input.into_parts(), inner(weight));
        let output = B::packed_matmul(input, weight.clone(), layout.clone());
        match Matmul.prepare::<C>([node]).compute_bound().stateful() {
            OpsKind::Tracked(prep) => prep.finish((weight, layout), output),
            OpsKind::UnTracked(prep) => prep.finish(output),
        }
    }
}
