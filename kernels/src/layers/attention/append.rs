//! Storing new keys and values on the host, for the reference and for [`Host`](crate::Host).

use bytemuck::{cast_slice, cast_slice_mut};

use super::{AttentionInput, AttentionLayer, RotaryPairs};
use crate::{Layout, Packed, Result, format::bits};

/// Rotates each token's heads, and stores its keys and values as `quantize` packs them.
///
/// Returns the queries, scaled and in the basis of the cache. A query is all NaN if it is not finite,
/// or if the cache cannot hold its own token's key or value.
pub(crate) fn append(
    layer: &AttentionLayer,
    input: &AttentionInput<&[f32], &[i32]>,
    cache: &mut [Packed<&mut [u32]>; 2],
    quantize: impl Fn(&[f32], &Layout) -> Result<Packed>,
) -> Result<Vec<f32>> {
    input.check(layer)?;
    layer.check_cache(cache.each_ref().map(|packed| &packed.layout))?;
    let (head_size, query_width) = (layer.cache.head_size(), layer.output_shape()[2]);
    let ([key_rotation, value_rotation], limits) =
        (layer.cache.hadamard_sizes(), layer.cache.limits());
    let mut all_queries = vec![0.0; layer.all_tokens() * query_width];
    let (mut slots, mut new) = (Vec::new(), [Vec::new(), Vec::new()]);
    let mut heads = vec![0.0; layer.input_shape()[2]];
    for (token, given) in input.projected.chunks(heads.len()).enumerate() {
        let Some(position) = layer.position(input.positions[token]) else { continue };
        heads.copy_from_slice(given);
        let (turned, values) = heads.split_at_mut(given.len() - layer.cache.heads() * head_size);
        if let Some((rotary, table)) = layer.rotary.zip(input.rotary_table) {
            let angles = &table[position * 2 * rotary.dims..][..2 * rotary.dims];
            for (turned, head) in turned.chunks_mut(head_size).zip(given.chunks(head_size)) {
                embed_position(turned, &head[..rotary.dims], angles, rotary.pairs);
            }
        }
        hadamard(turned, key_rotation);
        hadamard(values, value_rotation);
        let (queries, keys) = turned.split_at(query_width);
        let outputs = all_queries[token * query_width..].chunks_mut(head_size);
        for (index, (query, output)) in queries.chunks(head_size).zip(outputs).enumerate() {
            let shared = index / layer.group() * head_size..(index / layer.group() + 1) * head_size;
            output.iter_mut().zip(query).for_each(|(output, value)| *output = value * layer.scale);
            let is_held = are_within(&keys[shared.clone()], limits[0])
                && are_within(&values[shared], limits[1]);
            if !(is_held && are_within(output, f32::MAX)) {
                output.fill(f32::NAN);
            }
        }
        new[0].extend_from_slice(keys);
        new[1].extend_from_slice(values);
        let slot = |head| layer.cache.slot(token / layer.tokens, head, position);
        slots.extend((0..layer.cache.heads()).map(slot));
    }
    for (values, cache) in new.iter().zip(cache) {
        let layout = Layout::new(cache.layout.scheme(), &[1, values.len()])?;
        store(&quantize(values, &layout)?, &slots, head_size, cache);
    }
    Ok(all_queries)
}

/// Takes mixes of cached values back to the model's basis.
#[inline(always)]
pub(crate) fn restore(layer: &AttentionLayer, mixed: &mut [f32]) {
    hadamard(mixed, layer.cache.hadamard_sizes()[1]);
}

fn are_within(values: &[f32], limit: f32) -> bool {
    values.iter().fold(true, |all, value| all & (value.abs() <= limit))
}

/// The rotary embedding. `angles` has each value's cosine, then the sine that multiplies its partner.
fn embed_position(turned: &mut [f32], head: &[f32], angles: &[f32], pairs: RotaryPairs) {
    let (dims, turned) = (head.len(), &mut turned[..head.len()]);
    match pairs {
        RotaryPairs::Halves => turned.rotate_left(dims / 2),
        RotaryPairs::Adjacent => {
            turned.as_chunks_mut::<2>().0.iter_mut().for_each(|pair| pair.swap(0, 1))
        }
    }
    for (((partner, value), cosine), sine) in
        turned.iter_mut().zip(head).zip(angles).zip(&angles[dims..])
    {
        *partner = value * cosine + *partner * sine;
    }
}

/// Multiplies each group of `size` values by the orthonormal Hadamard matrix, which is its own inverse.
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

/// Copies the codes and qparams of each head of `new` to its slot.
fn store(new: &Packed, slots: &[usize], head_size: usize, cache: &mut Packed<&mut [u32]>) {
    let format = new.layout.format();
    // A head's codes are a whole number of bytes.
    let bytes = head_size * format.bits() / 8;
    for (head, slot) in cast_slice::<_, u8>(&new.codes).chunks(bytes).zip(slots) {
        cast_slice_mut(cache.codes)[slot * bytes..][..bytes].copy_from_slice(head);
    }
    let blocks = head_size / cache.layout.block_cols();
    let copy = |from: &[u32], to: &mut [u32], bits: usize| {
        for (head, slot) in slots.iter().enumerate().filter(|_| bits > 0) {
            for block in 0..blocks {
                bits::replace(
                    to,
                    slot * blocks + block,
                    bits,
                    bits::read(from, head * blocks + block, bits),
                );
            }
        }
    };
    let (scales, zero_points) = new.params.split_at(new.layout.scale_words());
    let (cached_scales, cached_zero_points) = cache.params.split_at_mut(cache.layout.scale_words());
    copy(scales, cached_scales, format.scale_bits());
    copy(zero_points, cached_zero_points, format.zero_point_bits());
}
