//! GPT-2: a causal language model, whose head is its embedding.

use anyhow::{Result, anyhow, ensure};
use burn::{
    nn::{
        Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig,
        activation::ActivationConfig,
        attention::generate_autoregressive_mask,
        transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput},
    },
    prelude::*,
};
use burn_cubequant::{Checkpoint, prelude::*};
use tokenizers::Tokenizer;

use crate::port::{Port, batch, divergence, positions, tied_head};

const WIDTH: usize = 768;
const CONTEXT: usize = 1024;

#[derive(Module, Debug)]
pub struct Gpt2 {
    words: Embedding,
    places: Embedding,
    /// Burn's decoder always attends to a memory, so this is its encoder with a mask.
    blocks: TransformerEncoder,
    norm: LayerNorm,
}

impl Gpt2 {
    fn embedded(&self, ids: &Tensor<2, Int>) -> TransformerEncoderInput {
        let (length, device) = (ids.dims()[1], ids.device());
        let places = self.places.forward(positions(length, &device));
        TransformerEncoderInput::new(self.words.forward(ids.clone()) + places)
            .mask_attn(generate_autoregressive_mask(1, length, &device))
    }
}

impl Port for Gpt2 {
    const NAME: &str = "openai-community/gpt2";
    const RENAMES: &[(&str, &str)] = &[
        ("words", "wte"),
        ("places", "wpe"),
        ("blocks.layers", "h"),
        ("mha.output", "attn.c_proj"),
        ("mha", "attn"),
        ("pwff.linear_inner", "mlp.c_fc"),
        ("pwff.linear_outer", "mlp.c_proj"),
        // With `norm_first`, Burn starts a layer with its last norm.
        ("norm_2", "ln_1"),
        ("norm_1", "ln_2"),
        ("norm", "ln_f"),
    ];
    type Input = Tensor<2, Int>;

    fn arranged(file: Checkpoint) -> burn_cubequant::Result<Checkpoint> {
        // `attn.bias` is a causal mask.
        file.without("attn.bias")?.transposed("c_*")?.split("c_attn", &["query", "key", "value"])
    }

    fn init(device: &Device) -> Self {
        Self {
            words: EmbeddingConfig::new(50_257, WIDTH).init(device),
            places: EmbeddingConfig::new(CONTEXT, WIDTH).init(device),
            blocks: TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 12, 12)
                .with_norm_first(true)
                .with_activation(ActivationConfig::GeluApproximate)
                .init(device),
            norm: LayerNormConfig::new(WIDTH).init(device),
        }
    }

    fn input(file: &[u8], tokenizer: Tokenizer, device: &Device) -> Result<Self::Input> {
        let tokens =
            tokenizer.encode(str::from_utf8(file)?, false).map_err(|error| anyhow!(error))?;
        ensure!(!tokens.is_empty(), "expected a text, got none");
        Ok(batch(&tokens.get_ids()[..tokens.len().min(CONTEXT)], device))
    }

    fn run(&self, ids: &Self::Input) -> Tensor<2> {
        tied_head(&self.words, self.norm.forward(self.blocks.forward(self.embedded(ids))))
    }

    fn run_packed(&self, ids: &Self::Input) -> Option<Tensor<2>> {
        let hidden = self.norm.forward(self.blocks.qforward(self.embedded(ids)));
        Some(self.words.qlogits(hidden.squeeze_dim(0)))
    }

    fn quality(&self, ids: &Self::Input, expected: Tensor<2>, actual: Tensor<2>) -> String {
        let agrees = expected.clone().argmax(1).equal(actual.clone().argmax(1));
        let percent = 100.0 * agrees.float().mean().into_scalar::<f64>();
        let kl = divergence(expected, actual);
        format!("KL {kl:.4}, top-1 agreement {percent:.1}% of {} tokens", ids.dims()[1])
    }
}
