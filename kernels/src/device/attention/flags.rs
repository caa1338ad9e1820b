//! Making a bad head show as NaN in the output.
//!
//! The cache stores NaN as 0 and saturates large values, which would hide the fault. So each head
//! of each new token gets a *flag*: the bits of NaN if it cannot be stored, else 0. Only bits are
//! tested and set, because a shader may assume that NaN does not occur.

use cubecl::{prelude::*, server::Handle};

use super::head::Head;
use crate::{
    AttentionLayer,
    device::launch::{
        geometry::{Divisor, divisor},
        operand::bind_words,
        teams::team_max,
    },
    format::exact,
};

const NAN: u32 = f32::NAN.to_bits();

/// `limit` is the bits of the largest magnitude allowed. Whole planes call this together.
#[cube]
pub(super) fn head_flag(head: &Head, limit: u32, is_padding: bool) -> u32 {
    let mut largest = 0u32;
    #[unroll]
    for i in 0..comptime![head.shape.held()] {
        largest = largest.max(exact::magnitude(head.values[i]));
    }
    let highest = team_max::<u32>(largest, comptime![head.shape.lanes]);
    select(highest > limit && !is_padding, NAN, 0u32)
}

#[derive(CubeLaunch, CubeType)]
pub(super) struct Flags {
    /// The query heads of all tokens, then their key heads, then their value heads. A copy of the
    /// positions follows, which saves one of the eight buffers that WebGPU binds.
    words: Box<[u32]>,
    keys_start: usize,
    values_start: usize,
    positions_start: usize,
    group: Divisor,
}

pub(super) fn positions_start(layer: &AttentionLayer) -> usize {
    layer.all_tokens() * (layer.query_heads + 2 * layer.cache.heads())
}

pub(super) fn bind_flags(layer: &AttentionLayer, words: &Handle) -> FlagsLaunch {
    let keys_start = layer.all_tokens() * layer.query_heads;
    let values_start = keys_start + layer.all_tokens() * layer.cache.heads();
    FlagsLaunch::new(
        bind_words(words),
        keys_start,
        values_start,
        positions_start(layer),
        divisor(layer.group()),
    )
}

#[cube]
impl Flags {
    pub fn position(&self, token: usize) -> usize {
        self.words[self.positions_start + token] as usize
    }

    /// Joins the flags of a query head and of its token's key head and value head.
    pub fn of_query(&self, query: usize) -> u32 {
        let key = self.group.div(query);
        self.words[query] | self.words[self.keys_start + key] | self.words[self.values_start + key]
    }
}
