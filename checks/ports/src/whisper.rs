//! whisper-tiny: convolutions and an encoder for speech, and a decoder for its transcript.

use anyhow::Result;
use burn::{
    nn::{
        Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, PaddingConfig1d,
        attention::generate_autoregressive_mask,
        conv::{Conv1d, Conv1dConfig},
        transformer::*,
    },
    prelude::*,
    tensor::activation::gelu,
};
use tokenizers::Tokenizer;

use crate::{
    audio::{self, BANDS, FRAMES},
    port::{Port, batch, divergence, positions, tied_head},
};

const WIDTH: usize = 384;
const CONTEXT: usize = 448;
/// Start, in English, transcribe, with no timestamps.
const PROMPT: [u32; 4] = [50_258, 50_259, 50_359, 50_363];
const END: u32 = 50_257;
/// A ruined model may never end its transcript.
const MOST_TOKENS: usize = 128;

#[derive(Module, Debug)]
pub struct Whisper {
    conv1: Conv1d,
    conv2: Conv1d,
    times: Embedding,
    encoder: TransformerEncoder,
    encoder_norm: LayerNorm,
    words: Embedding,
    places: Embedding,
    decoder: TransformerDecoder,
    decoder_norm: LayerNorm,
}

impl Whisper {
    fn encode(&self, mel: Tensor<3>) -> Tensor<3> {
        let times = self.times.forward(positions(FRAMES / 2, &mel.device()));
        let frames = gelu(self.conv2.forward(gelu(self.conv1.forward(mel)))).swap_dims(1, 2);
        self.encoder_norm
            .forward(self.encoder.forward(TransformerEncoderInput::new(frames + times)))
    }

    /// The logits of what follows the prompt, and each token of `transcript`.
    fn decode(&self, memory: Tensor<3>, transcript: &[u32]) -> Tensor<2> {
        let (ids, device) = ([&PROMPT, transcript].concat(), memory.device());
        let embedded = self.words.forward(batch(&ids, &device))
            + self.places.forward(positions(ids.len(), &device));
        let input = TransformerDecoderInput::new(embedded, memory)
            .target_mask_attn(generate_autoregressive_mask(1, ids.len(), &device));
        let hidden = self.decoder.forward(input).slice_dim(1, PROMPT.len() - 1..);
        tied_head(&self.words, self.decoder_norm.forward(hidden))
    }
}

fn greedy(logits: &Tensor<2>) -> Vec<u32> {
    logits.clone().argmax(1).into_data().iter().collect()
}

impl Port for Whisper {
    const NAME: &str = "openai/whisper-tiny";
    const RENAMES: &[(&str, &str)] = &[
        // With `norm_first`, Burn starts a layer with its last norm.
        ("encoder.layers.*.norm_2", "encoder.layers.*.self_attn_layer_norm"),
        ("encoder.layers.*.norm_1", "encoder.layers.*.final_layer_norm"),
        ("norm_3", "self_attn_layer_norm"),
        ("norm_1", "encoder_attn_layer_norm"),
        ("norm_2", "final_layer_norm"),
        ("conv1", "encoder.conv1"),
        ("conv2", "encoder.conv2"),
        ("times", "encoder.embed_positions"),
        ("encoder_norm", "encoder.layer_norm"),
        ("words", "decoder.embed_tokens"),
        ("places", "decoder.embed_positions"),
        ("decoder_norm", "decoder.layer_norm"),
        ("mha", "self_attn"),
        ("cross_attn", "encoder_attn"),
        ("query", "q_proj"),
        ("key", "k_proj"),
        ("value", "v_proj"),
        ("output", "out_proj"),
        ("pwff.linear_inner", "fc1"),
        ("pwff.linear_outer", "fc2"),
        ("", "model"),
    ];
    type Input = (Tensor<3>, Tokenizer);

    fn init(device: &Device) -> Self {
        let conv = |inputs| {
            Conv1dConfig::new(inputs, WIDTH, 3).with_padding(PaddingConfig1d::Explicit(1, 1))
        };
        let mut encoder = TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 6, 4)
            .with_norm_first(true)
            .init(device);
        let mut decoder = TransformerDecoderConfig::new(WIDTH, 4 * WIDTH, 6, 4)
            .with_norm_first(true)
            .init(device);
        // Whisper's keys have no bias, which these configs cannot say.
        for layer in &mut encoder.layers {
            layer.mha.key.bias = None;
        }
        for layer in &mut decoder.layers {
            (layer.self_attn.key.bias, layer.cross_attn.key.bias) = (None, None);
        }
        Self {
            conv1: conv(BANDS).init(device),
            conv2: conv(WIDTH).with_stride(2).init(device),
            times: EmbeddingConfig::new(FRAMES / 2, WIDTH).init(device),
            encoder,
            encoder_norm: LayerNormConfig::new(WIDTH).init(device),
            words: EmbeddingConfig::new(51_865, WIDTH).init(device),
            places: EmbeddingConfig::new(CONTEXT, WIDTH).init(device),
            decoder,
            decoder_norm: LayerNormConfig::new(WIDTH).init(device),
        }
    }

    fn input(file: &[u8], tokenizer: Tokenizer, device: &Device) -> Result<Self::Input> {
        Ok((audio::log_mel(audio::samples(file)?, device).unsqueeze(), tokenizer))
    }

    /// The logits that the greedy transcript was chosen from.
    fn run(&self, (mel, _): &Self::Input) -> Tensor<2> {
        let (memory, mut transcript) = (self.encode(mel.clone()), Vec::new());
        loop {
            let logits = self.decode(memory.clone(), &transcript);
            let next = greedy(&logits)[transcript.len()];
            if next == END || transcript.len() == MOST_TOKENS {
                return logits;
            }
            transcript.push(next);
        }
    }

    fn quality(&self, input: &Self::Input, expected: Tensor<2>, actual: Tensor<2>) -> String {
        let ((mel, tokenizer), wanted, found) = (input, greedy(&expected), greedy(&actual));
        for (model, ids) in [("float", &wanted), ("quantized", &found)] {
            eprintln!("{model}:{}", tokenizer.decode(ids, true).unwrap_or_default());
        }
        // Logits compare only after the same tokens.
        let forced = self.decode(self.encode(mel.clone()), &wanted[..wanted.len() - 1]);
        let verdict = if wanted == found { "the same" } else { "another" };
        let kl = divergence(expected, forced);
        format!("{verdict} transcript, KL {kl:.4} over {} tokens", wanted.len())
    }
}
