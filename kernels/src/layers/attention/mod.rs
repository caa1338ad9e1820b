//! Causal attention over a packed cache of keys and values: what all executors agree on.

pub(crate) mod append;
mod cache;

pub use self::cache::KvLayout;
pub(crate) use self::cache::TILE_POSITIONS;
use crate::{Error, Layout, Result, error::check_length};

/// Up to this many positions, the keys of one query are not divided among cubes.
pub(crate) const SHORT_CONTEXT: usize = 512;

/// Which two values of a head a rotary position embedding turns together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum RotaryPairs {
    /// Each value of the first half with that of the second, as Hugging Face's Llama has them.
    Halves,
    /// Neighbours, as llama.cpp has them.
    Adjacent,
}

/// The form of a rotary embedding. Its table is `[positions, 2, dims]`: each value's cosine, then
/// the sine that multiplies its partner.
#[doc(hidden)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RotaryShape {
    /// The leading values of a head that are turned.
    pub dims: usize,
    pub pairs: RotaryPairs,
}

impl RotaryShape {
    /// The value that is turned with the one at `index`.
    pub(crate) fn partner(self, index: usize) -> usize {
        match self.pairs {
            RotaryPairs::Halves => (index + self.dims / 2) % self.dims,
            RotaryPairs::Adjacent => index ^ 1,
        }
    }

    /// The table for pairs that turn by these angles from one position to the next.
    pub fn table(self, frequencies: &[f64], positions: usize) -> Vec<f32> {
        let mut table = vec![0.0; positions * 2 * self.dims];
        let firsts = (0..self.dims).filter(|&index| index < self.partner(index));
        for (position, row) in table.chunks_mut(2 * self.dims).enumerate() {
            let (cosines, sines) = row.split_at_mut(self.dims);
            for (first, frequency) in firsts.clone().zip(frequencies) {
                let (second, (sine, cosine)) =
                    (self.partner(first), (position as f64 * frequency).sin_cos());
                (cosines[first], cosines[second]) = (cosine as f32, cosine as f32);
                (sines[first], sines[second]) = (-sine as f32, sine as f32);
            }
        }
        table
    }
}

/// One layer's attention for some new tokens of each sequence.
///
/// Its input is `[sequences, tokens, heads * head size]`, with a token's query heads first, then its
/// key heads and its value heads. Each token has a position, at which its key and value are stored.
/// It attends to that position and those before. A position outside the cache marks padding, which
/// stores nothing and gives zeros. A query gives NaN if it is not finite, or if its own token has a key
/// or a value that the cache cannot hold.
#[doc(hidden)]
#[derive(Debug, Clone, PartialEq)]
pub struct AttentionLayer {
    pub cache: KvLayout,
    pub tokens: usize,
    pub query_heads: usize,
    /// What multiplies the product of a query and a key.
    pub scale: f32,
    /// The positions that a token sees, its own included.
    pub window: usize,
    pub rotary: Option<RotaryShape>,
    /// No position is expected past this. It chooses a kernel, and never changes a result.
    pub longest: usize,
}

impl AttentionLayer {
    /// Causal attention with the usual scale, for an input of this shape.
    ///
    /// # Errors
    ///
    /// For a shape that does not suit the cache.
    pub fn new(cache: &KvLayout, input: &[usize]) -> Result<Self> {
        let (sequences, heads, head_size) = (cache.sequences(), cache.heads(), cache.head_size());
        let shared = heads * head_size;
        match *input {
            [batch, tokens @ (1..), width]
                if batch == sequences && width > 2 * shared && width.is_multiple_of(shared) =>
            {
                Ok(Self {
                    cache: cache.clone(),
                    tokens,
                    query_heads: width / head_size - 2 * heads,
                    scale: (head_size as f32).sqrt().recip(),
                    window: cache.capacity(),
                    rotary: None,
                    longest: cache.capacity(),
                })
            }
            _ => {
                let expected = format!(
                    "[{sequences}, tokens, (query heads + 2 * {heads}) * {head_size}], with a \
                     multiple of {heads} query heads"
                );
                Err(Error::shape("queries, keys and values", expected, input))
            }
        }
    }

    /// Turns queries and keys by a table of this shape.
    ///
    /// # Errors
    ///
    /// For a table that is too short for the cache, or too wide for a head.
    pub fn with_rotary(self, table: &[usize], pairs: RotaryPairs) -> Result<Self> {
        let (capacity, head_size) = (self.cache.capacity(), self.cache.head_size());
        match *table {
            [positions, 2, dims @ (1..)]
                if positions >= capacity && dims <= head_size && dims.is_multiple_of(8) =>
            {
                Ok(Self { rotary: Some(RotaryShape { dims, pairs }), ..self })
            }
            _ => {
                let expected = format!(
                    "[{capacity} positions or more, 2, a multiple of 8 values up to {head_size}]"
                );
                Err(Error::shape("rotary table", expected, table))
            }
        }
    }

    pub fn input_shape(&self) -> [usize; 3] {
        let heads = self.query_heads + 2 * self.cache.heads();
        [self.cache.sequences(), self.tokens, heads * self.cache.head_size()]
    }

    pub fn output_shape(&self) -> [usize; 3] {
        [self.cache.sequences(), self.tokens, self.query_heads * self.cache.head_size()]
    }

    /// The [`longest`](Self::longest) to give for sequences of up to `length` positions. It takes
    /// few values, so that a recorded launch serves many steps.
    pub fn length_class(length: usize) -> usize {
        if length <= SHORT_CONTEXT { SHORT_CONTEXT } else { usize::MAX }
    }

    /// The query heads that share a key head.
    pub(crate) fn group(&self) -> usize {
        self.query_heads / self.cache.heads()
    }

    /// The tokens of all sequences.
    pub(crate) fn all_tokens(&self) -> usize {
        self.cache.sequences() * self.tokens
    }

    /// `None` for padding.
    pub(crate) fn position(&self, given: i32) -> Option<usize> {
        usize::try_from(given).ok().filter(|&position| position < self.cache.capacity())
    }

    /// The first position that a token sees.
    pub(crate) fn first_seen(&self, position: usize) -> usize {
        (position + 1).saturating_sub(self.window)
    }

    pub(crate) fn check_cache(&self, actual: [&Layout; 2]) -> Result<()> {
        match self.cache.layouts().iter().zip(actual).find(|(expected, actual)| expected != actual)
        {
            Some((expected, actual)) => {
                let expected = format!("{:?} at `{}`", expected.shape(), expected.scheme());
                Err(Error::shape("cache", expected, actual.shape()))
            }
            None => Ok(()),
        }
    }
}

/// The operands of an [`AttentionLayer`], but for its cache.
#[doc(hidden)]
#[derive(Debug, Clone, Copy)]
pub struct AttentionInput<F, I> {
    /// The queries, keys and values.
    pub projected: F,
    /// `[sequences, tokens]`, of `i32`.
    pub positions: I,
    /// Of `f32`. It is read only if the layer has a rotary embedding.
    pub rotary_table: Option<F>,
}

impl AttentionInput<&[f32], &[i32]> {
    pub(crate) fn check(&self, layer: &AttentionLayer) -> Result<()> {
        let elements = layer.input_shape().iter().product();
        check_length("queries, keys and values", elements, self.projected.len())?;
        check_length("positions", layer.all_tokens(), self.positions.len())?;
        let needed = layer.rotary.map_or(0, |rotary| layer.cache.capacity() * 2 * rotary.dims);
        let given = self.rotary_table.map_or(0, <[_]>::len);
        crate::error::check_capacity("rotary table", needed, given)
    }
}
