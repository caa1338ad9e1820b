//! The gathered matmul's gradient, which goes to its input.

use burn::backend::{
    TensorMetadata,
    tensor::{FloatTensor, IntTensor},
};
use burn_autodiff::{
    Autodiff,
    checkpoint::{base::Checkpointer, strategy::CheckpointStrategy},
    grads::Gradients,
    ops::{Backward, Ops, OpsKind, unary},
};
use cubequant::ExpertsLayer;

use crate::ops::{Buffers, ExpertsOps};

#[derive(Debug)]
struct Gathered {
    /// Whether a token's experts have one input row.
    is_shared: bool,
}

impl<B: ExpertsOps> Backward<B, 1> for Gathered {
    type State = (IntTensor<B>, Buffers<B>, ExpertsLayer);

    fn backward(self, ops: Ops<Self::State, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let (ids, weight, layer) = ops.state;
        unary::<B, _>(ops.parents, ops.node, grads, |grad| {
            let of_pairs = B::packed_experts_gradient(grad, ids, weight, layer);
            if self.is_shared { B::float_sum_dim(of_pairs, 1) } else { of_pairs }
        });
    }
}

impl<B: ExpertsOps, C: CheckpointStrategy> ExpertsOps for Autodiff<B, C> {
    fn packed_experts(
        input: FloatTensor<Self>,
        ids: IntTensor<B>,
        Buffers { codes, params }: Buffers<Self>,
        layer: ExpertsLayer,
        _: bool,
    ) -> FloatTensor<Self> {
        let ((input, node), weight) = (input.into_parts(), Buffers { codes, params });
        let is_shared = input.shape()[1] != layer.output_shape()[1];
        let output = B::packed_experts(input, ids.clone(), weight.clone(), layer.clone(), false);
        match (Gathered { is_shared }).prepare::<C>([node]).compute_bound().stateful() {
            OpsKind::Tracked(prep) => prep.finish((ids, weight, layer), output),
            OpsKind::UnTracked(prep) => prep.finish(output),
        }
    }

    fn packed_experts_gradient(
        upstream: FloatTensor<Self>,
        ids: IntTensor<B>,
        Buffers { codes, params }: Buffers<Self>,
        layer: ExpertsLayer,
    ) -> FloatTensor<Self> {
        let (upstream, weight) = (upstream.into_primitive(), Buffers { codes, params });
        FloatTensor::<Self>::new(B::packed_experts_gradient(upstream, ids, weight, layer))
    }
}
