//! Attention over a packed cache, in scalar loops.

use super::{dequantize, quantize};
use crate::{
    AttentionInput, AttentionLayer, Packed, Result,
    layers::attention::append::{append, restore},
};

/// Appends the tokens to the cache of keys and values, and attends to what that then decodes to.
#[doc(hidden)]
pub fn attend(
    layer: &AttentionLayer,
    input: &AttentionInput<&[f32], &[i32]>,
    cache: &mut [Packed<&mut [u32]>; 2],
) -> Result<Vec<f32>> {
    let mut heads = append(layer, input, cache, |values, layout| quantize(values, layout, None))?;
    let [keys, values] = cache.each_ref().map(dequantize);
    let head_size = layer.cache.head_size();
    for (index, head) in heads.chunks_mut(head_size).enumerate() {
        let (token, shared) =
            (index / layer.query_heads, index % layer.query_heads / layer.group());
        let Some(position) = layer.position(input.positions[token]) else { continue };
        let starts = (layer.first_seen(position)..=position)
            .map(|seen| layer.cache.slot(token / layer.tokens, shared, seen) * head_size);
        let score = |start: usize| -> f64 {
            head.iter().zip(&keys[start..]).map(|(&q, &k)| f64::from(q) * f64::from(k)).sum()
        };
        let scores: Vec<_> = starts.clone().map(score).collect();
        let highest = scores.iter().copied().fold(f64::MIN, f64::max);
        let weights: Vec<_> = scores.iter().map(|score| (score - highest).exp()).collect();
        let total: f64 = weights.iter().sum();
        for (dim, mixed) in head.iter_mut().enumerate() {
            let terms = starts.clone().zip(&weights);
            let sum: f64 =
                terms.map(|(start, weight)| weight * f64::from(values[start + dim])).sum();
            *mixed = (sum / total) as f32;
        }
        restore(layer, head);
    }
    Ok(heads)
}
