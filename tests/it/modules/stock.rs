//! Each of Burn's modules with weights, under each of its options, and arguments for it.

use burn::{
    nn::{
        BiGru, BiGruConfig, BiLstm, BiLstmConfig, BiRnn, BiRnnConfig, Gru, GruConfig, Lstm,
        LstmConfig, LstmState, Rnn, RnnConfig, RnnState, SwiGlu, SwiGluConfig,
        activation::ActivationConfig,
        attention::{
            CrossAttention, CrossAttentionConfig, MhaInput, MultiHeadAttention,
            MultiHeadAttentionConfig,
        },
        conv::{
            ConvTranspose1d, ConvTranspose1dConfig, ConvTranspose2d, ConvTranspose2dConfig,
            ConvTranspose3d, ConvTranspose3dConfig, DeformConv2d, DeformConv2dConfig,
        },
        transformer::{
            PositionWiseFeedForward, PositionWiseFeedForwardConfig, TransformerDecoder,
            TransformerDecoderConfig, TransformerDecoderInput, TransformerEncoder,
            TransformerEncoderConfig, TransformerEncoderInput,
        },
    },
    prelude::*,
};
use burn_cubequant::prelude::*;

use crate::{common::random, training::seeded};

pub const WIDTH: usize = 16;
pub const HIDDEN: usize = 8;

/// One type for all, so that the code that quantizes a model is compiled once.
#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant)]
pub enum Stock {
    Attention(MultiHeadAttention),
    Cross(CrossAttention),
    Encoder(TransformerEncoder),
    Decoder(TransformerDecoder),
    FeedForward(PositionWiseFeedForward),
    SwiGlu(SwiGlu),
    Rnn(Rnn),
    Gru(Gru),
    Lstm(Lstm),
    BiRnn(BiRnn),
    BiGru(BiGru),
    BiLstm(BiLstm),
    Transposed1d(ConvTranspose1d),
    Transposed2d(ConvTranspose2d),
    Transposed3d(ConvTranspose3d),
    Deformable(DeformConv2d),
}

/// Each module with Burn's defaults but for dropout, or with every option changed.
pub fn modules(changed: bool, device: &Device) -> Vec<Stock> {
    use ActivationConfig::{Gelu, Relu, Sigmoid, Softsign, SwiGlu, Tanh};

    let (same, clip) = (!changed, changed.then_some(0.1));
    let pick = |default, other| if changed { other } else { default };
    let gated = |width| SwiGlu(SwiGluConfig::new(width, width).with_bias(true));
    let (gate, cell, hidden) =
        (pick(Sigmoid, Softsign), pick(Tanh, Gelu), pick(Tanh, gated(HIDDEN)));
    let (min_float, key_heads, two) = if changed { (-1.0, 2, 2) } else { (-1e4, 6, 1) };
    let attention = MultiHeadAttentionConfig::new(WIDTH, 2).with_dropout(0.0);
    let cross = CrossAttentionConfig::new(WIDTH, HIDDEN, 6, key_heads, 3).with_dropout(0.0);
    let encoder = TransformerEncoderConfig::new(WIDTH, 24, 2, 2).with_dropout(0.0);
    let decoder = TransformerDecoderConfig::new(WIDTH, 24, 2, 2).with_dropout(0.0);
    let feed_forward = PositionWiseFeedForwardConfig::new(WIDTH, 24).with_dropout(0.0);

    let attention = attention.with_min_float(min_float).with_key_bias(same);
    let encoder = encoder.with_norm_first(changed).with_activation(pick(Gelu, Relu));
    let decoder = decoder.with_norm_first(changed).with_activation(pick(Gelu, Relu));
    let rnn = RnnConfig::new(WIDTH, HIDDEN, same).with_batch_first(same).with_reverse(changed);
    let bi_rnn = BiRnnConfig::new(WIDTH, HIDDEN, same).with_batch_first(same);
    macro_rules! gates {
        ($config:expr) => {
            $config
                .with_gate_activation(gate.clone())
                .with_hidden_activation(hidden.clone())
                .with_clip(clip)
        };
    }
    let gru = gates!(GruConfig::new(WIDTH, HIDDEN, same).with_reset_after(same));
    let bi_gru = gates!(BiGruConfig::new(WIDTH, HIDDEN, same).with_reset_after(same));
    let lstm = gates!(LstmConfig::new(WIDTH, HIDDEN, same).with_cell_activation(cell.clone()));
    let lstm = lstm.with_batch_first(same).with_reverse(changed).with_input_forget(changed);
    let bi_lstm = gates!(BiLstmConfig::new(WIDTH, HIDDEN, same).with_cell_activation(cell));
    let transposed_1d = ConvTranspose1dConfig::new([4, 6], 3).with_stride(two);
    let transposed_2d = ConvTranspose2dConfig::new([4, 6], [3, 2]).with_groups(two);
    let transposed_3d = ConvTranspose3dConfig::new([4, 2], [2, 1, 3]).with_dilation([two, 1, 1]);
    let modules = [
        Stock::Attention(attention.with_quiet_softmax(changed).init(device)),
        Stock::Cross(cross.with_min_float(min_float).with_quiet_softmax(changed).init(device)),
        Stock::Encoder(encoder.with_quiet_softmax(changed).init(device)),
        Stock::Decoder(decoder.with_quiet_softmax(changed).init(device)),
        Stock::FeedForward(feed_forward.with_activation(pick(Gelu, gated(24))).init(device)),
        Stock::SwiGlu(SwiGluConfig::new(WIDTH, 24).with_bias(changed).init(device)),
        Stock::Rnn(rnn.with_clip(clip).with_hidden_activation(hidden.clone()).init(device)),
        Stock::Gru(gru.init(device)),
        Stock::Lstm(lstm.init(device)),
        Stock::BiRnn(bi_rnn.with_clip(clip).with_hidden_activation(hidden.clone()).init(device)),
        Stock::BiGru(bi_gru.with_batch_first(same).init(device)),
        Stock::BiLstm(bi_lstm.with_batch_first(same).with_input_forget(changed).init(device)),
        Stock::Transposed1d(transposed_1d.with_padding_out(two - 1).init(device)),
        Stock::Transposed2d(transposed_2d.with_padding([1, 0]).init(device)),
        Stock::Transposed3d(transposed_3d.with_bias(same).init(device)),
        Stock::Deformable(DeformConv2dConfig::new([4, 6], [2, 2]).with_bias(same).init(device)),
    ];
    modules.map(seeded).into()
}

#[derive(Clone, Copy)]
pub struct Call {
    pub is_qforward: bool,
    /// Whether it gives every optional argument: masks and initial states.
    pub is_full: bool,
    /// How long a sequence is.
    pub steps: usize,
}

/// With five axes, so that outputs of any rank share a type and keep their shape.
fn padded<const D: usize>(output: Tensor<D>) -> Tensor<5> {
    output.unsqueeze()
}

impl Stock {
    pub fn name(&self) -> String {
        format!("{self:?}").split('(').take(1).collect()
    }

    pub fn is_convolution(&self) -> bool {
        use Stock::{Deformable, Transposed1d, Transposed2d, Transposed3d};
        matches!(self, Transposed1d(_) | Transposed2d(_) | Transposed3d(_) | Deformable(_))
    }

    /// Every tensor that the module returns for a batch of two.
    pub fn run(
        &self,
        Call { is_qforward, is_full, steps }: Call,
        device: &Device,
    ) -> Vec<Tensor<5>> {
        macro_rules! call {
            ($module:expr, $($argument:expr),*) => {
                if is_qforward { $module.qforward($($argument),*) } else { $module.forward($($argument),*) }
            };
        }
        let tokens = |seed, length| random(seed, [2, length, WIDTH], device);
        let sequence = |batch_first: bool| tokens(1, steps).swap_dims(0, usize::from(!batch_first));
        let padding = |seed, keys| random(seed, [2, keys], device).greater_elem(0.3);
        let pairs = |seed, keys| random(seed, [2, steps, keys], device).greater_elem(0.5);
        let one = |seed| random(seed, [2, HIDDEN], device);
        let both = |seed| random(seed, [2, 2, HIDDEN], device);
        match self {
            Self::Attention(module) => {
                let mut input = MhaInput::new(tokens(1, steps), tokens(2, 5), tokens(3, 5));
                if is_full {
                    input = input.mask_pad(padding(4, 5)).mask_attn(pairs(5, 5));
                }
                let output = call!(module, input);
                vec![padded(output.context), padded(output.weights)]
            }
            Self::Cross(module) => {
                let (context, mask) = (random(2, [2, 5, HIDDEN], device), padding(4, 5));
                vec![padded(call!(module, tokens(1, steps), context, is_full.then_some(mask)))]
            }
            Self::Encoder(module) => {
                let (mut input, layer) =
                    (TransformerEncoderInput::new(tokens(1, steps)), &module.layers[0]);
                let masks = (is_full.then(|| padding(4, steps)), is_full.then(|| pairs(5, steps)));
                if is_full {
                    input = input.mask_pad(padding(4, steps)).mask_attn(pairs(5, steps));
                }
                let outputs =
                    [call!(module, input), call!(layer, tokens(1, steps), masks.0, masks.1)];
                outputs.map(padded).into()
            }
            Self::Decoder(module) => {
                let mut input = TransformerDecoderInput::new(tokens(1, steps), tokens(2, 5));
                if is_full {
                    input =
                        input.target_mask_pad(padding(4, steps)).target_mask_attn(pairs(5, steps));
                    input = input.memory_mask_pad(padding(6, 5)).memory_mask_attn(pairs(7, 5));
                }
                // A layer's output can be seen only through what takes it next.
                let input = call!(module.layers[1], input);
                vec![padded(call!(module, input))]
            }
            Self::FeedForward(module) => vec![padded(call!(module, tokens(1, steps)))],
            Self::SwiGlu(module) => vec![padded(call!(module, random(1, [steps, WIDTH], device)))],
            Self::Rnn(module) => {
                let state = is_full.then(|| RnnState::new(one(2)));
                let (output, state) = call!(module, sequence(module.batch_first), state);
                vec![padded(output), padded(state.hidden)]
            }
            Self::Gru(module) => {
                vec![padded(call!(module, sequence(true), is_full.then(|| one(2))))]
            }
            Self::Lstm(module) => {
                let state = is_full.then(|| LstmState::new(one(2), one(3)));
                let (output, state) = call!(module, sequence(module.batch_first), state);
                vec![padded(output), padded(state.hidden), padded(state.cell)]
            }
            Self::BiRnn(module) => {
                let state = is_full.then(|| RnnState::new(both(2)));
                let (output, state) = call!(module, sequence(module.batch_first), state);
                vec![padded(output), padded(state.hidden)]
            }
            Self::BiGru(module) => {
                let state = is_full.then(|| both(2));
                let (output, state) = call!(module, sequence(module.batch_first), state);
                vec![padded(output), padded(state)]
            }
            Self::BiLstm(module) => {
                let state = is_full.then(|| LstmState::new(both(2), both(3)));
                let (output, state) = call!(module, sequence(module.batch_first), state);
                vec![padded(output), padded(state.hidden), padded(state.cell)]
            }
            Self::Transposed1d(module) => vec![padded(call!(module, random(1, [2, 4, 5], device)))],
            Self::Transposed2d(module) => {
                vec![padded(call!(module, random(1, [2, 4, 3, 5], device)))]
            }
            Self::Transposed3d(module) => vec![call!(module, random(1, [2, 4, 2, 3, 4], device))],
            Self::Deformable(module) => {
                let (input, offsets) =
                    (random(1, [2, 4, 4, 5], device), random(2, [2, 8, 3, 4], device));
                let mask = is_full.then(|| random(3, [2, 4, 3, 4], device));
                vec![padded(call!(module, input, offsets, mask))]
            }
        }
    }
}
