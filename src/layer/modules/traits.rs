//! The public calls.

use burn::tensor::Tensor;

use crate::layer::qforward::Sealed;

/// The explicit call on Burn's `MultiHeadAttention`, `TransformerEncoder`, `TransformerDecoder` and
/// `TransformerDecoderLayer`.
///
/// ```
/// # use burn::{nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput}, prelude::*};
/// # use burn_cubequant::prelude::*;
/// let encoder = TransformerEncoderConfig::new(32, 64, 4, 2).init(&Device::flex());
/// let (encoder, _) = encoder.quantize(&Recipe::new("uint4-g32".parse()?))?;
/// encoder.qforward(TransformerEncoderInput::new(Tensor::ones([1, 5, 32], &Device::flex())));
/// assert!(encoder.packed_usage().values().all(|usage| usage.decoded == 0));
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
pub trait PackedAttention: Sealed {
    /// What `forward` takes.
    type Input;
    /// What `forward` returns.
    type Output;

    /// `forward`, with each `Linear` called by [`qforward`](crate::PackedLinear::qforward).
    ///
    /// # Panics
    ///
    /// Where `forward` would, or the `qforward` of a layer.
    fn qforward(&self, input: Self::Input) -> Self::Output;
}

/// The explicit call on the modules whose `forward` takes three arguments, the last an optional
/// mask: Burn's `CrossAttention`, `TransformerEncoderLayer` and `DeformConv2d`.
///
/// ```
/// # use burn::{nn::attention::CrossAttentionConfig, prelude::*};
/// # use burn_cubequant::prelude::*;
/// let device = Device::flex();
/// let attention = CrossAttentionConfig::new(32, 64, 4, 2, 8).init(&device);
/// let (attention, _) = attention.quantize(&Recipe::new("uint4-g32".parse()?))?;
/// let (query, context) = (Tensor::ones([1, 3, 32], &device), Tensor::ones([1, 7, 64], &device));
/// assert_eq!(attention.qforward(query, context, None).dims(), [1, 3, 32]);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
pub trait PackedMasked<const D: usize>: Sealed {
    /// The second argument of `forward`: the context, the padding mask or the offsets.
    type Context;
    /// The third argument of `forward`.
    type Mask;

    /// `forward`, with each `Linear` called by [`qforward`](crate::PackedLinear::qforward). A
    /// `DeformConv2d` quantizes its input and its output if the recipe says so, and multiplies in
    /// floats.
    ///
    /// # Panics
    ///
    /// Where `forward` would, or the `qforward` of a layer.
    fn qforward(
        &self,
        input: Tensor<D>,
        context: Self::Context,
        mask: Option<Self::Mask>,
    ) -> Tensor<D>;
}

/// The explicit call on Burn's `Lstm`, `Gru`, `Rnn`, `BiLstm`, `BiGru` and `BiRnn`.
///
/// ```
/// # use burn::{nn::LstmConfig, prelude::*};
/// # use burn_cubequant::prelude::*;
/// let lstm = LstmConfig::new(32, 64, true).init(&Device::flex());
/// let (lstm, _) = lstm.quantize(&Recipe::new("uint4-g32".parse()?))?;
/// let (output, state) = lstm.qforward(Tensor::ones([2, 5, 32], &Device::flex()), None);
/// assert_eq!((output.dims(), state.hidden.dims()), ([2, 5, 64], [2, 64]));
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
pub trait PackedRecurrent: Sealed {
    /// The initial state that `forward` takes.
    type State;
    /// What `forward` returns.
    type Output;

    /// `forward`, with each `Linear` called by [`qforward`](crate::PackedLinear::qforward).
    ///
    /// A gate's `hidden_transform` is called at each time step, and its quantizers count each call
    /// as a pass. Its `input_transform` is called once for the whole sequence, unless a dynamic
    /// scale would then span several time steps.
    ///
    /// # Panics
    ///
    /// Where `forward` would, or the `qforward` of a layer.
    fn qforward(&self, input: Tensor<3>, state: Option<Self::State>) -> Self::Output;
}
