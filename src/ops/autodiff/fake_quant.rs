//! The gradients of fake-quant. Nothing is kept for them but the input and any given parameters,
//! and under checkpointing not even the output.

use burn::backend::{TensorMetadata, tensor::FloatTensor};
use burn_autodiff::{
    Autodiff, NodeId,
    checkpoint::{
        base::Checkpointer, retro_forward::RetroForward, state::BackwardStates,
        strategy::CheckpointStrategy,
    },
    grads::Gradients,
    ops::{Backward, Ops, OpsKind, unary},
};
use cubequant::Layout;

use crate::ops::{PackedOps, Qparams};

/// One call, from which both its output and its gradients can be made again.
#[derive(Debug, Clone)]
struct Call<B: PackedOps> {
    input: NodeId,
    /// The learned floats that `qparams` was rounded from.
    floats: Option<NodeId>,
    qparams: Qparams<B>,
    layout: Layout,
}

impl<B: PackedOps> Call<B> {
    fn run(&self, input: FloatTensor<B>) -> FloatTensor<B> {
        B::packed_fake_quantize(input, self.qparams.clone(), self.layout.clone())
    }
}

impl<B: PackedOps> RetroForward for Call<B> {
    fn forward(&self, states: &mut BackwardStates, output: NodeId) {
        // Burn counts on each parent being taken once.
        self.floats.inspect(|floats| drop(states.get_state::<FloatTensor<B>>(floats)));
        let input = states.get_state(&self.input);
        states.save(output, self.run(input));
    }
}

/// The straight-through estimator: passes the gradient wherever the rounded code is in range.
#[derive(Debug)]
struct StraightThrough;

impl<B: PackedOps> Backward<B, 1> for StraightThrough {
    type State = Call<B>;

    fn backward(
        self,
        ops: Ops<Call<B>, 1>,
        grads: &mut Gradients,
        checkpointer: &mut Checkpointer,
    ) {
        let Call { input, qparams, layout, .. } = ops.state;
        let input: FloatTensor<B> = checkpointer.retrieve_node_output(input);
        unary::<B, _>(ops.parents, ops.node, grads, |grad| {
            let grad = B::float_cast(grad, input.dtype().into());
            B::packed_gradient(input, grad, qparams, layout)
        });
    }
}

/// Also gives the parameters' floats their gradient, times this factor.
#[derive(Debug)]
struct Learned(f32);

impl<B: PackedOps> Backward<B, 2> for Learned {
    type State = Call<B>;

    fn backward(
        self,
        ops: Ops<Call<B>, 2>,
        grads: &mut Gradients,
        checkpointer: &mut Checkpointer,
    ) {
        let Call { input, qparams, layout, .. } = ops.state;
        let input: FloatTensor<B> = checkpointer.retrieve_node_output(input);
        let grad = B::float_cast(grads.consume::<B>(&ops.node), input.dtype().into());
        let params = qparams.given().expect("learned parameters are given ones");
        let both = B::packed_learned_gradients(input, grad, params, layout, self.0);
        for (parent, grad) in ops.parents.into_iter().zip([both.input, both.floats]) {
            if let Some(parent) = parent {
                grads.register::<B>(parent.id, grad);
            }
        }
    }
}

pub(super) fn straight_through<B: PackedOps, C: CheckpointStrategy>(
    input: FloatTensor<Autodiff<B, C>>,
    qparams: Qparams<B>,
    layout: Layout,
) -> FloatTensor<Autodiff<B, C>> {
    let call = Call { input: input.id(), floats: None, qparams, layout };
    let output = call.run(input.primitive().clone());
    let prep = StraightThrough.prepare::<C>([input.node()]).memory_bound();
    match prep.retro_forward(call.clone()).parents([&input]).stateful() {
        OpsKind::Tracked(mut prep) => {
            prep.checkpoint(&input);
            prep.finish(call, output)
        }
        OpsKind::UnTracked(prep) => prep.finish(output),
    }
}

pub(super) fn learned<B: PackedOps, C: CheckpointStrategy>(
    [input, floats]: [FloatTensor<Autodiff<B, C>>; 2],
    layout: Layout,
    factor: f32,
) -> FloatTensor<Autodiff<B, C>> {
    let qparams = Qparams::Given(B::packed_from_floats(floats.primitive().clone(), layout.clone()));
    let call = Call { input: input.id(), floats: Some(floats.id()), qparams, layout };
    let output = call.run(input.primitive().clone());
    let prep = Learned(factor).prepare::<C>([input.node(), floats.node()]).memory_bound();
    match prep.retro_forward(call.clone()).parents([&input, &floats]).stateful() {
        OpsKind::Tracked(mut prep) => {
            prep.checkpoint(&input);
            prep.finish(call, output)
        }
        OpsKind::UnTracked(prep) => prep.finish(output),
    }
}
