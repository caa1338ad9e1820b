//! The modules that treat each token alone.

use burn::{
    nn::{SwiGlu, activation::Activation, transformer::PositionWiseFeedForward},
    tensor::{Tensor, activation::silu},
};

use crate::layer::qforward::{PackedLinear, Sealed};

impl Sealed for SwiGlu {}
impl Sealed for Activation {}
impl Sealed for PositionWiseFeedForward {}

impl PackedLinear for SwiGlu {
    fn qforward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        silu(self.linear_inner.qforward(input.clone())) * self.linear_outer.qforward(input)
    }
}

impl PackedLinear for Activation {
    fn qforward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        match self {
            Self::SwiGlu(gated) => gated.qforward(input),
            _ => self.forward(input),
        }
    }
}

impl PackedLinear for PositionWiseFeedForward {
    fn qforward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let hidden = self.activation.qforward(self.linear_inner.qforward(input));
        self.linear_outer.qforward(self.dropout.forward(hidden))
    }
}
