//! Storing new keys and values on the host.

use super::{AttentionInput, AttentionLayer};
use crate::{Layout, Packed, Result, format::bits};

impl AttentionLayer {
    /// Stores each token's keys and values as `quantize` packs them. Returns the rotated queries.
    pub(crate) fn append(
        &self,
        input: &AttentionInput<&[f32], &[i32]>,
        cache: &mut [Packed<&mut [u32]>; 2],
        quantize: impl Fn(&[f32], &Layout) -> Result<Packed>,
    ) -> Result<Vec<f32>> {
        input.check(self)?;
        self.check_cache(cache.each_ref().map(|packed| &packed.layout))?;
        let width = self.output_shape()[2];
        let mut queries = vec![0.0; self.all_tokens() * width];
        let (mut slots, mut new) = (Vec::new(), [Vec::new(), Vec::new()]);
        for (token, &given) in input.positions.iter().enumerate() {
            let Some(position) = self.position(given) else { continue };
            let [query, key, value] = self.rotated(input, token, position);
            queries[token * width..][..width].copy_from_slice(&query);
            new[0].extend(key);
            new[1].extend(value);
            let heads = 0..self.cache.heads();
            slots.extend(heads.map(|head| self.cache.slot(token / self.tokens, head, position)));
        }
        let head_size = self.cache.head_size();
        for (values, cache) in new.iter().zip(cache) {
            let layout = Layout::new(cache.layout.scheme(), &[1, values.len()])?;
            store(&quantize(values, &layout)?, &slots, head_size, cache);
        }
        Ok(queries)
    }
}

/// Copies the codes of each head of `new` to its slot.
fn store(new: &Packed, slots: &[usize], head_size: usize, cache: &mut Packed<&mut [u32]>) {
    let format = new.layout.format();
    let copy = |from: &[u32], to: &mut [u32], count: usize, bits: usize| {
        for (head, slot) in slots.iter().enumerate().filter(|_| bits > 0) {
            for index in 0..count {
                let code = bits::read(from, head * count + index, bits);
                bits::replace(to, slot * count + index, bits, code);
            }
        }
    };
    // A head is a whole number of bytes.
    copy(&new.codes, cache.codes, head_size * format.bits() / 8, 8);
    let blocks = head_size / cache.layout.block_cols();
    let (scales, zero_points) = new.params.split_at(new.layout.scale_words());
    let (cached_scales, cached_zero_points) = cache.params.split_at_mut(cache.layout.scale_words());
    copy(scales, cached_scales, blocks, format.scale_bits());
    copy(zero_points, cached_zero_points, blocks, format.zero_point_bits());
}
