//! all-MiniLM-L6-v2: a BERT encoder whose mean over tokens embeds a sentence.

use anyhow::{Result, anyhow, ensure};
use burn::{
    nn::{
        Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig,
        transformer::{TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput},
    },
    prelude::*,
};
use burn_cubequant::Checkpoint;
use tokenizers::Tokenizer;

use crate::port::{Port, batch, positions};

const WIDTH: usize = 384;
const EPSILON: f64 = 1e-12;
const PADDING: i32 = 0;

#[derive(Module, Debug)]
pub struct MiniLm {
    words: Embedding,
    places: Embedding,
    segments: Embedding,
    norm: LayerNorm,
    encoder: TransformerEncoder,
}

impl Port for MiniLm {
    const NAME: &str = "sentence-transformers/all-MiniLM-L6-v2";
    const RENAMES: &[(&str, &str)] = &[
        ("words", "embeddings.word_embeddings"),
        ("places", "embeddings.position_embeddings"),
        ("segments", "embeddings.token_type_embeddings"),
        ("norm", "embeddings.LayerNorm"),
        ("layers", "layer"),
        ("mha.output", "attention.output.dense"),
        ("mha", "attention.self"),
        ("norm_1", "attention.output.LayerNorm"),
        ("pwff.linear_inner", "intermediate.dense"),
        ("pwff.linear_outer", "output.dense"),
        ("norm_2", "output.LayerNorm"),
    ];
    /// A padded row for each line of the text.
    type Input = Tensor<2, Int>;

    fn arranged(file: Checkpoint) -> burn_cubequant::Result<Checkpoint> {
        file.without("pooler")?.without("position_ids")
    }

    fn init(device: &Device) -> Self {
        let encoder = TransformerEncoderConfig::new(WIDTH, 4 * WIDTH, 12, 6);
        Self {
            words: EmbeddingConfig::new(30_522, WIDTH).init(device),
            places: EmbeddingConfig::new(512, WIDTH).init(device),
            segments: EmbeddingConfig::new(2, WIDTH).init(device),
            norm: LayerNormConfig::new(WIDTH).with_epsilon(EPSILON).init(device),
            encoder: encoder.with_layer_norm_eps(EPSILON).init(device),
        }
    }

    fn input(file: &[u8], mut tokenizer: Tokenizer, device: &Device) -> Result<Self::Input> {
        let lines = Vec::from_iter(str::from_utf8(file)?.lines().filter(|line| !line.is_empty()));
        ensure!(!lines.is_empty(), "expected a text, got none");
        // To the longest line, as its own settings pad every line to 128 tokens.
        tokenizer.with_padding(Some(Default::default()));
        let rows = tokenizer.encode_batch(lines, true).map_err(|error| anyhow!(error))?;
        Ok(Tensor::cat(rows.iter().map(|row| batch(row.get_ids(), device)).collect(), 0))
    }

    fn run(&self, ids: &Self::Input) -> Tensor<2> {
        let embedded = self.words.forward(ids.clone())
            + self.places.forward(positions(ids.dims()[1], &ids.device()))
            + self.segments.forward(ids.zeros_like());
        let padding = ids.clone().equal_elem(PADDING);
        let input = TransformerEncoderInput::new(self.norm.forward(embedded));
        let hidden = self.encoder.forward(input.mask_pad(padding.clone()));
        // A sum has the direction of a mean, and only that is kept.
        let sums = (hidden * padding.bool_not().float().unsqueeze_dim(2)).sum_dim(1).squeeze_dim(1);
        sums.clone() / sums.square().sum_dim(1).sqrt()
    }

    fn quality(&self, _: &Self::Input, expected: Tensor<2>, actual: Tensor<2>) -> String {
        let cosines = (expected * actual).sum_dim(1);
        let [mean, least] = [cosines.clone().mean(), cosines.min()].map(Tensor::into_scalar::<f64>);
        format!("cosine {mean:.4}, at least {least:.4}")
    }
}
