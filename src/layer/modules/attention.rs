//! Burn's two attention modules.

use burn::{
    nn::{
        Dropout, Linear,
        attention::{CrossAttention, MhaInput, MhaOutput, MultiHeadAttention},
    },
    tensor::{
        Bool, Tensor,
        activation::{quiet_softmax, softmax},
        assert_shape,
    },
};

use super::traits::{PackedAttention, PackedMasked};
use crate::burn_shims::private_fields;
use crate::layer::{
    matrix::reshaped,
    qforward::{PackedLinear, Sealed},
};

/// The keys that a query may not see, on the axes of the scores: `[batch, heads, queries, keys]`.
pub(super) struct Masks(Vec<Tensor<4, Bool>>);

impl Masks {
    /// They are `[batch, keys]` and `[batch, queries, keys]`.
    pub fn new(padding: Option<Tensor<2, Bool>>, pairs: Option<Tensor<3, Bool>>) -> Self {
        let masks = padding.map(|padding| padding.unsqueeze_dim(1)).into_iter().chain(pairs);
        Self(masks.map(|mask| mask.unsqueeze_dim(1)).collect())
    }
}

/// Scaled dot-product attention between its four projections.
pub(super) struct Heads<'a> {
    /// For the query, the key, the value and the output.
    projections: [&'a Linear; 4],
    dropout: &'a Dropout,
    query_heads: usize,
    key_heads: usize,
    head_size: usize,
    /// What the dot products are divided by.
    temperature: f64,
    masked_score: f64,
    is_quiet: bool,
}

impl<'a> From<&'a MultiHeadAttention> for Heads<'a> {
    fn from(module: &'a MultiHeadAttention) -> Self {
        Self {
            projections: [&module.query, &module.key, &module.value, &module.output],
            dropout: &module.dropout,
            query_heads: module.n_heads,
            key_heads: module.n_heads,
            head_size: module.d_k,
            temperature: (module.d_k as f64).sqrt(),
            masked_score: module.min_float,
            is_quiet: module.quiet_softmax,
        }
    }
}

impl<'a> From<&'a CrossAttention> for Heads<'a> {
    fn from(module: &'a CrossAttention) -> Self {
        let module = private_fields::CrossAttention::of(module);
        Self {
            projections: [&module.query, &module.key, &module.value, &module.output],
            dropout: &module.dropout,
            query_heads: module.n_heads,
            key_heads: module.n_heads_kv,
            head_size: module.d_head,
            temperature: module.scale.recip(),
            masked_score: module.min_float,
            is_quiet: module.quiet_softmax,
        }
    }
}

impl Heads<'_> {
    /// Each input is `[batch, tokens, features]`.
    pub fn attend(&self, [query, key, value]: [Tensor<3>; 3], masks: &Masks) -> MhaOutput {
        let ([batch, queries, _], keys) = (query.dims(), key.dims()[1]);
        // The matmuls would broadcast a batch of one.
        assert_shape!(key, [batch, _, _]);
        assert_shape!(value, [batch, keys, _]);
        let [to_query, to_key, to_value, to_output] = self.projections;
        let query = self.split(to_query.qforward(query), self.query_heads);
        let key = self.split(to_key.qforward(key), self.key_heads);
        let value = self.split(to_value.qforward(value), self.key_heads);

        let scores = self.per_head(query, key.transpose()) / self.temperature;
        let hide = |scores: Tensor<4>, mask| scores.mask_fill(mask, self.masked_score);
        let scores = masks.0.iter().cloned().fold(scores, hide);
        let weights = if self.is_quiet { quiet_softmax(scores, 3) } else { softmax(scores, 3) };
        let weights = self.dropout.forward(weights);

        let mixed = self.per_head(weights.clone(), value).swap_dims(1, 2);
        let mixed = reshaped(mixed, [batch, queries, self.query_heads * self.head_size]);
        MhaOutput { weights, context: to_output.qforward(mixed) }
    }

    /// To `[batch, heads, tokens, head_size]`.
    fn split(&self, projected: Tensor<3>, heads: usize) -> Tensor<4> {
        let [batch, tokens, _] = projected.dims();
        reshaped(projected, [batch, tokens, heads, self.head_size]).swap_dims(1, 2)
    }

    /// Multiplies each query head's matrix by that of its key head. Heads that share a key head
    /// become one taller matrix, so that no key or value is repeated.
    fn per_head(&self, of_queries: Tensor<4>, of_keys: Tensor<4>) -> Tensor<4> {
        let ([batch, heads, rows, inner], columns) = (of_queries.dims(), of_keys.dims()[3]);
        let grouped = [batch, self.key_heads, heads / self.key_heads * rows, inner];
        reshaped(reshaped(of_queries, grouped).matmul(of_keys), [batch, heads, rows, columns])
    }
}

impl Sealed for MultiHeadAttention {}
impl Sealed for CrossAttention {}

impl PackedAttention for MultiHeadAttention {
    type Input = MhaInput;
    type Output = MhaOutput;

    fn qforward(&self, input: MhaInput) -> MhaOutput {
        let input = private_fields::MhaInput::of(&input).clone();
        let masks = Masks::new(input.mask_pad, input.mask_attn);
        Heads::from(self).attend([input.query, input.key, input.value], &masks)
    }
}

impl PackedMasked<3> for CrossAttention {
    type Context = Tensor<3>;
    type Mask = Tensor<2, Bool>;

    fn qforward(
        &self,
        query: Tensor<3>,
        context: Tensor<3>,
        mask: Option<Self::Mask>,
    ) -> Tensor<3> {
        Heads::from(self).attend([query, context.clone(), context], &Masks::new(mask, None)).context
    }
}
