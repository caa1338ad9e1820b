//! The rotations of a head on the host: rotary embeddings, and Hadamard's.

use super::{AttentionInput, AttentionLayer};

/// Multiplies each run of `side` values by the orthonormal Hadamard matrix, which is its own inverse.
#[inline(always)]
fn hadamard(values: &mut [f32], size: usize) {
    for gap in (0..size.ilog2()).map(|level| 1 << level) {
        for pair in values.chunks_exact_mut(2 * gap) {
            let (low, high) = pair.split_at_mut(gap);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
    let factor = (size as f32).sqrt().recip();
    values.iter_mut().for_each(|value| *value *= factor);
}

impl AttentionLayer {
    /// Gives a token's queries, keys and values in the basis of the cache. The queries are scaled.
    pub(crate) fn rotated(
        &self,
        input: &AttentionInput<&[f32], &[i32]>,
        token: usize,
        position: usize,
    ) -> [Vec<f32>; 3] {
        let (width, head_size) = (self.input_shape()[2], self.cache.head_size());
        let given = &input.projected[token * width..][..width];
        let mut queries = given.to_vec();
        let mut values = queries.split_off(width - self.cache.heads() * head_size);
        if let Some((rotary, table)) = self.rotary.zip(input.rotary_table) {
            let (cosines, sines) = table[position * 2 * rotary.dims..].split_at(rotary.dims);
            let partners: Vec<_> = (0..rotary.dims).map(|index| rotary.partner(index)).collect();
            for (turned, head) in queries.chunks_mut(head_size).zip(given.chunks(head_size)) {
                for (index, &partner) in partners.iter().enumerate() {
                    turned[index] = head[index] * cosines[index] + head[partner] * sines[index];
                }
            }
        }
        let [key_size, value_size] = self.cache.hadamard_sizes();
        hadamard(&mut queries, key_size);
        hadamard(&mut values, value_size);
        let keys = queries.split_off(self.query_heads * head_size);
        queries.iter_mut().for_each(|query| *query *= self.scale);
        [queries, keys, values]
    }

    /// Takes mixes of cached values back to the model's basis.
    #[inline(always)]
    pub(crate) fn restore(&self, mixed: &mut [f32]) {
        hadamard(mixed, self.cache.hadamard_sizes()[1]);
    }
}
