//! The size and schemes of a cache.

use std::sync::Arc;

use burn::tensor::Device;
use cubequant::{KvLayout, Scheme};

use super::{KvCache, Storage};
use crate::Result;

/// What a [`KvCache`] is to hold.
#[derive(Debug, Clone, PartialEq)]
#[must_use]
pub struct KvCacheConfig {
    layers: usize,
    sequences: usize,
    heads: usize,
    head_size: usize,
    capacity: usize,
    keys: Scheme,
    values: Scheme,
}

impl KvCacheConfig {
    /// For one sequence of up to `capacity` tokens, in `f16`. `heads` counts key heads, which a
    /// model with grouped heads has fewer of than query heads.
    pub fn new(layers: usize, heads: usize, head_size: usize, capacity: usize) -> Self {
        let (keys, values) = (Scheme::f16(), Scheme::f16());
        Self { layers, sequences: 1, heads, head_size, capacity, keys, values }
    }

    /// For a batch of this many sequences, each with its own length.
    pub fn with_sequences(self, sequences: usize) -> Self {
        Self { sequences, ..self }
    }

    /// Stores keys and values in this scheme: `f16`, `bf16`, or one in groups whose scales come
    /// from each group's range, such as `q8_0`, `q4_0` or `int4-g32`.
    pub fn with_scheme(self, scheme: Scheme) -> Self {
        self.with_schemes(scheme.clone(), scheme)
    }

    /// Gives each its own scheme. A model loses more to the keys' rounding than to the values'.
    pub fn with_schemes(self, keys: Scheme, values: Scheme) -> Self {
        Self { keys, values, ..self }
    }

    /// Reserves all of its memory.
    ///
    /// # Errors
    ///
    /// [`cubequant::Error::Shape`] for a size of 0, or a head size that is not a multiple of 8 up
    /// to 256. [`cubequant::Error::Scheme`] for a scheme that a cache cannot use, and
    /// [`cubequant::Error::TooLarge`] for a layer past the device's limits.
    pub fn init(&self, device: &Device) -> Result<KvCache> {
        let shape = [self.sequences, self.heads, self.capacity, self.head_size];
        let layout = KvLayout::new([&self.keys, &self.values], shape)?;
        let storage = Arc::new(Storage::new(layout, self.layers, device)?);
        Ok(KvCache { storage, lengths: vec![0; self.sequences] })
    }
}
