//! The gradients that pass a packed weight. It stays packed until its turn in the backward pass.

use burn::backend::{TensorMetadata, tensor::FloatTensor};
use burn_autodiff::{
    Autodiff, NodeId,
    checkpoint::{
        base::Checkpointer,
        retro_forward::RetroForward,
        state::BackwardStates,
        strategy::{BalancedCheckpointing, CheckpointStrategy},
    },
    grads::Gradients,
    ops::{Backward, Ops, OpsKind, unary},
};
use cubequant::Layout;

use crate::ops::{Buffers, PackedOps};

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

pub(super) fn matmul<B: PackedOps, C: CheckpointStrategy>(
    input: FloatTensor<Autodiff<B, C>>,
    weight: Buffers<B>,
    layout: Layout,
) -> FloatTensor<Autodiff<B, C>> {
    let (input, node) = input.into_parts();
    let output = B::packed_matmul(input, weight.clone(), layout.clone());
    match Matmul.prepare::<C>([node]).compute_bound().stateful() {
        OpsKind::Tracked(prep) => prep.finish((weight, layout), output),
        OpsKind::UnTracked(prep) => prep.finish(output),
    }
}

#[derive(Debug)]
struct Adapted;

impl<B: PackedOps> Backward<B, 2> for Adapted {
    type State = [FloatTensor<B>; 2];

    fn backward(self, ops: Ops<Self::State, 2>, grads: &mut Gradients, _: &mut Checkpointer) {
        let (grad, [down, up]) = (grads.consume::<B>(&ops.node), ops.state.map(B::float_transpose));
        let products = [(grad.clone(), up), (down, grad)];
        for (parent, (left, right)) in ops.parents.into_iter().zip(products) {
            if let Some(parent) = parent {
                grads.register::<B>(parent.id, B::float_matmul(left, right));
            }
        }
    }
}

#[derive(Debug)]
struct Decoding<B: PackedOps> {
    weight: Buffers<B>,
    factors: [NodeId; 2],
    layout: Layout,
}

impl<B: PackedOps> RetroForward for Decoding<B> {
    fn forward(&self, states: &mut BackwardStates, output: NodeId) {
        let [down, up] = self.factors.map(|factor| states.get_state(&factor));
        states.save(output, B::packed_adapted(self.weight.clone(), down, up, self.layout.clone()));
    }
}

/// It is always checkpointed, so the layer that uses it keeps the way to make it, not its values.
pub(super) fn adapted<B: PackedOps, C: CheckpointStrategy>(
    weight: Buffers<B>,
    factors: [FloatTensor<Autodiff<B, C>>; 2],
    layout: Layout,
) -> FloatTensor<Autodiff<B, C>> {
    let [down, up] = factors.each_ref().map(|factor| factor.primitive().clone());
    let output = B::packed_adapted(weight.clone(), down.clone(), up.clone(), layout.clone());
    let decoding =
        Decoding { weight, factors: factors.each_ref().map(|factor| factor.id()), layout };
    let prep =
        Adapted.prepare::<BalancedCheckpointing>(factors.each_ref().map(|factor| factor.node()));
    match prep.memory_bound().retro_forward(decoding).parents(&factors).stateful() {
        OpsKind::Tracked(prep) => prep.finish([down, up], output),
        OpsKind::UnTracked(prep) => prep.finish(output),
    }
}
