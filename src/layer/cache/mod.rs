//! The keys and values of the tokens so far, packed, and the attention that reads them.

mod config;
mod progress;
mod rotary;
mod step;
mod storage;

use std::sync::Arc;

use burn::tensor::{DType, Tensor, TensorData};
use cubequant::AttentionLayer;

pub use self::{
    config::KvCacheConfig,
    rotary::Rotary,
    step::{Attention, KvStep},
};
use self::{progress::Span, storage::Storage};
use crate::{Error, Result, ops::check};

/// The keys and values of every layer, for a batch of sequences. Its memory is reserved once, by
/// [`KvCacheConfig::init`], and written in place.
///
/// [`advance`](Self::advance) gives the next tokens their positions, as a [`KvStep`] that the
/// model's layers attend through. It is for inference: no gradient passes through it.
///
/// ```
/// use burn::prelude::*;
/// use burn_cubequant::{Attention, KvCacheConfig};
///
/// let device = Device::flex();
/// // 1 layer, 2 key heads of 32 values, and room for 100 tokens.
/// let mut cache = KvCacheConfig::new(1, 2, 32, 100).with_scheme("q8_0".parse()?).init(&device)?;
/// let step = cache.advance(5)?;
/// // For each of 5 tokens: 4 query heads, then 2 key heads and 2 value heads.
/// let projected = Tensor::ones([1, 5, (4 + 2 + 2) * 32], &device);
/// assert_eq!(step.attend(0, projected, &Attention::new())?.dims(), [1, 5, 4 * 32]);
/// assert_eq!(cache.lengths(), [5]);
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Debug)]
pub struct KvCache {
    storage: Arc<Storage>,
    lengths: Vec<usize>,
}

impl KvCache {
    /// Makes room for `tokens` more in every sequence.
    ///
    /// # Errors
    ///
    /// Those of [`advance_each`](Self::advance_each).
    pub fn advance(&mut self, tokens: usize) -> Result<KvStep> {
        self.advance_each(&vec![tokens; self.lengths.len()])
    }

    /// Makes room for its own number of tokens in each sequence. The step is as long as the largest
    /// number, and a sequence with fewer has padding after its tokens.
    ///
    /// # Errors
    ///
    /// [`Error::CacheFull`], [`Error::Setting`] for no tokens at all, and
    /// [`cubequant::Error::Length`] unless each sequence has a number. The cache is then unchanged.
    pub fn advance_each(&mut self, tokens: &[usize]) -> Result<KvStep> {
        check::length("token counts", self.lengths.len(), tokens.len())?;
        let capacity = self.capacity();
        let new = || self.lengths.iter().copied().zip(tokens.iter().copied());
        if let Some(sequence) = new().position(|(length, count)| count > capacity - length) {
            let (length, tokens) = (self.lengths[sequence], tokens[sequence]);
            return Err(Error::CacheFull { sequence, capacity, length, tokens });
        }
        let Some(widest) = tokens.iter().copied().max().filter(|&widest| widest > 0) else {
            return Err(Error::setting("a step of the cache", "at least one token", "none".into()));
        };
        let positions = new().flat_map(|(length, count)| {
            (0..widest).map(move |token| if token < count { (length + token) as i32 } else { -1 })
        });
        let positions = TensorData::new(positions.collect(), [tokens.len(), widest]);
        let positions = Tensor::from_data(positions, (&self.storage.device, DType::I32));
        let ranges = Vec::from_iter(new().map(|(length, count)| length..length + count));
        self.lengths = ranges.iter().map(|range| range.end).collect();
        let span = Arc::new(Span { ranges, cuts: self.storage.progress().cuts });
        let longest =
            AttentionLayer::length_class(self.lengths.iter().copied().fold(0, usize::max));
        Ok(KvStep { storage: self.storage.clone(), positions, longest, span })
    }

    /// Forgets all but the first `length` tokens of a sequence. With 0 its place is free for a new one.
    /// Earlier steps are then void, as they are after [`clear`](Self::clear).
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::OutOfRange`] for a sequence that it does not have.
    pub fn truncate(&mut self, sequence: usize, length: usize) -> Result<()> {
        check::index("sequence", sequence, self.lengths.len())?;
        self.cut(sequence, length);
        Ok(())
    }

    fn cut(&mut self, sequence: usize, length: usize) {
        if length < self.lengths[sequence] {
            self.lengths[sequence] = length;
            self.storage.progress().cut(sequence, length);
        }
    }

    /// Forgets every token, and keeps the memory.
    pub fn clear(&mut self) {
        (0..self.lengths.len()).for_each(|sequence| self.cut(sequence, 0));
    }

    /// The tokens that each sequence has.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// The tokens that each sequence has room for.
    pub fn capacity(&self) -> usize {
        self.storage.layout.capacity()
    }

    /// The memory that it has reserved.
    pub fn bytes(&self) -> usize {
        self.storage.bytes()
    }
}
