//! Burn's transformer encoder and decoder, and their layers.

use burn::{
    nn::{
        Dropout, LayerNorm,
        attention::MultiHeadAttention,
        transformer::{
            TransformerDecoder, TransformerDecoderInput, TransformerDecoderLayer,
            TransformerEncoder, TransformerEncoderInput, TransformerEncoderLayer,
        },
    },
    tensor::{Bool, Tensor},
};

use super::{
    attention::{Heads, Masks},
    traits::{PackedAttention, PackedMasked},
};
use crate::burn_shims::private_fields;
use crate::layer::qforward::{PackedLinear, Sealed};

/// The residual stream through one layer.
struct Stream<'a> {
    values: Tensor<3>,
    dropout: &'a Dropout,
    norm_first: bool,
}

impl Stream<'_> {
    /// Adds a sublayer's output. One of the norms applies: `before` to the sublayer's input if
    /// `norm_first`, and otherwise `after` to the sum. Burn numbers them differently in the two cases.
    fn through(
        self,
        [before, after]: [&LayerNorm; 2],
        sublayer: impl FnOnce(Tensor<3>) -> Tensor<3>,
    ) -> Self {
        let input = self.values.clone();
        let input = if self.norm_first { before.forward(input) } else { input };
        // Flex adds in place if nothing else holds the left side.
        let sum = self.dropout.forward(sublayer(input)) + self.values;
        Self { values: if self.norm_first { sum } else { after.forward(sum) }, ..self }
    }
}

fn attend(
    module: &MultiHeadAttention,
    query: Tensor<3>,
    source: Tensor<3>,
    masks: &Masks,
) -> Tensor<3> {
    Heads::from(module).attend([query, source.clone(), source], masks).context
}

fn encode(layer: &TransformerEncoderLayer, values: Tensor<3>, masks: &Masks) -> Tensor<3> {
    let TransformerEncoderLayer { mha, pwff, norm_1, norm_2, dropout, norm_first } = layer;
    Stream { values, dropout, norm_first: *norm_first }
        .through([norm_2, norm_1], |input| attend(mha, input.clone(), input, masks))
        .through([norm_1, norm_2], |input| pwff.qforward(input))
        .values
}

/// The target after all of `layers`.
fn decode(layers: &[TransformerDecoderLayer], input: &TransformerDecoderInput) -> Tensor<3> {
    let input = private_fields::TransformerDecoderInput::of(input).clone();
    let target_masks = Masks::new(input.target_mask_pad, input.target_mask_attn);
    let memory_masks = Masks::new(input.memory_mask_pad, input.memory_mask_attn);
    let memory = input.memory;
    layers.iter().fold(input.target, |values, layer| {
        let TransformerDecoderLayer { self_attn, cross_attn, norm_1, norm_2, norm_3, .. } = layer;
        let to_itself = |input: Tensor<3>| attend(self_attn, input.clone(), input, &target_masks);
        let to_memory = |input| attend(cross_attn, input, memory.clone(), &memory_masks);
        Stream { values, dropout: &layer.dropout, norm_first: layer.norm_first }
            .through([norm_3, norm_1], to_itself)
            .through([norm_1, norm_2], to_memory)
            .through([norm_2, norm_3], |input| layer.pwff.qforward(input))
            .values
    })
}

impl Sealed for TransformerEncoder {}
impl Sealed for TransformerEncoderLayer {}
impl Sealed for TransformerDecoder {}
impl Sealed for TransformerDecoderLayer {}

impl PackedAttention for TransformerEncoder {
    type Input = TransformerEncoderInput;
    type Output = Tensor<3>;

    fn qforward(&self, input: Self::Input) -> Tensor<3> {
        let input = private_fields::TransformerEncoderInput::of(&input).clone();
        let masks = Masks::new(input.mask_pad, input.mask_attn);
        self.layers.iter().fold(input.tensor, |values, layer| encode(layer, values, &masks))
    }
}

impl PackedMasked<3> for TransformerEncoderLayer {
    type Context = Option<Tensor<2, Bool>>;
    type Mask = Tensor<3, Bool>;

    fn qforward(
        &self,
        input: Tensor<3>,
        mask_pad: Self::Context,
        mask_attn: Option<Self::Mask>,
    ) -> Tensor<3> {
        encode(self, input, &Masks::new(mask_pad, mask_attn))
    }
}

impl PackedAttention for TransformerDecoder {
    type Input = TransformerDecoderInput;
    type Output = Tensor<3>;

    fn qforward(&self, input: Self::Input) -> Tensor<3> {
        decode(&self.layers, &input)
    }
}

impl PackedAttention for TransformerDecoderLayer {
    type Input = TransformerDecoderInput;
    type Output = TransformerDecoderInput;

    fn qforward(&self, input: Self::Input) -> Self::Output {
        let target = decode(std::slice::from_ref(self), &input);
        let rest = private_fields::TransformerDecoderInput::of(&input).clone();
        let next = Self::Output::new(target, rest.memory);
        let next = rest.target_mask_pad.into_iter().fold(next, Self::Output::target_mask_pad);
        let next = rest.target_mask_attn.into_iter().fold(next, Self::Output::target_mask_attn);
        let next = rest.memory_mask_pad.into_iter().fold(next, Self::Output::memory_mask_pad);
        rest.memory_mask_attn.into_iter().fold(next, Self::Output::memory_mask_attn)
    }
}
