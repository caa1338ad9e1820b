//! The cells of Burn's recurrent modules.

use burn::{
    nn::{BiGru, BiLstm, BiRnn, Gru, Lstm, LstmState, Rnn, RnnState},
    tensor::Tensor,
};

use super::{
    sequence::{Cell, Sequence, State},
    traits::PackedRecurrent,
};
use crate::layer::qforward::{PackedLinear, Sealed};

fn clipped(values: Tensor<2>, limit: Option<f64>) -> Tensor<2> {
    limit.into_iter().fold(values, |values, limit| values.clamp(-limit, limit))
}

fn complement(gate: &Tensor<2>) -> Tensor<2> {
    -gate.clone() + 1.0
}

impl Cell<1> for Rnn {
    fn hidden_size(&self) -> usize {
        self.d_hidden
    }

    fn transition(&self, sequence: &Sequence) -> impl Fn(usize, State<1>) -> State<1> {
        let gate = sequence.gate(&self.gate);
        move |step, [hidden]| {
            [clipped(self.hidden_activation.qforward(gate.sum(step, &hidden)), self.clip)]
        }
    }
}

impl Cell<1> for Gru {
    fn hidden_size(&self) -> usize {
        self.d_hidden
    }

    fn transition(&self, sequence: &Sequence) -> impl Fn(usize, State<1>) -> State<1> {
        let [update, reset, new] =
            [&self.update_gate, &self.reset_gate, &self.new_gate].map(|gate| sequence.gate(gate));
        move |step, [hidden]| {
            let [kept, recalled] = [&update, &reset]
                .map(|gate| self.gate_activation.qforward(gate.sum(step, &hidden)));
            let sum = if self.reset_after {
                new.hidden_transform.qforward(hidden.clone()) * recalled + new.inputs[step].clone()
            } else {
                new.sum(step, &(recalled * hidden.clone()))
            };
            let written = self.hidden_activation.qforward(sum) * complement(&kept);
            [clipped(written + kept * hidden, self.clip)]
        }
    }
}

impl Cell<2> for Lstm {
    fn hidden_size(&self) -> usize {
        self.d_hidden
    }

    fn transition(&self, sequence: &Sequence) -> impl Fn(usize, State<2>) -> State<2> {
        let [input, output, candidate] =
            [&self.input_gate, &self.output_gate, &self.cell_gate].map(|gate| sequence.gate(gate));
        let forget = (!self.input_forget).then(|| {
            let gate = self.forget_gate.as_ref();
            sequence.gate(gate.expect("qforward: an LSTM needs a forget gate or `input_forget`"))
        });
        move |step, [hidden, cell]| {
            let [admitted, shown] = [&input, &output]
                .map(|gate| self.gate_activation.qforward(gate.sum(step, &hidden)));
            let kept = match &forget {
                Some(gate) => self.gate_activation.qforward(gate.sum(step, &hidden)),
                None => complement(&admitted),
            };
            let written = admitted * self.cell_activation.qforward(candidate.sum(step, &hidden));
            let cell = clipped(kept * cell + written, self.clip);
            [shown * self.hidden_activation.qforward(cell.clone()), cell]
        }
    }
}

impl Sealed for Rnn {}
impl Sealed for Gru {}
impl Sealed for Lstm {}
impl Sealed for BiRnn {}
impl Sealed for BiGru {}
impl Sealed for BiLstm {}

impl PackedRecurrent for Rnn {
    type State = RnnState<2>;
    type Output = (Tensor<3>, RnnState<2>);

    fn qforward(&self, input: Tensor<3>, state: Option<Self::State>) -> Self::Output {
        let (sequence, state) =
            (Sequence::new(input, self.batch_first), state.map(|state| [state.hidden]));
        let (output, [hidden]) = sequence.run(self, state, self.reverse);
        (output, RnnState { hidden })
    }
}

impl PackedRecurrent for Gru {
    type State = Tensor<2>;
    type Output = Tensor<3>;

    fn qforward(&self, input: Tensor<3>, state: Option<Self::State>) -> Self::Output {
        Sequence::new(input, true).run(self, state.map(|hidden| [hidden]), false).0
    }
}

impl PackedRecurrent for Lstm {
    type State = LstmState<2>;
    type Output = (Tensor<3>, LstmState<2>);

    fn qforward(&self, input: Tensor<3>, state: Option<Self::State>) -> Self::Output {
        let (sequence, state) =
            (Sequence::new(input, self.batch_first), state.map(|state| [state.hidden, state.cell]));
        let (output, [hidden, cell]) = sequence.run(self, state, self.reverse);
        (output, LstmState { hidden, cell })
    }
}

impl PackedRecurrent for BiRnn {
    type State = RnnState<3>;
    type Output = (Tensor<3>, RnnState<3>);

    fn qforward(&self, input: Tensor<3>, state: Option<Self::State>) -> Self::Output {
        let (sequence, state) =
            (Sequence::new(input, self.batch_first), state.map(|state| [state.hidden]));
        let (output, [hidden]) = sequence.run_both_ways([&self.forward, &self.reverse], state);
        (output, RnnState { hidden })
    }
}

impl PackedRecurrent for BiGru {
    type State = Tensor<3>;
    type Output = (Tensor<3>, Tensor<3>);

    fn qforward(&self, input: Tensor<3>, state: Option<Self::State>) -> Self::Output {
        let (sequence, state) = (Sequence::new(input, self.batch_first), state.map(|all| [all]));
        let (output, [hidden]) = sequence.run_both_ways([&self.forward, &self.reverse], state);
        (output, hidden)
    }
}

impl PackedRecurrent for BiLstm {
    type State = LstmState<3>;
    type Output = (Tensor<3>, LstmState<3>);

    fn qforward(&self, input: Tensor<3>, state: Option<Self::State>) -> Self::Output {
        let (sequence, state) =
            (Sequence::new(input, self.batch_first), state.map(|state| [state.hidden, state.cell]));
        let (output, [hidden, cell]) =
            sequence.run_both_ways([&self.forward, &self.reverse], state);
        (output, LstmState { hidden, cell })
    }
}
