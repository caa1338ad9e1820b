//! Running any recurrent cell over a sequence, in one direction or both.

use burn::{
    nn::{GateController, Linear},
    tensor::Tensor,
};
use cubequant::{Granularity, ScaleType};

use crate::{
    ActivationQuant,
    layer::{
        matrix::{as_rows, reshaped},
        qforward::{PackedLinear, parts},
    },
};

/// A slice's gradient is as large as what it was cut from, so time steps are cut from chunks of this
/// many and not from the whole sequence.
const CHUNK_STEPS: usize = 32;

/// Tensors of `[batch, hidden_size]`. The first is the hidden state, which is also the output.
pub(super) type State<const N: usize> = [Tensor<2>; N];

pub(super) trait Cell<const N: usize> {
    fn hidden_size(&self) -> usize;

    /// A function from a time step and the state before it to the state after it.
    fn transition(&self, sequence: &Sequence) -> impl Fn(usize, State<N>) -> State<N>;
}

pub(super) struct Sequence {
    /// The batch's rows for the first time step, then those for the second, and so on.
    rows: Tensor<2>,
    steps: usize,
    batch: usize,
    batch_first: bool,
}

impl Sequence {
    pub fn new(input: Tensor<3>, batch_first: bool) -> Self {
        let input = if batch_first { input.swap_dims(0, 1) } else { input };
        let [steps, batch, _] = input.dims();
        Self { rows: as_rows(input, 2), steps, batch, batch_first }
    }

    /// The hidden state of each time step, laid out as the input was, and the last state.
    pub fn run<const N: usize>(
        &self,
        cell: &impl Cell<N>,
        state: Option<State<N>>,
        reverse: bool,
    ) -> (Tensor<3>, State<N>) {
        let (size, device, dtype) = (cell.hidden_size(), self.rows.device(), self.rows.dtype());
        let zeros = |_| Tensor::zeros([self.batch, size], (&device, dtype));
        let mut state = state.unwrap_or_else(|| std::array::from_fn(zeros));
        let shape = [self.batch, self.steps, size];
        let output = if shape.contains(&0) {
            Tensor::empty(shape, (&device, dtype))
        } else {
            let (transition, mut outputs) = (cell.transition(self), Vec::new());
            for done in 0..self.steps {
                state = transition(if reverse { self.steps - 1 - done } else { done }, state);
                outputs.push(state[0].clone());
            }
            if reverse {
                outputs.reverse();
            }
            reshaped(Tensor::cat(outputs, 1), shape)
        };
        (if self.batch_first { output } else { output.swap_dims(0, 1) }, state)
    }

    /// Runs the first cell forward and the second in reverse. Their outputs are joined along the
    /// last axis, and their states are stacked along a new first axis.
    pub fn run_both_ways<const N: usize>(
        &self,
        cells: [&impl Cell<N>; 2],
        state: Option<[Tensor<3>; N]>,
    ) -> (Tensor<3>, [Tensor<3>; N]) {
        let [(forward, forward_state), (reverse, reverse_state)] = [0, 1].map(|direction| {
            let half = |both: Tensor<3>| both.narrow(0, direction, 1).squeeze_dim(0);
            self.run(cells[direction], state.clone().map(|state| state.map(half)), direction == 1)
        });
        let stacked = |part: usize| {
            Tensor::stack(vec![forward_state[part].clone(), reverse_state[part].clone()], 0)
        };
        (Tensor::cat(vec![forward, reverse], 2), std::array::from_fn(stacked))
    }

    /// The input's share of a gate does not depend on the state, so it is computed ahead.
    pub fn gate<'a>(&self, gate: &'a GateController) -> Gate<'a> {
        let layer = &gate.input_transform;
        let inputs = if keeps_rows_apart(layer) {
            self.time_steps(layer.qforward(self.rows.clone())).collect()
        } else {
            self.time_steps(self.rows.clone()).map(|rows| layer.qforward(rows)).collect()
        };
        Gate { inputs, hidden_transform: &gate.hidden_transform }
    }

    fn time_steps(&self, rows: Tensor<2>) -> impl Iterator<Item = Tensor<2>> {
        let chunks = rows.split(CHUNK_STEPS * self.batch, 0);
        chunks.into_iter().flat_map(|chunk| chunk.split(self.batch, 0))
    }
}

/// Whether a row's output is the same whatever rows come with it. A dynamic scale over several
/// rows would let later time steps change earlier ones.
fn keeps_rows_apart(layer: &Linear) -> bool {
    let is_row_wise = |settings: &ActivationQuant| {
        let has_row_scales = match settings.scheme.granularity() {
            Granularity::Axis(axis) => *axis == 0,
            Granularity::Block(block) => block.iter().rev().skip(1).all(|&rows| rows == 1),
            _ => false,
        };
        // E4M3 scales are multiples of one scale for the whole tensor.
        let stays_in_row = |scale| has_row_scales && scale != ScaleType::E4M3;
        settings.is_static() || settings.scheme.scale_type().is_none_or(stays_in_row)
    };
    parts(&layer.weight, true).is_none_or(|parts| {
        parts.input.iter().chain(&parts.output).all(|quantizer| is_row_wise(&quantizer.settings))
    })
}

/// A gate over one sequence.
pub(super) struct Gate<'a> {
    /// The output of `input_transform` at each time step.
    pub inputs: Vec<Tensor<2>>,
    pub hidden_transform: &'a Linear,
}

impl Gate<'_> {
    /// What the gate's activation function takes at this time step.
    pub fn sum(&self, step: usize, hidden: &Tensor<2>) -> Tensor<2> {
        self.hidden_transform.qforward(hidden.clone()) + self.inputs[step].clone()
    }
}
